"""What people run today, on plain arrays and with none of headlab.

As a script: python -m benchmarks.usual FEATURES.npz HEAD WAYS SHOTS EPISODES BLOCK
"""

import sys
import warnings

import numpy as np

BY_TORCH = ("proto", "cosine", "nn")


def sample(labels: np.ndarray, ways: int, shots: int, episodes: int, queries: int = 15):
    """The support's rows, the queries' rows and their labels."""
    members = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
    random, drawn = np.random.default_rng(0), []
    for _ in range(episodes):
        classes = random.choice(len(members), ways, replace=False)
        rows = np.stack([random.choice(members[c], shots + queries, False) for c in classes])
        order = random.permutation(ways * queries)
        drawn.append((rows[:, :shots].ravel(), rows[:, shots:].ravel()[order], order // queries))
    return [np.stack(part) for part in zip(*drawn, strict=True)]


def sklearn_loop(head: str, clean, fitted_on, support, query, ways: int) -> list[np.ndarray]:
    """`fitted_on` is [view, n, d]: the clean view alone, or the augmented ones."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.svm import SVC

    warnings.filterwarnings("ignore", "The number of unique classes")
    labels = np.tile(np.arange(ways).repeat(support.shape[1] // ways), len(fitted_on))
    chosen = []
    for rows, asked in zip(support, query, strict=True):
        model = SVC(kernel="linear") if "svm" in head else LogisticRegression(max_iter=1000)
        model.fit(fitted_on[:, rows].reshape(len(labels), -1), labels)
        chosen.append(model.predict(clean[asked]))
    return chosen


def batched_torch(head: str, clean, support, query, ways: int, block: int) -> list:
    import torch

    table, chosen = torch.from_numpy(clean), []
    blocks = (torch.from_numpy(rows).split(block) for rows in (support, query))
    with torch.inference_mode():
        for numbers in zip(*blocks, strict=True):
            shown, asked = (torch.embedding(table, rows) for rows in numbers)
            if head == "nn":
                chosen.append((asked @ shown.mT).argmax(2) // (shown.shape[1] // ways))
                continue
            means = shown.unflatten(1, (ways, -1)).mean(2)
            if head == "cosine":
                chosen.append((asked @ torch.nn.functional.normalize(means, dim=2).mT).argmax(2))
            else:
                chosen.append((asked @ means.mT - (means * means).sum(2)[:, None] / 2).argmax(2))
    return chosen


def main(path: str, head: str, ways: int, shots: int, episodes: int, block: int) -> None:
    with np.load(path) as file:
        clean, labels = file["features"], file["labels"]
    support, query, truth = sample(labels, ways, shots, episodes)
    if head in BY_TORCH:
        chosen = np.concatenate(batched_torch(head, clean, support, query, ways, block))
    else:
        chosen = np.stack(sklearn_loop(head, clean, clean[None], support, query, ways))
    print(f"{100 * (chosen == truth).mean():.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
