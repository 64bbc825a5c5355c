"""The one decoder: any image file becomes the upright RGB picture that a viewer shows."""

import io
import os
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pillow_heif
import xxhash
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError

from backbone.data.png import sound_png_size
from cache.errors import HeadlabError, unknown

pillow_heif.register_heif_opener(thumbnails=False)
Image.init()
PngImagePlugin.MAX_TEXT_CHUNK = 1 << 25  # photo editors write more metadata than the default 1 MB

# A file's path, a file's bytes as uint8 [n], or pixels as uint8 [height, width, 3].
Picture = str | os.PathLike[str] | np.ndarray

# Part of every fingerprint, so change it whenever the same file would give other pixels.
DECODING_RULES = "upright by EXIF; transparency over white; 16-bit / 257; JPEG reduced to >= 1.4x"
PIXEL_LIMIT = 175_000_000
REDUCTION_MARGIN = 1.4
LONGEST_ASPECT = 16  # a longer strip is trimmed first, as enlarging it whole could fill the memory
# Pillow knows more formats, but some are text, and EPS runs a program.
FORMATS: list[str] = [
    name
    for name in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM", "JPEG2000")
    if name in Image.OPEN
]
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Geometry:
    """Resize the short side to size / crop_fraction, then keep the central size x size pixels."""

    size: int
    crop_fraction: float = 1.0
    squash: bool = False  # resize both sides to that length, whatever the aspect
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        known = [kind.name.lower() for kind in Image.Resampling]
        if self.interpolation not in known:
            raise unknown("interpolation", self.interpolation, known)
        if self.size < 1 or not 0 < self.crop_fraction <= 1:
            raise HeadlabError(f"Expected a positive size and a crop fraction up to 1: {self}.")

    @property
    def short_side(self) -> int:
        return int(self.size / self.crop_fraction)


def as_picture(image: Picture | Image.Image) -> Picture:
    """A path as it is; a PIL image, or grey or transparent pixels, as RGB pixels."""
    if isinstance(image, Image.Image):
        return np.asarray(_as_rgb(ImageOps.exif_transpose(image)))
    if not isinstance(image, np.ndarray):
        return image
    if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (3,), (4,)):
        raise HeadlabError(
            "Expected each image as uint8 [height, width] or [height, width, 3 or 4], "
            f"but got {image.dtype} {list(image.shape)}."
        )
    return image if image.shape[2:] == (3,) else as_picture(Image.fromarray(image))


def decode(picture: Picture, geometry: Geometry, digest: int | None = None) -> np.ndarray:
    """uint8 [size, size, 3]. A bad file raises whatever Pillow raises; see `reason`.

    So does one that no longer has the `digest` that `examine` gave, by which its results are kept.
    """
    if isinstance(picture, np.ndarray) and picture.ndim == 3:
        if picture.shape[:2] == (geometry.size,) * 2 == (geometry.short_side,) * 2:
            return picture
        return _resize(Image.fromarray(picture), geometry)
    content = _content(picture)
    if digest not in (None, xxhash.xxh3_64_intdigest(content)):
        raise ValueError("its content is different now")
    with _open(content) as image:
        return _resize(_shown(image, int(geometry.short_side * REDUCTION_MARGIN)), geometry)


def examine(picture: Picture) -> tuple[int, int]:
    """A picture's 64-bit digest, and its side if square (else 0). Raises if `decode` would."""
    if isinstance(picture, np.ndarray) and picture.ndim == 3:
        content, (height, width) = picture.tobytes(), picture.shape[:2]
    elif size := sound_png_size(content := _content(picture)):
        width, height = size
    else:
        with _open(content) as image:
            width, height = image.size
            _shown(image, 1)
    return xxhash.xxh3_64_intdigest(content), width if width == height else 0


def reason(error: Exception) -> str:
    """Why a picture could not be read, for a message."""
    if isinstance(error, UnidentifiedImageError):
        return "damaged, or not an image"
    if isinstance(error, Image.DecompressionBombError):
        return f"more than the limit of {PIXEL_LIMIT:,} pixels"
    return getattr(error, "strerror", None) or str(error).strip() or type(error).__name__


def _content(picture: Picture) -> bytes:
    return picture.tobytes() if isinstance(picture, np.ndarray) else Path(picture).read_bytes()


def _open(content: bytes) -> Image.Image:
    if not content:
        raise ValueError("empty file")
    image = Image.open(io.BytesIO(content), formats=FORMATS)
    if image.width * image.height > PIXEL_LIMIT:
        raise Image.DecompressionBombError
    return image


def _shown(image: Image.Image, least_side: int) -> Image.Image:
    """Upright and RGB. A JPEG is reduced as far as leaves both sides `least_side` long."""
    image.draft(None, (least_side, least_side))
    image.load()
    turn = None
    with suppress(SyntaxError, ValueError, struct.error):  # viewers pass over damaged EXIF
        turn = UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return _as_rgb(image if turn is None else image.transpose(turn))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"values outside 0 to {white}; save it with 8 or 16 bits")
        image = Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(OSError, ImageCms.PyCMSError):  # a damaged profile, or one for other inks
            inks, screen = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(inks, screen, "CMYK", "RGB").apply(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _resize(image: Image.Image, geometry: Geometry) -> np.ndarray:
    """torchvision's Resize and CenterCrop, to the last bit."""
    size, short, least = geometry.size, geometry.short_side, min(image.size)
    if not geometry.squash and max(image.size) > LONGEST_ASPECT * least:
        image = _centre(image, *(min(length, LONGEST_ASPECT * least) for length in image.size))
    width, height = (short if geometry.squash else short * side // least for side in image.size)
    method = Image.Resampling[geometry.interpolation.upper()]
    return np.asarray(_centre(image.resize((width, height), method), size, size))


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    if image.size == (width, height):
        return image
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
