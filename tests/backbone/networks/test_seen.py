from dataclasses import replace

import numpy as np
import pytest

import headlab
from backbone.data.benchmarks import CIFAR_FS, FC100, MINI, TIERED
from backbone.data.imageset import ImageSet
from backbone.networks.model import History
from backbone.networks.seen import seen_classes
from backbone.options import ExtractOptions
from cache.errors import HeadlabError
from headlab.workflows.stage_one import extract, train
from tests.backbone.toys import options, toy_data, toy_network, toy_split

CIFAR_BASE = sorted(CIFAR_FS.splits["train"])
IN_BOTH = min(CIFAR_FS.splits["train"] & FC100.splits["test"])
IN_BOTH_IMAGENETS = min(TIERED.splits["train"] & MINI.splits["test"])


@pytest.mark.parametrize(
    ("trained", "benchmark", "novel", "seen"),
    [
        (["cifar-fs train 000"], "fc100", "fc100 test 000", True),
        (["train 000"], "fc100", "test 000", True),
        (["train 000"], None, IN_BOTH, True),
        (CIFAR_BASE, "fc100", "test 000", True),
        (["tiered-imagenet train 000"], "mini-imagenet", IN_BOTH_IMAGENETS, True),
        (["train 003"], None, "cifar-fs train 003", True),
        (["Latin/character01/rot090"], None, "Latin/character01", True),
        (["Latin/character01"], "omniglot", "Latin/character01/rot180", True),
        (["train 000"], "cifar-fs", "cifar-fs test 000", False),
        (["cifar-fs train 000"], None, "cifar-fs train 001", False),
        (["train 000"], "cifar-fs", min(CIFAR_FS.splits["test"]), False),
        (CIFAR_BASE, "cifar-fs", "test 000", False),
        (["train 000"], "mini-imagenet", "test 000", False),
    ],
)
def test_classes_are_matched_across_copies_that_name_them_differently(
    trained, benchmark, novel, seen
):
    splits = {"test": toy_split("test", np.zeros((1, 2, 2, 3), np.uint8), [novel])}
    history = History("64 base classes of CIFAR-FS", trained)
    assert seen_classes(history, ImageSet(splits, benchmark=benchmark), "test") == [novel] * seen


def test_a_network_from_numbered_cifar_fs_is_not_scored_on_fc100_unawares(tmp_path, capsys):
    copies = {name: replace(toy_data(), benchmark=name) for name in ("cifar-fs", "fc100")}
    trained = train(copies["cifar-fs"], toy_network(), tmp_path / "network", **options(steps=1))
    for name, data in copies.items():
        extract(data, trained, tmp_path / name, extraction=ExtractOptions(0))
    assert "may have been trained on 5 classes of the test split" in capsys.readouterr().err
    assert len(headlab.load(tmp_path / "cifar-fs").class_names) == 5
    with pytest.raises(HeadlabError, match="not novel"):
        headlab.load(tmp_path / "fc100")


def test_the_classes_that_picked_a_checkpoint_are_not_scored_as_test_classes(tmp_path):
    data = toy_data()
    trained = train(data, toy_network(), tmp_path / "network", **options(steps=2, validations=2))
    extract(data, trained, tmp_path / "same", extraction=ExtractOptions(0))
    assert len(headlab.load(tmp_path / "same", "val").class_names) == 5
    moved = replace(data, splits={"test": data.splits["val"]})
    extract(moved, trained, tmp_path / "moved", extraction=ExtractOptions(0))
    with pytest.raises(HeadlabError, match="not novel"):
        headlab.load(tmp_path / "moved")
