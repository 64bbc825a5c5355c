import hashlib
import io
import mmap
import pickle
import struct
import tarfile
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from PIL import Image

from backbone.data.benchmarks import CIFAR_FS, OMNIGLOT
from backbone.data.decoding import Geometry
from backbone.data.options import DataOptions
from backbone.data.sources import open_data, open_labelled
from cache.errors import HeadlabError

PIXELS = np.random.default_rng(0).integers(256, size=(100, 32, 32, 3), dtype=np.uint8)


def png(row):
    Image.fromarray(PIXELS[row]).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def folder(root, *names):
    for row, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(png(row))
    return root


def dump(path, content):
    path.write_bytes(pickle.dumps(content, 2))


def classes(source, **options):
    splits = open_data(source, DataOptions(**options)).splits
    return {name: split.items.class_names for name, split in splits.items()}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["=a/1.JPG", "é, b/2", "__MACOSX/c/1.png", "=a/._1.png"], {"test": ["=a", "é, b"]}),
        (["Base/a/1.png", "meta-test/train/1.png"], {"train": ["a"], "test": ["train"]}),
        (["wrap/a/images/1.png", "wrap/b/images/1.png"], {"test": ["a", "b"]}),
        (
            ["A/character01/1.png", "B/character01/1.png"],
            {"test": ["A/character01", "B/character01"]},
        ),
    ],
)
def test_folder_layouts_give_the_intended_classes(names, expected, tmp_path):
    assert classes(folder(tmp_path, *names)) == expected


def test_unclear_layouts_say_which_option_settles_them(tmp_path):
    nested = folder(tmp_path / "nested", "a/x/1.png", "b/y/1.png")
    with pytest.raises(HeadlabError, match="--class-depth 2"):
        open_data(nested)
    assert classes(nested, class_depth=2) == {"test": ["a/x", "b/y"]}
    shared = folder(tmp_path / "shared", "train/a/1.png", "test/a/2.png")
    with pytest.raises(HeadlabError, match="share classes"):
        open_data(shared)
    assert open_labelled(shared).items.ids == ["train/a/1.png"]


def test_all_damaged_files_are_named_or_skipped(tmp_path):
    folder(tmp_path, "a/good.png")
    (tmp_path / "a/cut.png").write_bytes(png(1)[:500])
    (tmp_path / "a/empty.jpg").touch()
    with pytest.raises(HeadlabError, match=r"(?s)cut.png.*empty.jpg"):
        open_data(tmp_path)
    assert len(open_data(tmp_path, DataOptions(skip_unreadable=True)).splits["test"]) == 1


def test_a_class_that_skipping_empties_is_named(tmp_path, monkeypatch):
    (folder(tmp_path, "a/1.png", "b/1.png") / "b/1.png").write_bytes(b"")
    monkeypatch.setattr("backbone.data.sources.say", (said := []).append)
    assert classes(tmp_path, skip_unreadable=True) == {"test": ["a"]}
    assert said[-1].endswith("whole classes: b.")


@pytest.mark.parametrize("names", [("images/1.png", "images/2.png"), ("train/1.png", "test/2.png")])
def test_folders_of_loose_images_beside_their_labels_are_not_classes(names, tmp_path):
    (folder(tmp_path, *names) / "labels.csv").touch()
    with pytest.raises(HeadlabError, match="give a CSV"):
        open_data(tmp_path)


