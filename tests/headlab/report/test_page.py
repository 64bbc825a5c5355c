import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from bs4 import BeautifulSoup
from PIL import Image

from cache.layout import Items, Provenance
from cache.writer import BlockWriter, writing
from headlab.report.tsne import tsne
from headlab.sweeps import sweep as sweeping
from tests.helpers import clusters

HOSTILE = '<script>alert("x")</script> & é,=猫'

# Lists the labels that leave their chart, and the images or scripts that text has turned into.
MEASURING = """<script>
const outside = [...document.querySelectorAll("svg text")].filter(text => {
  const own = text.getBoundingClientRect(), chart = text.closest("svg").getBoundingClientRect();
  return own.left < chart.left - 2 || own.right > chart.right + 2 || own.bottom > chart.bottom + 2;
});
document.title = JSON.stringify({
  outside: outside.map(text => text.textContent),
  overflow: document.documentElement.scrollWidth - innerWidth,
  scripts: document.scripts.length - 1,
});
</script>"""


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder, (raw, labels) = tmp_path_factory.mktemp("report"), clusters(classes=6)
    ids = [*map(str, range(len(labels)))]
    splits = {
        split: Items(ids, labels, [f"{split} {label} {HOSTILE}" for label in range(6)])
        for split in ("val", "test")
    }
    curve = [{"step": step, "loss": 1 / step, "val_accuracy": None} for step in (1, 2, 3)]
    origin = Provenance(HOSTILE, "a", "b", pretraining="ImageNet", notes={"training_curve": curve})
    with writing(folder / "s.zarr", splits, views=1, dim=32, provenance=origin) as todo:
        for block in todo:
            BlockWriter(folder / "s.zarr").write(block, raw[:, block.rows])
    heads = ["nn", "lr:C=100,0.01,1", "cosine"]
    return sweeping.sweep_heads(folder / "s.zarr", folder / "out", heads, ways=[3, 5], episodes=60)


@pytest.fixture(scope="module")
def page(swept):
    return BeautifulSoup((swept.out / "report.html").read_text("utf-8"), "html.parser")


def test_each_setting_has_its_table_in_ranked_order(swept, page):
    for comparison, table in zip(swept.comparisons, page.select(".ranked"), strict=True):
        ranked = sorted(comparison.rows, key=lambda row: -row["accuracy"])
        shown = [[cell.text for cell in row("td")[:2]] for row in table.tbody("tr")]
        assert shown == [[r["head"], f"{r['accuracy']:.2f} ± {r['ci95']:.2f}"] for r in ranked]
        assert len(table.select(".loser")) == 2


def test_it_has_every_picture_and_the_provenance(page):
    captions = "\n".join(caption.text for caption in page("figcaption"))
    expected = "Paired difference from nn", "By shots", "By ways", "0.01,1: validation"
    for part in (*expected, "commonest mistakes", "Calibration", "by class", "training loss"):
        assert part in captions
    option = page.find("svg", {"aria-label": "lr:C=100,0.01,1: test"})
    assert [label.text for label in option.select(".middle")][:3] == ["0.01", "1", "100"]
    assert "ImageNet" in page.select_one("#provenance").text


def test_the_episodes_picture_rings_each_mistake(swept, page):
    panels = page.select(".three figure")
    assert len(panels) == 3
    for panel in panels:
        head, right = re.fullmatch(r"(.*): (\d+) of 45 right", panel.figcaption.text).groups()
        assert 100 * int(right) / 45 == pytest.approx(swept.comparisons[0].per_episode(head)[0])
        assert (len(panel.select(".star")), len(panel.select(".ring"))) == (3, 45 - int(right))


def test_it_is_self_contained_and_keeps_text_as_text(page):
    assert not page.select("script, link, [src], [href]:not([href^='#'])")
    assert HOSTILE in page.header.text and HOSTILE in page.select_one(".confusions").text


def test_the_table_does_not_wait_for_the_report(store, tmp_path, monkeypatch):
    events = []
    monkeypatch.setattr(sweeping, "write_report", lambda *_: events.append("report"))
    sweeping.sweep_heads(store, tmp_path, ["nn"], show=events.append, episodes=5)
    assert "accuracy" in events[0] and events[1:] == ["report"]


def test_our_tsne_keeps_neighbours_as_well_as_scikit_learns():
    from sklearn.manifold import TSNE, trustworthiness

    points = clusters(classes=5, each=16)[0][0]
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    theirs = TSNE(perplexity=15, method="exact", random_state=0).fit_transform(points)
    assert trustworthiness(points, tsne(points)) > trustworthiness(points, theirs) - 0.02
    assert np.isfinite(tsne(np.ones((4, 8)))).all()


@pytest.mark.skipif(not shutil.which("chromium"), reason="no Chromium")
@pytest.mark.parametrize("width", [1200, 500])
def test_chromium_lays_it_out_with_nothing_cut_off(swept, tmp_path, width):
    text = (swept.out / "report.html").read_text("utf-8")
    measured = re.sub(r"<meta http-equiv.*", "", text).replace("</body>", MEASURING + "</body>")
    (tmp_path / "page.html").write_text(measured, "utf-8")
    offline = "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"
    command = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", *offline, "--dump-dom"]
    command += [f"--window-size={width},1500", f"--screenshot={tmp_path / 'page.png'}"]
    command += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True).stdout
    findings = json.loads(BeautifulSoup(dom, "html.parser").title.text)
    assert findings["outside"] == [] and findings["overflow"] <= 0 and findings["scripts"] == 0
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB"))
    assert (pixels == (0x24, 0x59, 0xC4)).all(-1).sum() > 300  # the bars of the differences
