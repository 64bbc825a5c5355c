import errno
import json
import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pytest
import xarray
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import headlab
from cache.errors import HeadlabError
from cache.layout import BLOCK_ITEMS, Items, Provenance
from cache.store import Store
from cache.writer import BlockWriter, writing
from tests.helpers import clusters, write_store

TWO_BLOCKS = {"classes": {"test": 5}, "each": BLOCK_ITEMS // 4, "dim": 4, "views": 2}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("original") / "a.zarr", **TWO_BLOCKS)


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "a.zarr")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(
    names=st.lists(st.text(st.characters(codec="utf-8"), max_size=6), min_size=1, max_size=4),
    rows=st.sampled_from([1, 7, BLOCK_ITEMS, BLOCK_ITEMS + 1]),
    views=st.integers(1, 3),
    dim=st.integers(1, 20),
    grouped=st.booleans(),
)
def test_what_is_written_is_read_back(tmp_path_factory, names, rows, views, dim, grouped):
    path = tmp_path_factory.mktemp("round") / "trip.zarr"
    raw = np.random.default_rng(rows).normal(size=(views, rows, dim))
    labels = np.arange(rows) % len(names)
    items = Items(
        [f"{names[0]}/{row}" for row in range(rows)], labels, names, labels * 0 if grouped else None
    )
    extras = {"scale": np.float32(3), "metric": raw[0, :2]}
    origin = Provenance("b", "w", "c", {"crop": (1, 2)})
    with writing(
        path, {"val": items}, views=views, dim=dim, provenance=origin, extras=extras
    ) as todo:
        for block in todo:
            BlockWriter(path).write(block, raw[:, block.rows])
    store = Store(path)
    unit = np.stack([store.embeddings("val", view) for view in range(views)])
    np.testing.assert_allclose(np.linalg.norm(unit, axis=2), 1, atol=1e-6)
    np.testing.assert_allclose(unit * store.norms("val")[..., None], raw, rtol=1e-5)
    assert store.items("val").fingerprint() == items.fingerprint()
    np.testing.assert_equal(store.labels("val"), (labels, names, items.groups))
    np.testing.assert_equal(store.extras(), extras)


@pytest.mark.filterwarnings("error")
def test_plain_zarr_and_xarray_open_it(store):
    ours = Store(store).embeddings("test", 1)
    np.testing.assert_array_equal(zarr.open_group(store, mode="r")["test/embeddings"][1], ours)
    tree = xarray.open_datatree(store, engine="zarr", consolidated=False)
    assert tree["test"].embeddings.dims == ("view", "item", "dim")
    assert tree["test"].class_names.values[2] == "test-2"


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[10] ^= 4
    path.write_bytes(content)


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "flipped": flip_a_bit,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "file",
    ["embeddings/c/0/1/0", "embeddings/c/1/0/0", "norms/c/0/1", "labels/c/0", "ids/c/0",
     "checksums/c/1/0/0"],
)  # fmt: skip
def test_damage_is_refused_and_writing_again_repairs_it(original, copy, file, damage):
    DAMAGE[damage](copy / "test" / file)
    with pytest.raises(HeadlabError, match="damaged"):
        features = headlab.load(copy)
        features.augmented(), features.norms, features.ids
    with pytest.raises(HeadlabError, match="damaged"):
        Store(copy).verify()
    write_store(copy, **TWO_BLOCKS)
    assert contents(copy) == contents(original)


@pytest.mark.parametrize("damage", DAMAGE)
def test_verify_finds_damage_that_only_other_readers_would_meet(original, copy, damage):
    DAMAGE[damage](copy / "test" / "embeddings" / "zarr.json")
    np.testing.assert_array_equal(headlab.load(copy).embeddings, headlab.load(original).embeddings)
    with pytest.raises(HeadlabError, match="damaged"):
        Store(copy).verify()
    write_store(copy, **TWO_BLOCKS)
    assert contents(copy) == contents(original)


def test_a_full_disk_leaves_a_store_that_is_refused_and_then_resumed(
    original, tmp_path, monkeypatch
):
    path, written, write = tmp_path / "a.zarr", [], BlockWriter.write

    def write_one(self, block, raw):
        written.append(block.number)
        if len(written) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, block, raw)

    monkeypatch.setattr(BlockWriter, "write", write_one)
    with pytest.raises(OSError, match="No space"):
        write_store(path, **TWO_BLOCKS)
    with pytest.raises(HeadlabError, match="unfinished"):
        headlab.load(path)
    write_store(path, **TWO_BLOCKS)
    assert written == [0, 1, 1]
    assert contents(path) == contents(original)


def test_a_current_store_is_left_untouched(copy, capsys):
    before = {path: path.stat().st_mtime_ns for path in copy.rglob("*")}
    write_store(copy, **TWO_BLOCKS)
    assert "up to date" in capsys.readouterr().err
    assert before == {path: path.stat().st_mtime_ns for path in copy.rglob("*")}


