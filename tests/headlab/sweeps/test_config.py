import pytest

from cache.options import options_of
from headlab import HeadlabError, Protocol
from headlab.sweeps.config import presets, resolve
from headlab.sweeps.options import SweepOptions
from headlab.sweeps.sweep import sweep_heads
from tests.helpers import write_store

CLEAN = '# Café\nheads = ["lr:C=1,10", "nn"]\nshots = [1, 3]\nopen_ways = 2\n'


def read(tmp_path, content, *heads, **typed):
    path = tmp_path / "sweep.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve(heads, None, path, typed)


def test_every_field_of_a_protocol_is_an_option():
    assert options_of(Protocol).keys() <= options_of(SweepOptions).keys()


def test_typed_options_override_a_file_and_typed_heads_join_it(tmp_path):
    request = read(tmp_path, CLEAN, "svm", shots=["2"], ways=["5", "all"])
    assert request.heads == ["lr:C=1,10", "nn", "svm"]
    assert request.options == SweepOptions(shots=(2,), ways=(5, "all"), open_ways=2)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("open_ways", "open-ways"),
        CLEAN.replace("[1, 3]", '"1, 3"'),
    ],
    ids=["bom", "utf-16", "windows", "crlf", "dashes", "as on the command line"],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('head = "lr"', "Did you mean 'heads'"),
        ("heads = [lr]", "not valid TOML.*line 1"),
        ("", "names no heads and no options"),
        ("heads = [1]", "SPECs in quotes"),
        ("shots = [1.5]", "In .*sweep.toml: Option shots takes"),
        ("episodes = true", "episodes takes a whole number"),
        ("max_ways = 6\nmax-ways = 7", "given twice"),
        ("#" * 2_000_000, "past the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_gets_its_cause(tmp_path, content, message):
    with pytest.raises(HeadlabError, match=message):
        read(tmp_path, content)


def test_the_resolved_configuration_runs_the_same_sweep(sweep, store):
    first = sweep("lr:C=1,10", "svm", seed=3, max_shots=2, head_defaults={"C": 5})
    again = sweep_heads(store, first.out, config=first.out / "config.toml")
    assert [row["head"] for row in first.rows] == ["lr:C=1", "lr:C=10", "svm:C=5"]
    assert again.rows == first.rows


@pytest.fixture(scope="module")
def wide_store(tmp_path_factory):
    classes = {"train": 60, "val": 8, "test": 20}
    return write_store(tmp_path_factory.mktemp("wide") / "wide.zarr", classes, each=8, dim=7)


@pytest.mark.parametrize("name", presets())
def test_a_preset_runs_at_a_smaller_size(sweep, wide_store, name, monkeypatch):
    from headlab.sweeps import config

    # The widths of Figure 3(b) are the point of it, and too much for a test.
    texts = {key: text.replace("512,1024,2048", "8,16,24") for key, text in presets().items()}
    monkeypatch.setattr(config, "presets", lambda: texts)
    small = "steps=1,width=8,val_episodes=2,validations=1"
    swept = sweep(preset=name, stores=wide_store, episodes=4, head_defaults=small)
    assert len({row["head"] for row in swept.rows}) >= 2 and not swept.remarks
