"""TIM and PT-MAP beside easyfsl, and the other published heads beside batched torch.

python -m benchmarks.more_heads easyfsl STORE     (pip install --no-deps easyfsl==1.5.0)
python -m benchmarks.more_heads shapes
"""

import time
from functools import partial

import click
import numpy as np
import torch
from tabulate import tabulate

import headlab
from benchmarks import plain_torch
from benchmarks.baselines import ready_drawn
from benchmarks.made_up import made_up_features
from benchmarks.timing import machine, seconds
from headlab.evaluation.preparing import prepare
from headlab.evaluation.scoring import score

EPISODES = 10_000
EASYFSL_TIM = "tim:solver=adam-cosine:steps=50:temperature=10:cross_entropy=1"
ITERATIVE = ("metaoptnet", "tim", "pt-map", "laplacianshot")  # timed on fewer episodes
BLOCK_NUMBERS = (2**20, 2**22)  # in a block of torch's, which gets the better
TORCH_HEADS = {
    "ridge:scale=1": plain_torch.ridge,
    "metaoptnet": plain_torch.metaoptnet,
    "dsn": plain_torch.dsn,
    "matching": plain_torch.matching,
    "simpleshot": plain_torch.nearest_mean,
    "easy": plain_torch.nearest_mean,
    f"tim:steps={plain_torch.TIM_STEPS}": plain_torch.tim,
    "pt-map": plain_torch.pt_map,
    "laplacianshot": plain_torch.laplacianshot,
}


@click.group(help=__doc__)
def main() -> None:
    click.echo(machine() + "\n")


def run_easyfsl(method, rows, episodes, count):
    """Its seconds for an episode, and its labels for the first `count`."""
    draw, table, chosen, times = episodes.draw(0, count), torch.tensor(rows), [], []
    for support, labels, query in zip(draw.support, draw.support_labels, draw.query, strict=True):
        episode = table[support], torch.tensor(labels).long(), table[query]
        started = time.perf_counter()
        with torch.no_grad():
            method.process_support_set(*episode[:2])
            chosen.append(method(episode[2]).argmax(1).numpy())
        times.append(time.perf_counter() - started)
    return np.mean(times[1:]), np.stack(chosen)


@main.command()
@click.argument("store")
@click.option("--ours", default=2048, help="Episodes that we are timed on.")
@click.option("--theirs", default=25, help="Episodes that easyfsl is timed on.")
def easyfsl(store: str, ours: int, theirs: int) -> None:
    """5-way episodes at equal settings, with seconds scaled to 10,000 episodes."""
    from easyfsl.methods import PTMAP, TIM

    features, table = headlab.load(store), []
    rows = features.embeddings
    # easyfsl does not normalise after its power, so for the paper's form we do both beforehand.
    powered = headlab.as_head("pt-map").powered(rows, features.norms[0])
    contests = [
        (EASYFSL_TIM, TIM(), rows),
        ("pt-map:normalise=no:steps=10", PTMAP(), rows),
        ("pt-map:normalise=unit", PTMAP(fine_tuning_steps=20, power_factor=1), powered),
    ]
    for shots in (1, 5):
        episodes = headlab.sample_episodes(features, shots=shots, episodes=ours)
        for spec, method, given in contests:
            labels = headlab.evaluate(spec, ready_drawn(episodes, theirs)).predictions
            our_time = seconds(partial(headlab.evaluate, spec, episodes), 2, False) / ours
            their_time, chosen = run_easyfsl(method, given, episodes, theirs)
            times = EPISODES * our_time, EPISODES * their_time, their_time / our_time
            table.append([spec, shots, *times, 100 * (labels == chosen).mean()])
    columns = ["head", "shots", "ours, s", "easyfsl, s", "ratio", "same labels, %"]
    click.echo(tabulate(table, columns, "github", floatfmt=("", "", ".2f", ".0f", ".0f", ".2f")))


def run_torch(function, table, draw, block):
    chosen = []
    for start in range(0, len(draw[0]), block):
        support, labels, query = (part[start : start + block] for part in draw)
        truth = torch.nn.functional.one_hot(labels).float()
        rows = (torch.embedding(table, numbers) for numbers in (support, query))
        chosen.append(function(next(rows), truth, next(rows)).argmax(2))
    return torch.cat(chosen).numpy()


def torch_inputs(head, episodes):
    """What our head reads, with its row-wise changes made beforehand, as ours are."""
    table, whole = episodes.features.table, episodes.whole
    support, labels = whole.support, whole.support_labels
    if head.name == "easy":
        table = table.averaged(head.views)
    if change := getattr(head, "centred", None) or getattr(head, "powered", None):
        table = table.mapped(change)
    rows = table.embeddings
    if head.name == "dsn" and episodes.shape.shots == 1:
        rows, labels = np.concatenate([rows, table.augmented(1)[0]]), labels.repeat(2, 1)
        support = (support[..., None] + [0, table.rows]).reshape(labels.shape)
    return torch.tensor(rows), [torch.tensor(a).long() for a in (support, labels, whole.query)]


@main.command()
@click.option("--dim", default=512)
@click.option(
    "--shape", "sizes", default="2x1,5x1,5x5,20x5,5x100,100x1,100x100", help="ways x shots"
)
@click.option("--head", "names", multiple=True, help="By default all.")
def shapes(dim: int, sizes: str, names: tuple[str, ...]) -> None:
    """How many times as fast as batched torch, and the least share of labels in common."""
    features, table = made_up_features(dim, 100, 115, views=1, base_classes=10), []
    for spec, function in TORCH_HEADS.items():
        name, ratios, agreement = spec.split(":")[0], [], 100.0
        if names and name not in names:
            continue
        for size in sizes.split(","):
            ways, shots = map(int, size.split("x"))
            if name == "dsn" and shots > dim:
                ratios.append(None)
                continue
            rows = ways * (shots + 15)
            work = 1e6 if name in ITERATIVE else 8e6
            count = min(4096, max(2, 2 ** round(np.log2(work / (rows * max(ways, 16))))))
            episodes = headlab.sample_episodes(features, ways, shots, episodes=count)
            head = prepare(headlab.as_head(spec), episodes)
            score([head], episodes, 0, 1)  # compiles
            our_time, records = timed(partial(score, [head], episodes))
            theirs = partial(run_torch, function, *torch_inputs(head, episodes))
            blocks = {min(count, max(1, most // (rows * dim))) for most in BLOCK_NUMBERS}
            trials = (timed(partial(theirs, block)) for block in blocks)
            their_time, chosen = min(trials, key=lambda trial: trial[0])
            ratios.append(their_time / our_time)
            agreement = min(agreement, 100 * (records[0].predictions == chosen).mean())
        table.append([name, *ratios, agreement])
    columns = ["head", *sizes.split(","), "same labels, %"]
    click.echo(tabulate(table, columns, "github", floatfmt=".1f"))


def timed(work):
    """Its seconds and result. Work of under two seconds has a second try, for start-up's sake."""
    started = time.perf_counter()
    result = work()
    first = time.perf_counter() - started
    again = seconds(work, 1 if first > 0.2 else 3, False) if first < 2 else first
    return min(first, again), result


if __name__ == "__main__":
    main()
