import hashlib
import io
import pickle
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from PIL import Image

from backbone.data.benchmarks import CIFAR_FS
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
    """Serve bytes on loopback as CIFAR-100's archive, and give the options that fetch them."""
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def offer(content, published=True):
        (tmp_path / "cifar-100-python.tar.gz").write_bytes(content)
        if published:
            md5 = hashlib.md5(content).hexdigest()
            monkeypatch.setitem(CIFAR_FS.download.files, "cifar-100-python.tar.gz", md5)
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


@pytest.mark.real_data
def test_omniglot_has_the_usual_split_with_rotations_as_classes(real_data):
    data = open_data(real_data / "omniglot")
    assert [len(split.items.class_names) for split in data.splits.values()] == [4112, 688, 1692]
    pixels = data.splits["val"].pixels(Geometry(28), slice(0, 40))
    assert np.array_equal(np.rot90(pixels[:20], axes=(1, 2)), pixels[20:])
