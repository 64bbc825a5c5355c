"""What people run today, each at its best setting. All return seconds for one episode."""

import warnings

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

import headlab
from benchmarks.timing import seconds
from headlab.threads import thread_count


def ready_drawn(episodes: headlab.Episodes) -> headlab.Episodes:
    """Heads and their baselines are both timed apart from sampling."""
    return headlab.Episodes(
        episodes.features, episodes.protocol, len(episodes), drawn=episodes.whole
    )


def numpy_sampling(episodes: headlab.Episodes, budget: float) -> float:
    labels, shape = episodes.features.labels, episodes.shape
    members = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
    random = np.random.default_rng(0)

    def draw(count: int) -> None:
        for _ in range(count):
            classes = random.choice(len(members), shape.ways, replace=False)
            size = shape.shots + shape.queries
            rows = np.stack([random.choice(members[c], size, replace=False) for c in classes])
            random.permutation(rows[:, shape.shots :].ravel())

    return _per_episode(draw, len(episodes), budget)


def sklearn_loop(head: str, episodes: headlab.Episodes, budget: float, most_views: int) -> float:
    warnings.filterwarnings("ignore", "The number of unique classes")
    features = episodes.features
    views = features.augmented(min(most_views, features.views)) if head.endswith("-aug") else None

    def fit(count: int) -> None:
        draw = episodes.draw(0, count)
        for rows, labels, asked in zip(draw.support, draw.support_labels, draw.query, strict=True):
            if views is None:
                support = features.embeddings[rows]
            else:
                support, labels = np.concatenate(views[:, rows]), np.tile(labels, len(views))
            model = (
                SVC(kernel="linear")
                if head.startswith("svm")
                else LogisticRegression(max_iter=1000)
            )
            model.fit(support, labels).predict(features.embeddings[asked])

    times = []
    for threads in {1, thread_count()}:
        with threadpool_limits(threads):
            times.append(_per_episode(fit, len(episodes), budget / 2))
    return min(times)


def batched_torch(head: str, episodes: headlab.Episodes, budget: float) -> float:
    table, shape = torch.from_numpy(episodes.features.embeddings), episodes.shape
    draw = episodes.draw(0, 10_000)
    all_support, all_query = torch.from_numpy(draw.support), torch.from_numpy(draw.query)

    def gather(rows: torch.Tensor) -> torch.Tensor:
        return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)

    def classify(count: int, block: int) -> None:
        for rows, asked in zip(
            all_support[:count].split(block), all_query[:count].split(block), strict=True
        ):
            support, query = gather(rows), gather(asked)
            if head == "nn":
                (query @ support.mT).argmax(2)
                continue
            means = support.unflatten(1, (shape.ways, shape.shots)).mean(2)
            if head == "cosine":
                (query @ torch.nn.functional.normalize(means, dim=2).mT).argmax(2)
            else:
                (query @ means.mT - (means * means).sum(2)[:, None] / 2).argmax(2)

    episode_bytes = 4 * table.shape[1] * (shape.supports + shape.query_rows)
    blocks = [block for block in (1, 8, 32, 128, 512) if block == 1 or block * episode_bytes < 2e8]
    with torch.inference_mode():
        return min(
            _per_episode(
                lambda count, block=block: classify(count, block),
                len(all_query),
                budget / len(blocks),
                block,
            )
            for block in blocks
        )


def baseline(
    head: str, episodes: headlab.Episodes, budget: float, views: int = 5
) -> tuple[str, float]:
    """The usual way to get this head's answers, timed for about `budget` seconds."""
    if head in ("proto", "cosine", "nn"):
        return "batched torch", batched_torch(head, episodes, budget)
    return "scikit-learn loop", sklearn_loop(head, episodes, budget, views)


def _per_episode(run, most: int, budget: float, least: int = 1) -> float:
    least = min(least, most)
    first = seconds(lambda: run(least), trials=1, warm_up=False) / least
    if first * least > budget:
        return first
    pace = seconds(lambda: run(least), trials=1, warm_up=False) / least
    count = int(np.clip(budget / 2 / pace, least, most))
    return seconds(lambda: run(count), trials=2, warm_up=False) / count
