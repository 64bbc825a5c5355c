"""A many-class image set made on the spot: distorted characters from matplotlib's fonts."""

import math
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

# No two look alike, so that no test class is a base class under another name.
CHARACTERS = (
    "23456789ABCDEFGHJKLMNPQRSTUVWXYZabdefghijkmnqrty"
    "ΔΘΛΞΠΣΦΨΩαβδζλμξπσςБЖЛЦЧШЪЭЮЯ#$%&?@£¥§¶±÷×¿=<{«∞√"
)
FONTS = ("Sans", "Sans-Bold", "Sans-Oblique", "SansMono", "SansMono-Bold", "Serif", "Serif-Bold")
SIDE, CANVAS = 28, 84
IMAGES_A_CLASS = 40


def write_glyphs(folder: Path, characters: str = CHARACTERS, each: int = IMAGES_A_CLASS) -> None:
    """Write `train`, `val` and `test` class folders, with 60, 20 and 20 percent of the classes."""
    shelf = Path(matplotlib.get_data_path(), "fonts", "ttf")
    fonts = [ImageFont.truetype(shelf / f"DejaVu{name}.ttf", 0.6 * CANVAS) for name in FONTS]
    random = np.random.default_rng(0)
    for place, character in enumerate(random.permutation(list(characters))):
        split = ("train", "train", "train", "val", "test")[place % 5]
        target = folder / split / f"U+{ord(character):04X}"
        target.mkdir(parents=True, exist_ok=True)
        prints = [_print(character, font) for font in fonts]
        for number in range(each):
            _distort(prints[number % len(prints)], random).save(target / f"{number:02}.png")


def _print(character: str, font: ImageFont.FreeTypeFont) -> Image.Image:
    page = Image.new("L", (CANVAS, CANVAS))
    left, top, right, bottom = font.getbbox(character)
    corner = (CANVAS - left - right) / 2, (CANVAS - top - bottom) / 2
    ImageDraw.Draw(page).text(corner, character, fill=255, font=font)
    return page


def _distort(page: Image.Image, random: np.random.Generator) -> Image.Image:
    """Turn, stretch, shear and shift the character, cross it with a stroke, and add noise."""
    angle = random.uniform(-0.45, 0.45)
    turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    matrix = turn @ (0.8 * np.eye(2) + random.uniform(-0.15, 0.15, (2, 2)))
    centre = np.full(2, CANVAS / 2)
    shift = centre - matrix @ centre + random.uniform(-6, 6, 2)
    warp = np.column_stack([matrix, shift]).ravel().tolist()
    moved = page.transform(page.size, Image.Transform.AFFINE, warp, Image.Resampling.BILINEAR)
    ImageDraw.Draw(moved).line(random.uniform(0, CANVAS, 4).tolist(), fill=255, width=3)
    ink = np.asarray(moved.reduce(CANVAS // SIDE)) * random.uniform(0.5, 0.8)
    return Image.fromarray(
        np.clip(230 - ink + random.normal(0, 18, ink.shape), 0, 255).astype("u1")
    )
