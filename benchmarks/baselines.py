"""Seconds for one episode: ours, and those of `usual` at its best setting, timed alike."""

from functools import cache

# Loaded before any clock starts, and before their threads are limited.
import sklearn.linear_model
import sklearn.svm  # noqa: F401
import torch
from threadpoolctl import threadpool_limits

import headlab
from benchmarks import usual
from benchmarks.timing import pace
from headlab.threads import thread_count

BLOCKS = (1, 8, 32, 128, 512, 2048)


def ready_drawn(episodes: headlab.Episodes, count: int) -> headlab.Episodes:
    """Heads and their baselines are both timed apart from sampling."""
    drawn = episodes.draw(0, count)
    return headlab.Episodes(episodes.features, episodes.protocol, count, drawn=drawn)


def our_pace(head: object, episodes: headlab.Episodes, budget: float) -> float:
    first = cache(lambda count: ready_drawn(episodes, count))
    headlab.evaluate(head, first(1))  # which compiles
    return pace(lambda count: headlab.evaluate(head, first(count)), len(episodes), budget, 2)


def sampling_pace(episodes: headlab.Episodes, budget: float) -> float:
    labels, shape = episodes.features.labels, episodes.shape
    return pace(lambda n: usual.sample(labels, shape.ways, shape.shots, n), len(episodes), budget)


def sklearn_pace(head: str, episodes: headlab.Episodes, budget: float, most_views: int) -> float:
    features, first = episodes.features, cache(lambda count: episodes.draw(0, count))
    clean, views = features.embeddings, min(most_views, features.views)
    fitted_on = features.augmented(views) if head.endswith("-aug") else clean[None]

    def fit(count: int) -> None:
        draw = first(count)
        usual.sklearn_loop(head, clean, fitted_on, draw.support, draw.query, episodes.shape.ways)

    paces = []
    for threads in {1, thread_count()}:
        with threadpool_limits(threads):
            paces.append(pace(fit, len(episodes), budget / 2))
    return min(paces)


def torch_pace(head: str, episodes: headlab.Episodes, budget: float) -> tuple[float, int]:
    """The pace, and the block size that gave it."""
    clean, shape = episodes.features.embeddings, episodes.shape
    first = cache(lambda count: episodes.draw(0, count))

    def at(block: int) -> float:
        def classify(count: int) -> None:
            draw = first(count)
            usual.batched_torch(head, clean, draw.support, draw.query, shape.ways, block)

        paces = []
        for threads in sorted({1, thread_count()}):
            torch.set_num_threads(threads)
            paces.append(pace(classify, len(episodes), budget / len(blocks) / 2, block))
        return min(paces)

    episode_bytes = clean[0].nbytes * (shape.supports + shape.query_rows)
    blocks = [block for block in BLOCKS if block == 1 or block * episode_bytes < 1e8]
    return min((at(block), block) for block in blocks)


def baseline(
    head: str, episodes: headlab.Episodes, budget: float, views: int = 5
) -> tuple[str, float]:
    """The usual way to get this head's answers, timed for about `budget` seconds."""
    if head in usual.BY_TORCH:
        return "batched torch", torch_pace(head, episodes, budget)[0]
    return "scikit-learn loop", sklearn_pace(head, episodes, budget, views)
