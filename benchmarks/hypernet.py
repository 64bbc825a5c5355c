"""Learned heads beside plain float32 torch: python -m benchmarks.hypernet STORE [--shapes]"""

import copy
import math
import time
from functools import partial

import click
import numpy as np
import torch
from tabulate import tabulate
from torch import nn
from torch.nn import functional

import headlab
from benchmarks.timing import machine, seconds
from cache.memory import keep_freed_memory
from headlab.evaluation.preparing import prepare
from headlab.metatraining.loop import Loop
from headlab.metatraining.tasks import TaskSource

CASES = (("hypernet-paper", 1), ("hypernet-paper", 5), ("hypernet", 1))
SHAPES = ((64, 2, 1), (64, 100, 100), (2048, 2, 1), (2048, 100, 1))  # dimensions, ways, shots
HEADS = ("hypernet", "feat", "shot-free", "auto")
PLAIN_ROWS = (5000, 20_000)  # in a block; the baseline gets the better
TURNS, TURN_SECONDS = 3, 0.3


class PlainHypernetwork(nn.Module):
    """Equations 1 to 3, as one would first write them, in the sizes of `head`."""

    def __init__(self, head) -> None:
        super().__init__()
        width, inputs = head.network.generator.w1.shape
        self.root, self.ways = math.sqrt(inputs - 1), head.setting.protocol.ways
        self.outlier_weight = head.outlier_weight
        self.w1, self.w2 = nn.Linear(inputs, width, False), nn.Linear(width, inputs, False)
        self.layer = nn.TransformerEncoderLayer(
            width, 1, head.mlp_ratio * width, dropout=0, batch_first=True, norm_first=True
        )

    def classifier(self, support):
        means = support.unflatten(1, (self.ways, -1)).mean(2)
        lengths = means.norm(dim=2, keepdim=True)
        p = torch.cat([means / lengths, lengths - 1], 2)
        p_hat = self.w2(self.layer(self.root * self.w1(p))) / self.root
        return functional.normalize(p_hat[..., :-1], dim=2), p_hat[..., -1].sigmoid()

    def forward(self, support, labels, query):
        w, b = self.classifier(support)
        return query @ w.mT - b[:, None]

    def loss(self, tasks):
        w, b = self.classifier(tasks.support)
        logits = torch.einsum("lqd,mnd->mlqn", tasks.query, w) - b[:, None, None]
        own = torch.eye(len(w), dtype=torch.bool)
        loss = functional.cross_entropy(logits[own].flatten(0, 1), tasks.query_labels.flatten())
        outliers = logits[~own].log_softmax(2).mean() if len(w) > 1 else 0
        return loss - self.outlier_weight * outliers


def plain_version(head):
    """A module and its loss. FEAT's and Shot-Free's are plain torch already, here in float32."""
    if head.name.startswith("hypernet"):
        network = PlainHypernetwork(head)
        return network, network.loss
    twin = copy.deepcopy(head)
    return twin.network, partial(twin.loss, twin.network)


def plain_auto(head, support, labels, query):
    """Its embedding of each gathered image, and then only the nearest mean."""
    support, query = (
        torch.from_numpy(head.embedding(rows.flatten(0, 1).numpy())).view(*rows.shape[:2], -1)
        for rows in (support, query)
    )
    means = support.unflatten(1, (head.setting.protocol.ways, -1)).mean(2)
    return 2 * query @ means.mT - means.square().sum(2)[:, None]


