from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

from backbone.augmentation import DRAWS, Viewer, choose_augmentation
from backbone.data.decoding import Geometry, decode
from backbone.data.imageset import ImageSet
from backbone.networks.model import Preprocessing
from cache.errors import HeadlabError

MEAN, DEVIATION = (0.5, 0.4, 0.3), (0.2, 0.3, 0.25)
CHANGES = functional.adjust_brightness, functional.adjust_contrast, functional.adjust_saturation


def preprocessing(size, crop=1.0, interpolation="bilinear"):
    return Preprocessing(Geometry(size, crop, False, interpolation), MEAN, DEVIATION)


def noise(count, side):
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (count, side, side, 3), generator=generator, dtype=torch.uint8)
    return pixels, torch.rand(count, DRAWS, generator=generator)


@pytest.mark.parametrize(
    ("kind", "side", "size", "interpolation", "padding"),
    [
        ("shift", 28, 28, "bilinear", 2),
        ("shift-flip", 32, 32, "bilinear", 4),
        ("shift-flip-jitter", 32, 32, "bicubic", 4),
        ("shift-flip-jitter", 84, 84, "bilinear", 8),
        ("resized-crop", 32, 56, "bicubic", None),
        ("resized-crop", 40, 40, "bilinear", None),
    ],
)
def test_views_agree_with_torchvision_given_the_same_parameters(
    kind, side, size, interpolation, padding
):
    viewer = Viewer(preprocessing(size, interpolation=interpolation), kind, side)
    pixels, draws = noise(24, side)
    views = viewer(pixels, draws)
    for image, view, *parameters in zip(pixels, views, *viewer.variation(draws), strict=True):
        corner, extent, flip, factors, order = (each.tolist() for each in parameters)
        window, expected = [int(edge) for edge in corner + extent], image.permute(2, 0, 1) / 255
        if padding:
            fill = "edge" if kind == "shift" else "constant"
            expected = functional.crop(
                functional.pad(expected, padding, padding_mode=fill), *window
            )
        else:
            method = InterpolationMode(interpolation)
            expected = functional.resized_crop(expected, *window, [size] * 2, method).clamp(0, 1)
        expected = functional.horizontal_flip(expected) if flip else expected
        for change in order if kind in ("shift-flip-jitter", "resized-crop") else []:
            expected = CHANGES[change](expected, factors[change])
        expected = functional.normalize(expected, MEAN, DEVIATION)
        torch.testing.assert_close(view, expected, atol=1e-4, rtol=0)


def test_parameters_cover_their_ranges_and_no_more():
    draws = noise(4000, 1)[1]
    shifted = Viewer(preprocessing(32), "shift-flip-jitter").variation(draws)
    assert shifted.corner.unique().tolist() == list(range(9))
    assert 0.45 < shifted.flip.float().mean() < 0.55
    assert 0.6 <= shifted.factors.min() < 0.61 and 1.39 < shifted.factors.max() <= 1.4
    assert len(shifted.order.unique(dim=0)) == 6
    cropped = Viewer(preprocessing(64), "resized-crop").variation(draws)
    assert cropped.corner.min() == 0 and (cropped.corner + cropped.extent).max() == 64
    assert cropped.extent.prod(1).min() > 0.48 * 64**2
    assert not Viewer(preprocessing(28), "shift").variation(draws).flip.any()


@pytest.mark.parametrize("kind", ["shift-flip-jitter", "resized-crop"])
def test_copies_of_an_image_in_one_batch_get_different_views(kind):
    pixels, draws = noise(16, 32)
    views = Viewer(preprocessing(32), kind)(pixels[:1].expand(16, -1, -1, -1), draws)
    assert len(views.flatten(1).unique(dim=0)) == 16


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_enlarging_on_the_device_matches_the_decoder(interpolation):
    wanted = preprocessing(48, 0.875, interpolation)
    pixels = noise(3, 20)[0] // 2 + 64
    decoded = np.stack([decode(image, wanted.geometry) for image in pixels.numpy()])
    late, early = Viewer(wanted, side=20)(pixels), Viewer(wanted)(torch.from_numpy(decoded))
    assert (late - early).abs().max() * min(DEVIATION) * 255 < 1.5  # Pillow rounds twice


def test_characters_are_never_flipped():
    photos, usual = ImageSet({}), preprocessing(28)
    characters = replace(photos, characters=True)
    assert choose_augmentation(None, photos, usual) == "shift-flip-jitter"
    assert choose_augmentation(None, characters, usual) == "shift"
    with pytest.raises(HeadlabError, match="changes a character's class"):
        choose_augmentation("resized-crop", characters, usual)
