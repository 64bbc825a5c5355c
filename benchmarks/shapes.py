"""The Numba heads at unusual sizes, on made-up features: python -m benchmarks.shapes"""

import click
import numpy as np
from tabulate import tabulate

import headlab
from benchmarks.baselines import baseline, ready_drawn
from benchmarks.floors import floor
from benchmarks.timing import machine, seconds

HEADS = ("lr", "lr-aug", "svm", "svm-aug", "nn", "proto", "cosine")
# dimensions, ways, shots
SHAPES = (
    (64, 2, 1),
    (64, 5, 100),
    (64, 100, 5),
    (384, 20, 5),
    (640, 2, 100),
    (640, 100, 1),
    (2048, 5, 1),
    (2048, 10, 20),
    (256, 100, 100),
)
VIEWS = 20


def made_up_features(dim: int, classes: int, each: int, views: int = 0) -> headlab.Features:
    """Overlapping classes of uneven size, with a shared offset and a falling spectrum."""
    random = np.random.default_rng(0)
    labels = np.repeat(np.arange(classes), each + random.integers(each // 2 + 1, size=classes))
    spectrum = (1 + np.arange(dim, dtype=np.float32)) ** -0.35

    def noise(*shape: int) -> np.ndarray:
        return spectrum * random.standard_normal((*shape, dim), np.float32)

    images = noise() + 0.5 * noise(classes)[labels] + noise(len(labels))
    return headlab.Features(
        np.stack([images, *(images + 0.5 * noise(len(labels)) for _ in range(views))]), labels
    )


def time_shape(dim: int, ways: int, shots: int, heads: tuple[str, ...], budget: float) -> list[str]:
    augmented = ways * shots <= 25  # the baselines would take minutes on twenty views of more
    features = made_up_features(dim, max(20, ways), shots + 30, VIEWS * augmented)
    cells = []
    for head in heads:
        if head.endswith("-aug") and not augmented:
            cells.append("")
            continue
        spec = f"{head}:views={VIEWS}" if head.endswith("-aug") else head

        def ours(count: int, spec: str = spec) -> float:
            episodes = ready_drawn(headlab.sample_episodes(features, ways, shots, episodes=count))
            return seconds(lambda: headlab.evaluate(spec, episodes), 1, warm_up=False) / count

        pace = min(ours(2) for _ in range(1 if ways * shots > 5000 else 2))
        count = int(np.clip(4 * budget / pace, 2, 10_000))
        pace = min(ours(count) for _ in range(3 if count == 10_000 else 1)) if count > 2 else pace
        episodes = headlab.sample_episodes(features, ways, shots, episodes=count)
        ratio = baseline(head, episodes, budget, VIEWS)[1] / pace
        cells.append(f"{ratio:.1f} ({pace * count / floor(head, episodes, VIEWS):.1f})")
    return cells


@click.command()
@click.option("--budget", default=0.2, help="Seconds for each baseline, which is then scaled up.")
@click.option("--head", "heads", multiple=True, default=HEADS)
@click.option(
    "--shape", "shapes", multiple=True, nargs=3, type=int, default=SHAPES, help="DIM WAYS SHOTS"
)
def main(budget: float, heads: tuple[str, ...], shapes: tuple[tuple[int, int, int], ...]) -> None:
    rows = [[*shape, *time_shape(*shape, heads, budget)] for shape in shapes]
    click.echo(f"Speed over the baseline's (and our time over the floor) on {machine()}\n")
    click.echo(tabulate(rows, ["dim", "ways", "shots", *heads], "github"))


if __name__ == "__main__":
    main()
