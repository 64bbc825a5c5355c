"""How often `lr` and `svm` give scikit-learn's label: python -m benchmarks.exactness STORE"""

import itertools
import warnings

import click
from tabulate import tabulate
from threadpoolctl import threadpool_limits

import headlab
from benchmarks.references import agreement

WAYS, SHOTS, COSTS = (2, 5, 20), (1, 5, 20), (0.01, 1, 30, 1000)


@click.command()
@click.argument("store")
@click.option("--queries", default=3000, help="For each head, C, ways and shots.")
def main(store: str, queries: int) -> None:
    warnings.filterwarnings("ignore", module="sklearn|scipy")  # its line search meets rounding
    threadpool_limits(1)
    features, rows = headlab.load(store), []
    for head, c in itertools.product(("lr", "svm"), COSTS):
        cells = []
        for ways, shots in itertools.product(WAYS, SHOTS):
            episodes = headlab.sample_episodes(features, ways, shots, 50, queries // (50 * ways))
            cells.append(agreement(head, c, episodes))
        differing, asked = sum((~cell).sum() for cell in cells), sum(map(len, cells))
        rows.append([head, c, asked, differing, 100 * min(cell.mean() for cell in cells)])
    click.echo(tabulate(rows, ["head", "C", "queries", "differ", "worst shape, % equal"], "github"))


if __name__ == "__main__":
    main()
