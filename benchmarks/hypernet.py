"""The hypernetwork beside a plain float32 torch version: python -m benchmarks.hypernet STORE"""

import math
from functools import partial

import click
import torch
from tabulate import tabulate
from torch import nn
from torch.nn import functional

import headlab
from benchmarks.timing import machine, seconds
from cache.memory import keep_freed_memory
from headlab.metatraining.loop import Loop
from headlab.metatraining.tasks import TaskSource

EPISODES, STEPS, TASKS, WAYS = 10_000, 5, 8, 5
BLOCKS = (64, 256)
CASES = (("hypernet-paper", 1), ("hypernet-paper", 5), ("hypernet", 1))


class Plain(nn.Module):
    """Equations 1 to 3, as one would first write them, in the sizes of `head`."""

    def __init__(self, head) -> None:
        super().__init__()
        width, inputs = head.network.generator.w1.shape
        self.root = math.sqrt(inputs - 1)
        self.w1, self.w2 = nn.Linear(inputs, width, False), nn.Linear(width, inputs, False)
        self.layer = nn.TransformerEncoderLayer(
            width, 1, head.mlp_ratio * width, dropout=0, batch_first=True, norm_first=True
        )

    def forward(self, support):
        means = support.unflatten(1, (WAYS, -1)).mean(2)
        lengths = means.norm(dim=2, keepdim=True)
        p = torch.cat([means / lengths, lengths - 1], 2)
        p_hat = self.w2(self.layer(self.root * self.w1(p))) / self.root
        return functional.normalize(p_hat[..., :-1], dim=2), p_hat[..., -1].sigmoid()


def plain_step(network, optimizer, tasks, outlier_weight) -> None:
    w, b = network(tasks.support)
    logits = torch.einsum("lqd,mnd->mlqn", tasks.query, w) - b[:, None, None]
    own = torch.eye(TASKS, dtype=torch.bool)
    loss = functional.cross_entropy(logits[own].flatten(0, 1), tasks.query_labels.flatten())
    loss = loss - outlier_weight * logits[~own].log_softmax(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def plain_evaluation(network, episodes, block: int, count: int) -> None:
    table = torch.from_numpy(episodes.features.embeddings)
    arrays = episodes.support, episodes.query, episodes.query_labels
    for support, query, answers in zip(
        *(torch.from_numpy(array[:count]).split(block) for array in arrays), strict=True
    ):
        w, b = network(table[support])
        ((table[query] @ w.mT - b[:, None]).argmax(2) == answers).float().mean(1)


def time_step(head, base) -> tuple[float, float]:
    """Both train on the same ready-made tasks, with the head's own kind of optimiser."""
    plan = head.plan(base, None, head.training_shape())
    supply = plan.training
    tasks = TaskSource(base, supply.classes, supply.shape, 0, False).apart(0, TASKS)
    loop, plain = Loop(head, head.network.train(), plan), Plain(head)
    sgd = partial(torch.optim.SGD, momentum=0.9, nesterov=True)
    optimizer = (sgd if head.optimizer == "sgd" else torch.optim.AdamW)(
        plain.parameters(), head.learning_rate, weight_decay=head.weight_decay
    )
    ours = seconds(lambda: loop.step(tasks, head.learning_rate), STEPS)
    return ours, seconds(lambda: plain_step(plain, optimizer, tasks, head.outlier_weight), STEPS)


def time_evaluation(head, episodes, sample: int) -> tuple[float, float]:
    """Ours is the whole `evaluate`, folding included. The baseline is scaled up from a sample."""
    ours, plain = (
        seconds(lambda: headlab.evaluate(head, episodes, device="cpu"), 1, False),
        Plain(head).eval(),
    )
    plain_evaluation(plain, episodes, 8, 8)
    trials = (partial(plain_evaluation, plain, episodes, block, sample) for block in BLOCKS)
    return ours, min(seconds(trial, 1, False) for trial in trials) * len(episodes) / sample


@click.command()
@click.argument("store")
@click.option("--sample", default=512, help="Episodes for the baseline, which is then scaled up.")
def main(store: str, sample: int) -> None:
    keep_freed_memory()
    features, rows = headlab.load(store, "val"), []
    for name, shots in CASES:
        few = headlab.sample_episodes(features, WAYS, shots, episodes=2)
        head = headlab.evaluate(
            f"{name}:steps=1:val_episodes=1:augment=false", few, device="cpu"
        ).head
        episodes = headlab.sample_episodes(features, WAYS, shots, episodes=EPISODES)
        timings = {
            f"{EPISODES:,} episodes": time_evaluation(head, episodes, sample),
            "a training step": time_step(head, features.base),
        }
        width = len(head.network.generator.w1)
        rows += [
            [name, shots, width, job, *pair, pair[1] / pair[0]] for job, pair in timings.items()
        ]
    columns = ["head", "shots", "t", "job", "ours, s", "plain, s", "ratio"]
    table = tabulate(rows, columns, "github", floatfmt=("", "", "", "", ".4f", ".4f", ".1f"))
    click.echo(f"{WAYS} ways, {features.dim} dimensions, on {machine()}\n\n{table}")


if __name__ == "__main__":
    main()
