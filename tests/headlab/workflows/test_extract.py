from dataclasses import replace

import numpy as np
import pytest

import backbone
import headlab
from backbone.options import ExtractOptions, RunOptions
from cache.errors import HeadlabError
from cache.store import Store
from cache.writer import BlockWriter
from headlab.workflows.stage_one import extract
from tests.backbone.toys import options, toy_arrays, toy_data, toy_network

DATA = toy_data()


def embed_into(out, data=DATA, network=None, views=2, **run):
    chosen = RunOptions(**{"device": "cpu", "precision": "float32"} | run)
    return extract(
        data, network or toy_network(), out, run=chosen, extraction=ExtractOptions(views)
    )


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    return embed_into(tmp_path_factory.mktemp("embedded") / "toy.zarr")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    chosen = options(recipe="shot-free", identity_width=2, batch_size=1, steps=2)
    extract(DATA, "conv4", folder / "toy.zarr", extraction=ExtractOptions(0), **chosen)
    return folder


def test_view_0_is_the_clean_image_and_the_others_differ(embedded):
    clean = backbone.embed(
        toy_arrays()["test"][0], toy_network(), image_size=16, precision="float32"
    )
    views = [embedded.embeddings("test", view) for view in range(3)]
    np.testing.assert_allclose(views[0], clean, atol=1e-6)
    for one, other in ((0, 1), (0, 2), (1, 2)):
        assert np.abs(views[one] - views[other]).max(axis=1).min() > 1e-4


def test_a_view_depends_on_the_seed_but_not_on_the_number_of_views(embedded, tmp_path):
    fewer, reseeded = (embed_into(tmp_path / str(seed), views=1, seed=seed) for seed in (0, 1))
    np.testing.assert_array_equal(fewer.embeddings("val", 1), embedded.embeddings("val", 1))
    assert not np.allclose(reseeded.embeddings("val", 1), embedded.embeddings("val", 1))


def test_an_interrupted_extraction_resumes_to_the_same_store(
    embedded, tmp_path, monkeypatch, capsys
):
    write = BlockWriter.write

    def until_test(self, block, raw):
        if block.split == "test":
            raise KeyboardInterrupt
        write(self, block, raw)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BlockWriter, "write", until_test)
        embed_into(tmp_path)
    resumed = embed_into(tmp_path)
    assert "60 of 192 items to go" in capsys.readouterr().err
    np.testing.assert_array_equal(resumed.embeddings("test", 2), embedded.embeddings("test", 2))
    embed_into(tmp_path)
    assert "up to date" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"image_size": 24}, "image_size"),
        ({"augmentation": "shift"}, "augmentation"),
        ({"precision": "bfloat16"}, "precision"),
        ({"seed": 1}, "seed"),
        ({"views": 1}, "views"),
    ],
)
def test_stale_features_are_never_reused(embedded, change, named):
    with pytest.raises(HeadlabError, match=f"different.*{named}"):
        embed_into(embedded.location, **change)


def test_an_architecture_is_trained_beside_the_store_which_gets_what_it_learned(trained):
    store = Store(trained / "toy.zarr")
    shapes = {name: values.shape for name, values in store.extras().items()}
    assert shapes == {
        "shot_free_identities": (6, 128),
        "shot_free_metric": (64, 128),
        "shot_free_scale": (),
    }
    assert store.provenance.trained_classes == store.items("train").class_names
    assert {"step", "loss", "val_accuracy"} <= set(store.provenance.notes["training_curve"][0])
    again = embed_into(trained / "again.zarr", network=trained / "toy.network", views=0)
    assert again.fingerprint == store.fingerprint


def test_classes_that_a_checkpoint_has_seen_are_not_scored_as_novel(trained, tmp_path, capsys):
    swapped = replace(DATA, splits={"train": DATA.splits["test"], "test": DATA.splits["train"]})
    store = embed_into(tmp_path, swapped, trained / "toy.network", views=0)
    assert "was trained on 6 classes of the test split" in capsys.readouterr().err
    assert "shot_free_identities" not in store.extras()
    with pytest.raises(HeadlabError, match="not novel"):
        headlab.load(tmp_path)


def test_what_would_fail_after_training_fails_before_it(embedded, tmp_path):
    (tmp_path / "mine").write_text("notes")
    with pytest.raises(HeadlabError, match="left alone"):
        extract(DATA, "conv4", tmp_path / "mine", **options())
    with pytest.raises(HeadlabError, match="--views 0"):
        extract(DATA, "conv4", tmp_path / "new.zarr", **options(augmentation="none"))
    with pytest.raises(HeadlabError, match="another network"):
        extract(DATA, "conv4", embedded.location, **options())
    with pytest.raises(HeadlabError, match="only embeds"):
        extract(DATA, toy_network(), tmp_path / "new.zarr", **options())
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]
