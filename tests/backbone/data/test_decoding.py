import numpy as np
import pytest
from PIL import Image

from backbone.data.decoding import Geometry, decode
from backbone.data.parallel import decode_all

RAMP = np.add.outer(np.arange(48) * 3, np.arange(64)).astype(np.uint8)
PHOTO = Image.fromarray(np.dstack([RAMP, 255 - RAMP, RAMP // 2]))
GEOMETRY = Geometry(24, 0.875)


def distance(path, image):
    return np.abs(
        decode(path, GEOMETRY).astype(int) - decode(np.asarray(image.convert("RGB")), GEOMETRY)
    ).mean()


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", "CMYK"), ("JPEG", "L"), ("PNG", "1"), ("GIF", "P"), ("PNG", "RGBA")]
    + [(kind, "RGB") for kind in ("WEBP", "TIFF", "BMP", "HEIF")],
)
def test_each_format_and_mode_is_read_by_content(kind, mode, tmp_path):
    PHOTO.convert(mode).save(tmp_path / "x", kind, quality=95)
    assert distance(tmp_path / "x", PHOTO.convert(mode)) < 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "HEIF"])
def test_exif_makes_a_photo_upright(kind, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PHOTO.rotate(90, expand=True).save(tmp_path / "x", kind, exif=exif.tobytes(), quality=95)
    assert distance(tmp_path / "x", PHOTO) < 3


def test_sixteen_bits_are_scaled_and_transparency_is_white(tmp_path):
    Image.fromarray(RAMP.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.new("RGBA", (30, 30)).save(tmp_path / "clear.png")
    assert distance(tmp_path / "deep.png", Image.fromarray(RAMP)) == 0
    assert decode(tmp_path / "clear.png", GEOMETRY).min() == 255


def test_resizing_agrees_with_torchvision():
    from torchvision.transforms.functional import center_crop, resize

    expected = np.asarray(center_crop(resize(PHOTO, 27), 24)).astype(int)
    assert np.array_equal(decode(np.asarray(PHOTO), GEOMETRY), expected)


def test_a_bad_file_does_not_cost_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr("backbone.data.decoding.PIXEL_LIMIT", 5000)
    PHOTO.save(tmp_path / "a.png")
    PHOTO.resize((99, 99)).save(tmp_path / "b.png")
    pixels, failures = decode_all([tmp_path / f"{name}.png" for name in "cba"], GEOMETRY)
    assert list(failures) == [0, 1] and "limit" in failures[1]
    assert np.array_equal(pixels[2], decode(np.asarray(PHOTO), GEOMETRY))