def test_damage_inside_a_test_image_is_found_on_opening(tmp_path):
    folder(tmp_path, "train/a/good.png", "test/b/good.png")
    (tmp_path / "test/b/hole.png").write_bytes(png(1)[:500] + bytes(99) + png(1)[599:])
    Image.fromarray(PIXELS[0]).save(file := io.BytesIO(), "JPEG")
    jpeg = file.getvalue()
    (tmp_path / "test/b/marker.jpg").write_bytes(jpeg[:-200] + b"\xff\xc4\0\3" + jpeg[-196:])
    with pytest.raises(HeadlabError, match=r"(?s)read 2 .*hole.png.*marker.jpg"):
        open_data(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ["a/v/1.png", "a/v/2.png", "a/w/3.png", "b/v/4.png"],
        ["a/v/left/1.png", "a/v/right/2.png", "a/w/3.png", "b/v/4.png"],
        ["a/images/v/1.png", "a/images/v/2.png", "a/images/w/3.png", "b/images/v/4.png"],
    ],
)
def test_a_folder_inside_a_class_is_one_group_with_all_below_it(names, tmp_path):
    items = open_labelled(folder(tmp_path, *names), DataOptions(group_by_folder=True)).items
    assert (items.class_names, first_of_group(items)) == (["a", "b"], [0, 0, 2, 3])


def first_of_group(items):
    return [items.groups.tolist().index(group) for group in items.groups]


def test_a_manifest_s_groups_span_classes_and_blank_ones_stand_alone(tmp_path):
    folder(tmp_path, *(f"{number}.png" for number in range(4)))
    (tmp_path / "x.csv").write_text("path,label,group\n0.png,a,g\n1.png,a,\n2.png,b,\n3.png,b,g\n")
    assert first_of_group(open_data(tmp_path / "x.csv").splits["test"].items) == [0, 1, 2, 0]


def test_a_manifest_whose_paths_lead_nowhere_says_where_they_start(tmp_path):
    (tmp_path / "x.csv").write_text("path,label\nphotos/1.png,a\n")
    with pytest.raises(HeadlabError, match=r"photos.1\.png.*CSV's folder"):
        open_data(tmp_path / "x.csv")


def test_bertinetto_s_lists_give_the_official_split(tmp_path):
    folder(tmp_path / "cifar100/data", *(f"{name}/1.png" for name in CIFAR_FS.classes))
    (lists := tmp_path / "cifar100/splits/bertinetto").mkdir(parents=True)
    for split, names in CIFAR_FS.splits.items():
        (lists / f"{split}.txt").write_text("\r\n".join(names))
    assert open_data(tmp_path).benchmark == "cifar-fs"
    assert classes(tmp_path) == {split: sorted(own) for split, own in CIFAR_FS.splits.items()}
    (lists / "val.txt").unlink()
    with pytest.raises(HeadlabError, match="do not name"):
        open_data(tmp_path)


def test_bare_pickles_that_each_count_from_zero_share_no_class(tmp_path):
    for split, count in (("train", 64), ("val", 16), ("test", 20)):
        dump(tmp_path / f"{split}.pickle", {"data": PIXELS[:count], "labels": [*range(count)]})
    assert open_data(tmp_path).benchmark == "cifar-fs"
    found = classes(tmp_path)
    assert [*map(len, found.values())] == [64, 16, 20] and len(set().union(*found.values())) == 100


def python_2(value):
    """The opcodes that Python 2 writes under protocol 2, where text and bytes are one type."""
    if isinstance(value, str | bytes):
        content = value.encode() if isinstance(value, str) else value
        return b"T" + struct.pack("<i", len(content)) + content
    if isinstance(value, int):
        return b"J" + struct.pack("<i", value)
    if isinstance(value, dict):
        return b"}(" + b"".join(python_2(k) + python_2(v) for k, v in value.items()) + b"u"
    if isinstance(value, list | tuple):
        return b"(" + b"".join(map(python_2, value)) + (b"l" if isinstance(value, list) else b"t")
    empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R"
    dtype = b"cnumpy\ndtype\n" + python_2(("u1", 0, 1)) + b"R(K\3U\1|NNN"
    dtype += python_2(-1) * 2 + b"K\0tb"
    state = python_2(value.shape) + dtype + b"\x89" + python_2(value.tobytes())
    return empty + b"(K\1" + state + b"tb"


