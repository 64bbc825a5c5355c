import io
import struct
import zlib

import joblib
import numpy as np
import pytest
from PIL import Image, ImageCms

from backbone.data.decoding import Geometry, decode, examine
from backbone.data.parallel import decode_batches, survey
from backbone.data.png import sound_png_size

RAMP = np.add.outer(np.arange(48) * 3, np.arange(64)).astype(np.uint8)
PHOTO = Image.fromarray(np.dstack([RAMP, 255 - RAMP, RAMP // 2]))
GEOMETRY = Geometry(24, 0.875)


def decode_all(pictures, geometry):
    _, pixels, failures = zip(*decode_batches(pictures, geometry), strict=True)
    return np.concatenate(pixels), {row: why for some in failures for row, why in some.items()}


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


def saved(image, kind, **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return np.frombuffer(file.getvalue(), np.uint8)


def grey_inks_profile():
    """An ICC profile of a press on which every ink prints grey."""
    inks = np.indices((2,) * 4).reshape(4, -1).any(0)
    lab = np.stack([255 * ~inks, *np.full((2, 16), 128)], 1).astype(np.uint8).tobytes()
    matrix, ramp = (np.eye(3) * 65536).astype(">i4").tobytes(), bytes(range(256))
    table = b"mft1\0\0\0\0\4\3\2\0" + matrix + ramp * 4 + lab + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_is_shown_through_its_profile(kind):
    cyan = Image.new("CMYK", (32, 32), (128, 0, 0, 0))
    pixels = decode(saved(cyan, kind, icc_profile=grey_inks_profile()), GEOMETRY)
    assert np.abs(pixels.astype(int) - 119).max() < 4  # a lightness of 50


@pytest.mark.parametrize(
    ("kind", "mode", "settings"),
    [
        ("JPEG", "CMYK", {"icc_profile": b"junk" * 50}),
        (
            "JPEG",
            "CMYK",
            {"icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()},
        ),
        ("PNG", "RGB", {"icc_profile": bytes(2_000_000)}),
        ("PNG", "RGB", {"exif": b"Exif\0\0no TIFF header"}),
        ("WEBP", "RGB", {"exif": b"Exif\0\0no TIFF header"}),
    ],
)
def test_odd_metadata_does_not_cost_the_picture(kind, mode, settings):
    assert distance(saved(PHOTO.convert(mode), kind, quality=95, **settings), PHOTO) < 3


def test_a_large_jpeg_is_decoded_reduced_to_nearly_the_same_pixels(monkeypatch):
    large, sizes, resize = PHOTO.resize((801, 603)), [], Image.Image.resize
    content = saved(large, "JPEG", quality=95)
    monkeypatch.setattr(
        Image.Image, "resize", lambda image, *how: sizes.append(image.size) or resize(image, *how)
    )
    assert distance(content, large) < 1.5
    assert sizes == [(101, 76), (801, 603)]


@pytest.mark.parametrize("mode", ["1", "L", "RGB", "RGBA"])
def test_no_png_that_fails_to_decode_passes_examination(mode):
    content = saved(PHOTO.resize((5, 3)).convert(mode), "PNG")
    assert sound_png_size(content.tobytes()) == (5, 3)
    for place in range(len(content)):
        flipped = content.copy()
        flipped[place] ^= 1
        assert not sound_png_size(flipped.tobytes())
        assert not sound_png_size(content[:place].tobytes())


@pytest.mark.parametrize("packed", [zlib.compress(b"\0ab\0cd")[:5], zlib.compress(b"\0ab\7cd")])
def test_a_png_that_was_written_wrongly_fails_examination(packed):
    chunks = b"IHDR" + struct.pack(">II5B", 2, 2, 8, 0, 0, 0, 0), b"IDAT" + packed, b"IEND"
    content = b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )
    with pytest.raises(OSError, match=r"truncated|data stream"):
        examine(np.frombuffer(content, np.uint8))


def test_processes_decode_as_threads_do_wherever_the_caller_has_moved(tmp_path, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
    names = ["a.png", "absent.png", saved(PHOTO, "PNG")]
    for turn in (0, 180):
        (tmp_path / str(turn)).mkdir()
        monkeypatch.chdir(tmp_path / str(turn))
        PHOTO.rotate(turn).save("a.png")
        results = []
        for processes_from in (100, 1):
            monkeypatch.setattr("backbone.data.parallel.PROCESSES_FROM", processes_from)
            pixels, failures = decode_all(names, GEOMETRY)
            results.append((pixels.tolist(), failures, survey(names).digests.tolist()))
        assert results[0] == results[1] and list(failures) == [1]


def test_decoding_waits_for_a_slow_consumer(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
    monkeypatch.setattr("backbone.data.parallel.LARGEST_BATCH", 1)
    started = []
    monkeypatch.setattr("backbone.data.parallel.decode", lambda *_, **__: started.append(0) or 0)
    ahead = [len(started) - rows.stop for rows, _, _ in decode_batches(["x"] * 200, GEOMETRY)]
    assert len(ahead) == 200 and max(ahead) < 16
