"""The whole pipeline in miniature: make images, train, extract, meta-train and sweep."""

from pathlib import Path

from backbone.data.options import DataOptions
from backbone.options import RunOptions, TrainOptions
from cache.files import owning, read_versioned, write_json
from cache.progress import say
from headlab.sweeps.sweep import sweep_heads
from headlab.workflows.glyphs import CHARACTERS, IMAGES_A_CLASS, write_glyphs
from headlab.workflows.stage_one import extract

FORMAT, FORMAT_VERSION, MARKER = "headlab demo", 1, "demo.json"
TRAINING = TrainOptions(recipe="supervised", preset="quick", epochs=15, validations=5)
HEADS = ("cosine", "proto", "nn", "lr", "lr-aug", "svm", "svm-aug", "hypernet:steps=200:width=128")


def demo(out: Path) -> str:
    """Work in the folder `out`, and return the table of results."""
    images, store, results = out / "images", out / "glyphs.zarr", out / "results"
    tables: list[str] = []
    with owning(out, MARKER, FORMAT):
        if (out / MARKER).exists():
            read_versioned(out / MARKER, FORMAT, FORMAT_VERSION)
        write_json(out / MARKER, {"format": FORMAT, "format_version": FORMAT_VERSION})
        say(
            f"The data is made here: {len(CHARACTERS)} characters from matplotlib's DejaVu fonts, "
            f"each distorted {IMAGES_A_CLASS} times. It shows the pipeline and is no benchmark."
        )
        write_glyphs(images)
        source, run = DataOptions(characters=True), RunOptions(overwrite=True)
        extract(images, "conv4", store, source, run, TRAINING)
        sweep_heads([str(store)], results, heads=HEADS, show=tables.append, episodes=2000)
    return "\n".join(tables)
