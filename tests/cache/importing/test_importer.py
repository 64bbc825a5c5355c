import pickle
from collections import defaultdict

import h5py
import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from safetensors.numpy import save_file
from safetensors.torch import save_file as save_tensors

from cache.errors import HeadlabError
from cache.importing.importer import import_features
from cache.importing.options import ImportOptions
from cache.store import Store
from cache.tables import write_csv
from tests.helpers import clusters

X = np.random.default_rng(0).normal(size=(12, 5)).astype(np.float32)
Y = np.arange(4).repeat(3)
BY_CLASS = defaultdict(list, {label: list(X[label == Y]) for label in np.unique(Y)})


def dump(content, protocol=4):
    return lambda path: path.write_bytes(pickle.dumps(content, protocol))


def closer_look(path):
    with h5py.File(path, "w") as file:
        file.update(all_feats=np.pad(X, ((0, 4), (0, 0))), all_labels=np.pad(Y, (0, 4)), count=[12])


FORMS = {
    "plain.npz": lambda path: np.savez(path, features=X.astype(float), labels=Y),
    "objects.npz": lambda path: np.savez(path, features=X, labels=Y.astype(str).astype(object)),
    "plain.pt": lambda path: torch.save({"features": torch.tensor(X), "labels": Y}, path),
    "pair.pt": lambda path: torch.save((torch.tensor(X), torch.tensor(Y)), path),
    "list.pt": lambda path: torch.save([torch.tensor(X)[..., None, None], Y.tolist()], path),
    "unnamed.npz": lambda path: np.savez(path, X, Y),
    "plain.safetensors": lambda path: save_file({"features": X, "labels": Y}, path),
    "plain.csv": lambda path: write_csv(path, ["label", *"abcde"], zip(Y, *X.T, strict=True)),
    "pt-map.plk": dump(BY_CLASS, 2),
    "simpleshot.plk": dump([X[0], None, BY_CLASS, None], 5),
    "tim.plk": dump({"concat_features": torch.tensor(X), "concat_labels": torch.tensor(Y)}),
    "easyfsl.parquet": lambda path: parquet.write_table(
        pa.table({"embedding": list(X), "class_name": Y.astype(str)}), path
    ),
    "closer.hdf5": closer_look,
}


def imported(folder, *sources, out="out.zarr", **options):
    import_features([*map(str, sources)], folder / out, ImportOptions(**options))
    return Store(folder / out)


def raw_of(store):
    return store.embeddings("test") * store.norms("test")[0, :, None]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_store(name, tmp_path):
    FORMS[name](tmp_path / name)
    store = imported(tmp_path, tmp_path / name)
    np.testing.assert_allclose(raw_of(store), X, rtol=1e-5)
    assert store.items("test").class_names == list("0123")
    assert store.items("test").labels.tolist() == Y.tolist()