def test_a_different_store_is_replaced_only_when_asked(original, copy):
    opened = Store(copy)
    with pytest.raises(HeadlabError, match="different images.*--overwrite"):
        write_store(copy, seed=1, **TWO_BLOCKS)
    assert contents(copy) == contents(original)
    write_store(copy, seed=1, overwrite=True, **TWO_BLOCKS)
    assert Store(copy).fingerprint != opened.fingerprint
    with pytest.raises(HeadlabError, match="replaced"):
        opened.embeddings("test")


def test_no_other_folder_is_written_to_even_when_asked(tmp_path):
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis" / "draft.tex").write_text("mine")
    zarr.open_group(tmp_path / "theirs.zarr").create_array("test", data=np.arange(3))
    before = contents(tmp_path)
    for name in ("thesis", "theirs.zarr", "thesis/draft.tex"):
        with pytest.raises(HeadlabError, match="not a headlab store|is a file"):
            write_store(tmp_path / name, overwrite=True, **TWO_BLOCKS)
    assert contents(tmp_path) == before


def test_a_second_writer_is_turned_away(tmp_path):
    path, (raw, labels) = tmp_path / "a.zarr", clusters()
    items = {"test": Items([*map(str, range(300))], labels, [*"abcdefghij"])}
    with writing(path, items, views=1, dim=32, provenance=Provenance("b", "w", "c")) as (block,):
        with pytest.raises(HeadlabError, match="Another headlab process"):
            write_store(path, overwrite=True)
        BlockWriter(path).write(block, raw)
    assert len(headlab.load(path)) == 300


def test_a_store_with_a_block_left_out_is_not_marked_finished(tmp_path):
    items = {"test": Items(["a"], np.zeros(1, int), ["x"])}
    origin = Provenance("b", "w", "c")
    with (
        pytest.raises(HeadlabError, match="never written"),
        writing(tmp_path, items, views=1, dim=2, provenance=origin),
    ):
        pass
    with pytest.raises(HeadlabError, match="unfinished"):
        Store(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 2}, "Upgrade headlab"), ({"dim": 3}, "damaged")]
)
def test_a_newer_or_edited_description_is_refused(copy, change, message):
    root = json.loads((copy / "zarr.json").read_text())
    root["attributes"] |= change
    (copy / "zarr.json").write_text(json.dumps(root))
    with pytest.raises(HeadlabError, match=message):
        Store(copy)


def test_an_edited_class_name_is_refused_and_writing_again_repairs_it(original, copy):
    root = copy / "zarr.json"
    root.write_text(root.read_text().replace("test-2", "test-3"))
    with pytest.raises(HeadlabError, match="damaged in the labels"):
        headlab.load(copy)
    write_store(copy, **TWO_BLOCKS)
    assert contents(copy) == contents(original)


@pytest.mark.parametrize("name", ["a::b.zarr", "my [1] #?.zarr"])
def test_a_path_is_never_read_as_a_url_or_a_pattern(name, tmp_path):
    assert len(headlab.load(write_store(tmp_path / name, {"test": 2}))) == 60


@pytest.mark.parametrize(
    ("file", "status", "message"),
    [
        ("zarr.json", 403, "not a readable .*403"),
        ("labels/c", 503, "Cannot fetch the labels .*503"),
        ("embeddings/c", 503, "Cannot fetch view 0 .*503"),
        ("embeddings/c", 404, "damaged"),
    ],
)
def test_a_failing_server_is_told_apart_from_damage(file, status, message, store):
    class Failing(SimpleHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status) if file in self.path else super().do_GET()

    with serving(Failing, store) as url, pytest.raises(HeadlabError, match=message):
        headlab.load(url)


@contextmanager
def serving(handler, store):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=store.parent)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/{store.name}"
        finally:
            server.shutdown()


def test_a_url_whose_package_is_missing_says_what_to_install():
    fsspec.register_implementation("absent", "absentfs.Files", True, errtxt="Install absentfs")
    with pytest.raises(HeadlabError, match="Install absentfs"):
        Store("absent://bucket/a.zarr")


def test_a_url_may_end_in_a_slash(store):
    class Strict(SimpleHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404) if "//" in self.path else super().do_GET()

    with serving(Strict, store) as url:
        assert len(headlab.load(f"{url}/")) == 300


def test_a_store_that_has_lost_its_state_is_refused_and_then_repaired(original, copy):
    root = copy / "zarr.json"
    root.write_text(root.read_text().replace('"state"', '"stase"'))
    with pytest.raises(HeadlabError, match="unfinished"):
        Store(copy)
    write_store(copy, **TWO_BLOCKS)
    assert contents(copy) == contents(original)


@pytest.mark.parametrize("damage", DAMAGE)
def test_labels_are_checked_in_a_store_without_the_optional_classes(original, copy, damage):
    root = json.loads((copy / "zarr.json").read_text())
    del root["attributes"]["classes"]
    (copy / "zarr.json").write_text(json.dumps(root))
    np.testing.assert_equal(Store(copy).labels("test"), Store(original).labels("test"))
    DAMAGE[damage](copy / "test/labels/c/0")
    with pytest.raises(HeadlabError, match="damaged in the labels"):
        headlab.load(copy)
    write_store(copy, **TWO_BLOCKS)
    assert contents(copy) == contents(original)
