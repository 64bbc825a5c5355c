import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import backbone
from backbone.embedding import Embedder
from backbone.hardware import Hardware
from backbone.networks.loading import load_backbone, new_backbone, usual_preprocessing
from backbone.options import RunOptions
from cache.errors import HeadlabError
from tests.backbone.toys import toy_arrays, toy_network, with_used_batch_norm

PIXELS = toy_arrays()["val"][0][::6]


def embedder(model, precision="float32"):
    return Embedder(model, Hardware.alone(RunOptions(device="cpu", precision=precision)))


def plainly(model):
    colours = (
        np.float32(each) for each in (model.preprocessing.mean, model.preprocessing.deviation)
    )
    images = (PIXELS / np.float32(255) - next(colours)) / next(colours)
    return model.network(torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()).detach().numpy()


@pytest.mark.parametrize("architecture", ["conv4", "resnet12-narrow"])
def test_the_fast_network_computes_what_the_plain_one_does(architecture):
    model = new_backbone(architecture, usual_preprocessing(None, 16))
    with_used_batch_norm(model.network, 16)
    before, fast, expected = model.fingerprint, embedder(model), plainly(model)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in fast.network.modules())
    np.testing.assert_allclose(fast.embed_pixels(PIXELS), expected, atol=1e-4)
    rough = embedder(model, "bfloat16").embed_pixels(PIXELS)
    assert 0 < np.linalg.norm(rough - expected) < 0.02 * np.linalg.norm(expected)
    assert model.fingerprint == before


class Awkward(nn.Module):
    """Uses one convolution twice, and flattens in a way that channels-last would break."""

    def __init__(self, branching):
        super().__init__()
        self.conv, self.norm, self.branching = nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), branching

    def forward(self, images):
        if self.branching and images.shape[0] == 0:
            return images
        return self.conv(self.norm(self.conv(images))).view(images.size(0), -1)


@pytest.mark.parametrize("branching", [False, True])
def test_a_module_that_cannot_be_rearranged_runs_as_it_is(branching):
    model = load_backbone(with_used_batch_norm(Awkward(branching), 16), 16)
    np.testing.assert_allclose(embedder(model).embed_pixels(PIXELS), plainly(model), atol=1e-4)


def test_an_embedding_does_not_depend_on_its_batch():
    fast = embedder(load_backbone(toy_network().train(), 16))
    np.testing.assert_allclose(fast.embed(PIXELS[3:4]), fast.embed(PIXELS)[3:4], atol=1e-6)


def test_paths_pil_images_and_arrays_embed_alike_in_one_call(tmp_path):
    Image.fromarray(PIXELS[0]).save(tmp_path / "a.png")
    forms = [tmp_path / "a.png", str(tmp_path / "a.png"), Image.fromarray(PIXELS[0]), PIXELS[0]]
    unit = backbone.embed(
        [*forms, PIXELS[1, :, :, 0]], toy_network(), image_size=24, precision="float32"
    )
    assert unit.shape == (5, 32) and unit.dtype == np.float32
    np.testing.assert_allclose(np.linalg.norm(unit, axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(unit[:4], unit[[0] * 4], atol=1e-6)


def test_unusable_images_are_named(tmp_path):
    fast = embedder(load_backbone(toy_network(), 16))
    (tmp_path / "empty.jpg").touch()
    with pytest.raises(HeadlabError, match=r"empty\.jpg"):
        fast.embed([PIXELS[0], tmp_path / "empty.jpg"])
    with pytest.raises(HeadlabError, match="uint8"):
        fast.embed(PIXELS / 255)
    for single in (str(tmp_path / "empty.jpg"), PIXELS[0], Image.fromarray(PIXELS[0])):
        with pytest.raises(HeadlabError, match="in a list"):
            fast.embed(single)