@pytest.mark.parametrize(
    "files",
    [
        {"val.pickle": {"data": PIXELS[:2], "labels": [0, 1]}},
        {"mini-imagenet-cache-val.pkl": {"image_data": PIXELS[:2], "class_dict": {"a": [0, 1]}}},
        {
            "val_images_png.pkl": [np.frombuffer(png(row), "u1")[:, None] for row in range(2)],
            "val_labels.pkl": {"label_specific": [0, 1]},
        },
    ],
)
def test_python_2_pickles_give_their_pixels(files, tmp_path):
    for name, value in files.items():
        (tmp_path / name).write_bytes(b"\x80\2" + python_2(value) + b".")
    assert np.array_equal(open_data(tmp_path).splits["val"].pixels(Geometry(32)), PIXELS[:2])


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


@pytest.mark.parametrize("fault", ["short", "deflate"])
def test_a_damaged_npz_is_refused_and_gives_no_made_up_pixels(fault, tmp_path):
    np.save(file := io.BytesIO(), PIXELS[:2])
    content = bytearray(zipped({"images.npy": file.getvalue()[: -PIXELS[0].size]}))
    if fault == "deflate":
        content[30 + len("images.npy")] = 0xFF  # no such kind of block
    (tmp_path / "val_images.npz").write_bytes(content)
    dump(tmp_path / "val_labels.pkl", {"labels": [0, 1]})
    with pytest.raises(HeadlabError, match=r"val_images\.npz is damaged"):
        open_data(tmp_path)


def test_a_split_past_the_limit_is_mapped_from_a_scratch_file(tmp_path, monkeypatch):
    monkeypatch.setattr("cache.spilling.MOST_BYTES_IN_MEMORY", PIXELS[:5].size)
    split = open_labelled(folder(tmp_path, *(f"a/{number}.png" for number in range(6))))
    base = pixels = split.pixels(Geometry(32))
    while isinstance(base, np.ndarray):
        base = base.base
    assert isinstance(base, mmap.mmap) and np.array_equal(pixels, PIXELS[:6])
    assert np.array_equal(split.pixels(Geometry(32), np.array([4, 1])), PIXELS[[4, 1]])


def test_classes_split_by_fractions_or_lists(tmp_path):
    root = folder(tmp_path / "data", *(f"{name}/1.png" for name in "abcdefghij"))
    drawn = classes(root, split_fractions=(0.6, 0.2, 0.2))
    assert [len(names) for names in drawn.values()] == [6, 2, 2]
    assert drawn != classes(root, split_fractions=(0.6, 0.2, 0.2), split_seed=1)
    for split, names in drawn.items():
        (tmp_path / f"{split}.txt").write_text("\n".join(names))
    assert classes(root, class_lists=str(tmp_path)) == drawn


def test_a_manifest_in_any_order_equals_the_folders_elsewhere(tmp_path):
    here, there = (folder(tmp_path / name, "a/1.png", "b/2.png") for name in "xy")
    (there / "list.csv").write_text("path;label\nb\\2.png;b\na/1.png;a\n")
    assert open_data(there / "list.csv").fingerprint == open_data(here).fingerprint
    (here / "a/1.png").write_bytes(png(9))
    assert open_data(there).fingerprint != open_data(here).fingerprint