def test_bfloat16_in_safetensors_is_read(tmp_path):
    half = torch.tensor(X).bfloat16()
    save_tensors({"features": half, "labels": torch.tensor(Y)}, tmp_path / "x.safetensors")
    np.testing.assert_allclose(raw_of(imported(tmp_path, tmp_path / "x.safetensors")), X, rtol=0.01)


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("y.txt", "", "{name}"),
        ("y.txt", "label\n", "{name}"),
        ("y.csv", "", '"{name}"'),
        ("y.csv", "Class\n", '"{name}",'),
        ("y.csv", "file;label\n", "{row}.jpg;{name}"),
    ],
)
def test_a_bare_array_takes_a_label_file(name, header, line, tmp_path):
    np.save(tmp_path / "x.npy", np.stack([X, -X]))
    names = ["cat, tabby", "dog"]
    lines = (line.format(row=row, name=names[row // 6]) for row in range(12))
    (tmp_path / name).write_text(header + "\n".join(lines))
    store = imported(tmp_path, tmp_path / "x.npy", labels=(str(tmp_path / name),))
    assert (store.views, store.items("test").class_names) == (2, names)


@pytest.mark.parametrize("header", ["", "0,1,2,3,4", "a,b,c,d,e"])
def test_what_savetxt_writes_is_read(header, tmp_path):
    np.savetxt(tmp_path / "x.csv", X, delimiter=",", header=header, comments="")
    np.savetxt(tmp_path / "y.txt", 7 * Y)
    store = imported(tmp_path, tmp_path / "x.csv", labels=(str(tmp_path / "y.txt"),))
    np.testing.assert_allclose(raw_of(store), X, rtol=1e-5)
    assert store.items("test").class_names == ["0", "7", "14", "21"]


def test_a_label_table_gives_its_groups_and_must_agree_with_the_features(tmp_path):
    np.savez(tmp_path / "x.npz", features=X, ids=np.arange(12))
    given = {"labels": (str(tmp_path / "y.csv"),)}
    for header, rows, cause in (
        (["id", "label"], zip(range(11, -1, -1), Y, strict=True), "another order"),
        (["first", "second"], enumerate(Y), "needs a header row"),
    ):
        write_csv(tmp_path / "y.csv", header, rows)
        with pytest.raises(HeadlabError, match=cause):
            imported(tmp_path, tmp_path / "x.npz", **given)
    write_csv(tmp_path / "y.csv", ["id", "label", "group"], zip(range(12), Y, Y % 2, strict=True))
    assert len(set(imported(tmp_path, tmp_path / "x.npz", **given).items("test").groups)) == 2


@pytest.mark.parametrize(
    ("numbers", "outcome"),
    [
        ("1,250;−0,5\nb;2;3", [1.25, -0.5]),
        ("1,250;7\nb;2;3", "thousands"),
        ("1,250;0.5\nb;2;3", "thousands"),
        ("1,250.5;1\nb;2,000.5;3", "Line 2 of .* has '1,250.5' for 'x'"),
        ("n/a;0.5\nb;2;3", "Line 2 of .* has 'n/a' for 'x'"),
        ("1;0.5\nb;2;", "Line 3 of .* has '' for 'y'"),
    ],
)
def test_a_tables_numbers_are_read_rightly_or_refused(numbers, outcome, tmp_path):
    (tmp_path / "x.csv").write_text(f"label;x;y\na;{numbers}", "utf-8")
    if isinstance(outcome, list):
        assert raw_of(imported(tmp_path, tmp_path / "x.csv"))[0] == pytest.approx(outcome)
    else:
        with pytest.raises(HeadlabError, match=outcome):
            imported(tmp_path, tmp_path / "x.csv")


def test_tables_must_have_their_columns_in_one_order(tmp_path):
    for name, columns, labels in (("a.csv", "abcde", Y), ("b.csv", "edcba", Y + 4)):
        write_csv(tmp_path / name, ["label", *columns], zip(labels, *X.T, strict=True))
    with pytest.raises(HeadlabError, match="another order"):
        imported(tmp_path, f"train={tmp_path}/a.csv", f"test={tmp_path}/b.csv")


def test_a_tensor_of_classes_is_split_as_told(tmp_path):
    torch.save(torch.tensor(X).view(4, 3, 5), tmp_path / "easy.pt")
    with pytest.raises(HeadlabError, match="--classes"):
        imported(tmp_path, tmp_path / "easy.pt")
    store = imported(tmp_path, tmp_path / "easy.pt", classes=(2, 1, 1))
    assert [store.items(name).class_names for name in store.splits] == [["0", "1"], ["2"], ["3"]]


def test_bad_rows_are_refused_by_the_files_numbers_before_writing(tmp_path):
    bad = X.copy()
    bad[7], bad[10, 1] = 0, np.nan
    np.savez(tmp_path / "x.npz", features=bad, labels=Y, split=["base"] * 6 + ["novel"] * 6)
    with pytest.raises(HeadlabError, match="7, 10"):
        imported(tmp_path, tmp_path / "x.npz")
    assert not (tmp_path / "out.zarr").exists()


def test_only_separate_files_may_reuse_class_numbers(tmp_path):
    np.savez(tmp_path / "both.npz", features=X, labels=Y, split=["train", "test"] * 6)
    with pytest.raises(HeadlabError, match="share the classes"):
        imported(tmp_path, tmp_path / "both.npz")
    for name, features in (("a", X), ("b", -X)):
        np.savez(tmp_path / name, features=features, labels=Y)
    store = imported(tmp_path, f"base={tmp_path}/a.npz", f"test={tmp_path}/b.npz")
    assert store.items("test").class_names[0] == "test/0"


def test_files_of_the_same_numbered_classes_are_not_base_and_novel(tmp_path):
    (raw,), labels = clusters()
    for name, rows in (("a", slice(0, None, 2)), ("b", slice(1, None, 2))):
        np.savez(tmp_path / name, features=raw[rows], labels=labels[rows])
    with pytest.raises(HeadlabError, match="hold the same classes"):
        imported(tmp_path, f"train={tmp_path}/a.npz", f"test={tmp_path}/b.npz")


@pytest.mark.parametrize(("name", "backbones"), [(None, 2), ("wrn", 1)])
def test_imports_share_a_backbone_only_by_name(name, backbones, tmp_path):
    found = set()
    for out, features in (("a", X), ("b", -X)):
        np.savez(tmp_path / "x.npz", features=features, labels=Y)
        store = imported(tmp_path, tmp_path / "x.npz", out=out, backbone_name=name)
        found.add(store.provenance.backbone_fingerprint)
    assert len(found) == backbones


def test_text_and_columns_that_number_rows_or_classes_are_no_features(tmp_path):
    rows = zip(
        np.arange(12)[::-1], Y + 7, np.array([*"wxyz"])[Y], ["ok", ""] * 6, *X.T, strict=True
    )
    write_csv(tmp_path / "x.csv", ["Unnamed: 0", "target", "label", "remark", *"abcde"], rows)
    np.testing.assert_allclose(raw_of(imported(tmp_path, tmp_path / "x.csv")), X, rtol=1e-5)


def test_whole_numbers_outside_a_series_of_columns_are_no_features(tmp_path):
    features = np.pad(X, [(0, 0), (0, 1)])  # a unit that never fires stays
    header = ["label", "fold", "width", *(f"f{at}" for at in range(6))]
    rows = zip(Y, np.arange(12) % 3, [640] * 12, *features.T, strict=True)
    write_csv(tmp_path / "x.csv", header, rows)
    np.testing.assert_allclose(raw_of(imported(tmp_path, tmp_path / "x.csv")), features, rtol=1e-5)


def test_arrays_named_for_splits_are_not_taken_for_classes(tmp_path):
    np.savez(tmp_path / "x.npz", train=X, test=-X)
    with pytest.raises(HeadlabError, match="no `features`, only train, test"):
        imported(tmp_path, tmp_path / "x.npz")


def test_two_classes_of_one_name_are_not_merged(tmp_path):
    np.savez(tmp_path / "x.npz", features=X, labels=Y, class_names=["crane", "a", "crane", "b"])
    with pytest.raises(HeadlabError, match="several classes the name crane"):
        imported(tmp_path, tmp_path / "x.npz")


def test_a_group_has_one_number_in_every_store(tmp_path):
    found = []
    for out, groups in (("a", [*"pq"] * 6), ("b", [*"qr"] * 6)):
        np.savez(tmp_path / "x.npz", features=X, labels=Y, groups=groups)
        found += imported(tmp_path, tmp_path / "x.npz", out=out).items("test").groups[:2].tolist()
    assert found[1] == found[2]
    assert len(set(found)) == 3


def test_labels_can_come_from_another_file_of_features(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.savez(tmp_path / "y.npz", features=-X, labels=Y)
    store = imported(tmp_path, tmp_path / "x.npy", labels=(str(tmp_path / "y.npz"),))
    assert store.items("test").labels.tolist() == Y.tolist()


def test_class_names_must_be_a_list(tmp_path):
    np.savez(tmp_path / "x.npz", features=X, labels=Y, class_names={0: "cat"})
    with pytest.raises(HeadlabError, match="must be a list"):
        imported(tmp_path, tmp_path / "x.npz")