def time_step(head, base) -> tuple[float, float]:
    """Both train on the same ready-made tasks, by turns, with the head's own kind of optimiser."""
    plan = head.plan(base, None, head.training_shape())
    supply = plan.training
    tasks = TaskSource(base, supply.classes, supply.shape, 0, False).apart(0, head.tasks_a_step)
    loop, (plain, loss) = Loop(head, head.network.train(), plan), plain_version(head)
    sgd = partial(torch.optim.SGD, momentum=0.9, nesterov=True)
    optimizer = (sgd if head.optimizer == "sgd" else torch.optim.AdamW)(
        plain.parameters(), head.learning_rate, weight_decay=head.weight_decay
    )

    def plain_step() -> None:
        optimizer.zero_grad()
        loss(tasks).backward()
        optimizer.step()

    sides = partial(loop.step, tasks, head.learning_rate), plain_step
    steps = math.ceil(TURN_SECONDS / sum(seconds(side, 1) for side in sides))
    turns = [[seconds(side, steps, False) for side in sides] for _ in range(TURNS)]
    return tuple(np.min(turns, axis=0))


@torch.no_grad()
def time_scoring(head, episodes) -> tuple[float, float]:
    """Ours is the whole `evaluate`, folding included. The baseline is scaled up from a block."""
    ours = seconds(lambda: headlab.evaluate(head, episodes, device="cpu"), 1, False)
    plain = partial(plain_auto, head) if head.name == "auto" else plain_version(head)[0].eval()
    table = torch.from_numpy(episodes.features.embeddings)
    arrays = episodes.support, episodes.support_labels, episodes.query, episodes.query_labels

    def score_block(count: int) -> None:
        support, labels, query, answers = (torch.tensor(array[:count]).long() for array in arrays)
        (plain(table[support], labels, table[query]).argmax(2) == answers).float().mean(1)

    rows = episodes.shape.supports + episodes.shape.query_rows
    counts = {min(math.ceil(most / rows), len(episodes)) for most in PLAIN_ROWS}
    each = min(seconds(partial(score_block, count), 2, False) / count for count in counts)
    return ours, each * len(episodes)


def timings(name: str, features, ways: int, shots: int, count: int):
    few = headlab.sample_episodes(features, ways, shots, episodes=2)
    spec = name if name == "auto" else f"{name}:steps=1:val_episodes=1:augment=false"
    case, started = [name, features.dim, ways, shots], time.perf_counter()
    head = prepare(headlab.as_head(spec), few, "cpu")
    if name == "auto":
        yield [*case, "tuning", time.perf_counter() - started]
    headlab.evaluate(head, few, device="cpu")  # loads the kernels
    episodes = headlab.sample_episodes(features, ways, shots, episodes=count)
    jobs = {f"{count:,} episodes": time_scoring(head, episodes)}
    if name != "auto":
        jobs["a training step"] = time_step(head, features.base)
    for job, (ours, plain) in jobs.items():
        yield [*case, job, ours, plain, plain / ours]


def made_up(dim: int, shots: int):
    random = np.random.default_rng(0)

    def split(name: str, classes: int, **others):
        labels = np.arange(classes).repeat(shots + 20)
        rows = random.standard_normal((len(labels), dim), np.float32) * (dim**0.25 / 1.5)
        rows += random.standard_normal((classes, dim), np.float32)[labels]
        return headlab.Features(rows, [f"{name} {label}" for label in labels], **others)

    return split("novel", 100, base=split("base", 200), validation=split("validation", 100))


@click.command()
@click.argument("store")
@click.option("--shapes", is_flag=True, help="Time made-up features of unusual shapes instead.")
def main(store: str, shapes: bool) -> None:
    keep_freed_memory()
    rows = []
    for dim, ways, shots in SHAPES if shapes else ():
        features = made_up(dim, shots)
        rows += [row for name in HEADS for row in timings(name, features, ways, shots, 100)]
    for name, shots in () if shapes else CASES:
        rows += timings(name, headlab.load(store, "val"), 5, shots, 10_000)
    columns = ["head", "d", "ways", "shots", "job", "ours, s", "plain, s", "ratio"]
    table = tabulate(rows, columns, "github", floatfmt=[""] * 5 + [".4f", ".4f", ".1f"])
    click.echo(f"On {machine()}\n\n{table}")


if __name__ == "__main__":
    main()
