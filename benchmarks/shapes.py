"""The Numba heads at unusual sizes, on made-up features: python -m benchmarks.shapes"""

import click
from tabulate import tabulate

import headlab
from benchmarks.baselines import baseline, our_pace
from benchmarks.floors import floor
from benchmarks.heads import HEADS
from benchmarks.made_up import made_up_features
from benchmarks.timing import machine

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
    (96, 3, 2),
    (768, 50, 3),
    (1280, 7, 30),
)
VIEWS = 20


def time_shape(dim: int, ways: int, shots: int, heads: tuple[str, ...], budget: float) -> list[str]:
    augmented = ways * shots <= 25  # the baselines would take minutes on twenty views of more
    features = made_up_features(dim, max(20, ways), shots + 30, VIEWS * augmented)
    episodes = headlab.sample_episodes(features, ways, shots)

    def cell(head: str) -> str:
        spec = f"{head}:views={VIEWS}" if head.endswith("-aug") else head
        ours, theirs = our_pace(spec, episodes, budget), baseline(head, episodes, budget, VIEWS)[1]
        return f"{theirs / ours:.1f} ({ours * len(episodes) / floor(head, episodes, VIEWS):.1f})"

    return [cell(head) if augmented or not head.endswith("-aug") else "" for head in heads]


@click.command()
@click.option("--budget", default=0.5, help="Seconds of trials for each side of a cell.")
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