@pytest.mark.parametrize("form", ["cache", "category", "fc100", "pngs", "npz", "csv"])
def test_each_benchmark_form_gives_the_same_pixels(form, tmp_path, monkeypatch):
    monkeypatch.setattr("cache.spilling.MOST_BYTES_IN_MEMORY", 0)
    pixels, labels = PIXELS[:4], [0, 0, 1, 1]
    if form == "cache":
        content = {"image_data": pixels, "class_dict": {"a": [0, 1], "b": [2, 3]}}
        dump(tmp_path / "mini-imagenet-cache-validation.pkl", content)
    elif form == "category":
        dump(
            tmp_path / "miniImageNet_category_split_val.pickle", {"data": pixels, "labels": labels}
        )
        dump(tmp_path / "miniImageNet_category_split_train_phase_test.pickle", {})
    elif form == "fc100":
        dump(tmp_path / "FC100_val.pickle", {b"data": pixels, b"labels": labels})
    elif form == "pngs":
        dump(tmp_path / "val_images_png.pkl", [np.frombuffer(png(row), "u1") for row in range(4)])
        dump(tmp_path / "val_labels.pkl", {"label_specific": np.array(labels)})
    elif form == "npz":
        np.savez_compressed(tmp_path / "val_images.npz", images=pixels[..., ::-1])
        dump(tmp_path / "val_labels.pkl", {"labels": labels})
    else:
        folder(tmp_path / "images", "0.png", "1.png", "2.png", "3.png")
        (tmp_path / "val.csv").write_text("filename,label\n0.png,a\n1.png,a\n2.png,b\n3.png,b\n")
    (name, split), *others = open_data(tmp_path).splits.items()
    assert (name, others, split.items.labels.tolist()) == ("val", [], labels)
    assert np.array_equal(split.pixels(Geometry(32)), pixels)


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Serve bytes on loopback as a benchmark's archive, and give the options that fetch them."""
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def offer(content, published=True, benchmark=CIFAR_FS, name="cifar-100-python.tar.gz"):
        (tmp_path / name).write_bytes(content)
        if published:
            md5 = hashlib.md5(content).hexdigest()
            monkeypatch.setitem(benchmark.download.files, name, md5)
        mirror = f"http://127.0.0.1:{server.server_port}"
        return DataOptions(download=True, download_dir=str(tmp_path / "kept"), mirror=mirror)

    yield offer
    server.shutdown()
    server.server_close()


def archive(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as tar:
        for name, value in members.items():
            member, content = tarfile.TarInfo(name), pickle.dumps(value, 2)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return file.getvalue()


def test_a_download_of_cifar_100_takes_either_official_split(serve, tmp_path):
    part = {b"data": PIXELS.transpose(0, 3, 1, 2).reshape(100, -1), b"fine_labels": [*range(100)]}
    meta = {b"fine_label_names": sorted(CIFAR_FS.classes)}
    options = serve(archive({"c/train": part, "c/test": part, "c/meta": meta}))
    train = open_data("CIFAR-FS", options).splits["train"]
    assert len(train) == 128 and np.array_equal(train.pixels(Geometry(32))[0], PIXELS[0])
    assert len(open_data("fc100", options).splits["train"]) == 120
    with pytest.raises(HeadlabError, match="--benchmark fc100"):
        open_data(tmp_path / "kept/cifar-100")


@pytest.mark.parametrize(
    ("content", "published", "cause"),
    [
        (b"<!DOCTYPE html><p>Too large to scan", False, "web page"),
        (b"other bytes", False, "MD5"),
        (archive({"../escaped": 1}), True, "refused"),
    ],
    ids=["page", "checksum", "outside"],
)
def test_a_bad_download_is_named_and_not_kept(content, published, cause, serve, tmp_path):
    with pytest.raises(HeadlabError, match=cause):
        open_data("cifar-fs", serve(content, published))
    assert not [*tmp_path.glob("kept/cifar-100"), *tmp_path.rglob("escaped")]


def test_zip_downloads_are_unpacked_and_write_nothing_outside(serve, tmp_path):
    for half, split in (("images_background", "val"), ("images_evaluation", "test")):
        own = OMNIGLOT.splits[split]
        members = {f"{half}/{name}/1.png": png(0) for name in own}
        members |= {"../../escaped": b"", f"{tmp_path}/escaped": b""}
        options = serve(zipped(members), benchmark=OMNIGLOT, name=f"{half}.zip")
    splits = open_data("omniglot", options).splits
    assert [len(split) for split in splits.values()] == [688, 1692]
    assert all(
        path.is_relative_to(tmp_path / "kept/omniglot") for path in tmp_path.rglob("escaped")
    )


@pytest.mark.real_data
def test_omniglot_has_the_usual_split_with_rotations_as_classes(real_data):
    data = open_data(real_data / "omniglot")
    assert [len(split.items.class_names) for split in data.splits.values()] == [4112, 688, 1692]
    pixels = data.splits["val"].pixels(Geometry(28), slice(0, 40))
    assert np.array_equal(np.rot90(pixels[:20], axes=(1, 2)), pixels[20:])
