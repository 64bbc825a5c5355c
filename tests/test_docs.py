"""The manual's `sh` and `python` blocks, and the examples, run on small made-up data.

Blocks marked `text` are templates or output.
"""

import re
import runpy
import shlex
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from tests.helpers import REPOSITORY, clusters, write_store

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# Added to a command that does not set them itself, to keep it short.
BRIEF = {
    "sweep-heads": {"--episodes": "40", "--head-defaults": "steps=10"},
    "extract": {"--steps": "2", "--views": "1"},
    "train": {"--steps": "2"},
    "lifelong": {"--runs": "1", "--steps": "2"},
}


def write_images(folder, classes, each, seed):
    random = np.random.default_rng(seed)
    for name in classes:
        (folder / name).mkdir(parents=True)
        pattern = random.integers(200, size=(16, 16, 3))
        for number in range(each):
            pixels = pattern + random.integers(56, size=pattern.shape)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.png")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_store(folder / "features.zarr", {"train": 40, "val": 8, "test": 10}, each=45, dim=16)
    for seed, split in enumerate(("train", "val", "test")):
        write_images(folder / "DATA" / split, [f"{split}{n}" for n in range(5)], 21, seed)
    write_images(folder / "photos", ["cat", "dog"], 3, 3)
    write_images(folder, ["new-photos"], 2, 4)
    for seed, name in enumerate(("base", "novel")):
        raw, labels = clusters(seed=seed)
        np.savez(folder / f"{name}.npz", features=raw[0], labels=labels)
    shutil.copytree(REPOSITORY / "examples", folder / "examples")
    return folder


@pytest.fixture
def workspace(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "work"))


def shortened(words):
    extra = {flag: value for flag, value in BRIEF.get(words[0], {}).items() if flag not in words}
    if (
        any(word.startswith("timm:") or word.endswith(".network") for word in words[3:4])
        and words[0] == "extract"
    ):
        extra.pop("--steps", None)
    if words[0] == "lifelong" and "--backbone" not in words:
        extra.pop("--steps", None)
    heads = [words[at + 1] for at, word in enumerate(words) if word == "--head"]
    if heads and not any(
        re.match("hypernet(:|$)|hypernet-paper|feat|shot-free|.*Projected", head) for head in heads
    ):
        extra.pop("--head-defaults", None)
    return [*words, *(word for pair in extra.items() for word in pair)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_s_commands_and_code_run(page, workspace, run, request):
    blocks, names = BLOCK.findall(page.read_text()), {}
    assert {kind for kind, _ in blocks} <= {"sh", "python", "text", "toml"}
    if any(re.search(r"timm:|headlab fit", code) for kind, code in blocks if kind != "text"):
        request.getfixturevalue("real_data")  # pretrained weights are downloaded
    for kind, code in blocks:
        if kind == "python":
            exec(compile(code, page, "exec"), names)
        for line in code.splitlines() if kind == "sh" else ():
            program, *words = shlex.split(line, comments=True)
            assert program == "headlab"
            done = run(*shortened(words))
            assert done.exit_code == 0, f"{line}\n{done.output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_s_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#]+)(?:#[^)]*)?\)", BLOCK.sub("", page.read_text()))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    "example", sorted(REPOSITORY.glob("examples/*.py")), ids=lambda path: path.name
)
def test_an_example_prints_its_comparison(example, store, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(example), str(store)])
    runpy.run_path(str(example), run_name="__main__")
    assert "baseline" in capsys.readouterr().out
