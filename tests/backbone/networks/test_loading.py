import argparse
import json

import pytest
import timm
import torch
from torch import nn

from backbone.networks.architectures import ARCHITECTURES
from backbone.networks.loading import load_backbone, new_backbone, usual_preprocessing
from backbone.networks.saving import save_backbone
from cache.errors import HeadlabError
from tests.backbone.toys import toy_network


@pytest.fixture(scope="module")
def weights():
    return ARCHITECTURES["resnet12-narrow"](32).state_dict()


@pytest.fixture
def saved(tmp_path):
    model = new_backbone("conv4", usual_preprocessing(None, 32))
    model.extras["scale"] = torch.tensor(3.0)
    save_backbone(model, tmp_path)
    return model


@pytest.fixture
def offline_timm(monkeypatch):
    """timm's models with random weights in place of the download."""
    create = timm.create_model

    def without_download(name, pretrained, **settings):
        return create(name, **settings | ({"depth": 1} if "dinov2" in name else {}))

    monkeypatch.setattr(timm, "create_model", without_download)


def same_weights(network, expected):
    found = network.state_dict()
    return found.keys() == expected.keys() and all(
        torch.equal(found[k], expected[k]) for k in found
    )


def test_an_rfs_checkpoint_brings_its_weights_preprocessing_and_classes(weights, tmp_path):
    heads = {"classifier.weight": torch.ones(64, 512), "rot_classifier.bias": torch.ones(4)}
    model = {f"module.{name}": tensor for name, tensor in (weights | heads).items()}
    options = argparse.Namespace(dataset="CIFAR-FS", use_trainval=True)
    torch.save(
        {"opt": options, "model": model}, tmp_path / "rfs.pth", _use_new_zipfile_serialization=False
    )
    loaded = load_backbone(tmp_path / "rfs.pth")
    assert same_weights(loaded.network, weights) and loaded.beside.keys() == heads.keys()
    assert loaded.preprocessing.geometry.size == 32 and loaded.preprocessing.mean[0] == 0.5071
    assert len(loaded.history.trained_classes) == 80


def test_a_feat_checkpoint_loads_and_says_that_its_classes_are_unknown(weights, tmp_path, capsys):
    kept = {f"encoder.{k}": v for k, v in weights.items() if "num_batches_tracked" not in k}
    torch.save({"params": kept | {"slf_attn.fc.bias": torch.ones(512)}}, tmp_path / "feat.pth")
    loaded = load_backbone(tmp_path / "feat.pth")
    assert same_weights(loaded.network, weights)
    geometry = loaded.preprocessing.geometry
    assert (geometry.size, geometry.short_side) == (84, 92)
    assert loaded.history.pretraining.startswith("unknown")
    assert "does not say what it was trained on" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer2.0.bn1.running_var": None}, "lacks layer2.0.bn1.running_var"),
        ({"layer1.0.se.fc.0.weight": torch.ones(1)}, "unknown tensors layer1.0.se"),
        ({"layer1.0.conv1.weight": torch.ones(1)}, "wrong shape for layer1.0.conv1"),
        ({"layer4.0.conv1.weight": None}, "does not hold one ResNet"),
    ],
)
def test_a_checkpoint_that_partly_matches_is_refused(weights, tmp_path, change, message):
    changed = {name: tensor for name, tensor in (weights | change).items() if tensor is not None}
    torch.save({"model": changed}, tmp_path / "part.pth")
    with pytest.raises(HeadlabError, match=message):
        load_backbone(tmp_path / "part.pth")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet-12", "no backbone.*resnet12"),
        ("conv4", "no weights yet"),
        ("timm:resnet1", "Did you mean"),
        ("timm:resnet18.a1", "resnet18.a1_in1k"),
        (__file__, "torch did not save it"),
    ],
)
def test_what_is_no_backbone_gets_a_message(name, message):
    with pytest.raises(HeadlabError, match=message):
        load_backbone(name)


def test_a_saved_backbone_comes_back_whole(saved, tmp_path):
    for place in (tmp_path, tmp_path / "weights.safetensors"):
        loaded = load_backbone(place)
        assert loaded.fingerprint == saved.fingerprint and loaded.extras["scale"] == 3
    larger = load_backbone(tmp_path, 48)
    assert larger.fingerprint != saved.fingerprint and larger.dim == 576 and not larger.extras


def test_a_folder_whose_description_was_edited_is_refused(saved, tmp_path):
    description = json.loads((tmp_path / "network.json").read_text())
    description["preprocessing"]["mean"][0] += 1
    (tmp_path / "network.json").write_text(json.dumps(description))
    with pytest.raises(HeadlabError, match="do not belong together"):
        load_backbone(tmp_path)


@pytest.mark.parametrize(
    ("name", "asked", "size"),
    [("vit_small_patch14_dinov2.lvd142m", None, 224), ("test_resnet.r160_in1k", 48, 48)],
)
def test_timm_models_keep_their_preprocessing_and_reopen(offline_timm, tmp_path, name, asked, size):
    model, usual = load_backbone(f"timm:{name}", asked), timm.get_pretrained_cfg(name)
    geometry = model.preprocessing.geometry
    assert (geometry.size, geometry.crop_fraction) == (size, usual.crop_pct)
    assert model.preprocessing.mean == usual.mean and "ImageNet" in model.history.pretraining
    save_backbone(model, tmp_path)
    assert load_backbone(tmp_path).fingerprint == model.fingerprint


def test_a_module_is_fingerprinted_by_what_it_computes():
    class Scaled(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def forward(self, images):
            return (images * self.factor).tanh()

    prints = [load_backbone(Scaled(factor), 16).fingerprint for factor in (1, 1, 2)]
    assert prints[0] == prints[1] != prints[2]


def test_a_saved_module_needs_its_code(tmp_path):
    model = load_backbone(toy_network(), 16)
    save_backbone(model, tmp_path)
    with pytest.raises(HeadlabError, match="module of your own"):
        load_backbone(tmp_path)
    assert load_backbone(tmp_path, module=toy_network(seed=1)).fingerprint == model.fingerprint
