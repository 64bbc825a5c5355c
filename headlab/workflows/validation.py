"""Few-shot accuracy on the validation classes, by which training picks its best checkpoint."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from cache.errors import HeadlabError
from cache.layout import Items
from headlab.episodes.features import Features
from headlab.episodes.sampling import Episodes, sample_episodes
from headlab.evaluation.result import evaluate

WAYS, SHOTS, QUERIES, EPISODES = 5, (1, 5), 15, 2000
EPISODES_AT_ONCE = 50


@dataclass(frozen=True)
class FewShotValidation:
    """Scores `cosine`, or the head that is being trained, on the same episodes each time."""

    items: Items

    def __call__(
        self, raw: np.ndarray, rows: np.ndarray, head: nn.Module | None
    ) -> dict[str, float]:
        """Accuracies for embeddings of `rows`, at the shots that those allow."""
        labels, groups = self.items.labels[rows], self.items.groups
        sizes = np.bincount(labels)
        scores = {}
        for shots in SHOTS:
            large = sizes > shots
            if large.sum() < 2:
                continue
            used = large[labels]
            grouped = None if groups is None else groups[rows][used]
            features = Features(raw[used], labels[used], groups=grouped)
            ways, queries = min(WAYS, large.sum()), min(QUERIES, sizes[large].min() - shots)
            try:
                episodes = sample_episodes(features, ways, shots, queries, EPISODES)
            except HeadlabError:  # the groups allow no such episode
                continue
            scores[f"{shots}_shot"] = _accuracy(head, episodes)
        return scores

    def possible(self) -> bool:
        rows = np.arange(len(self.items))
        return bool(self(np.ones((len(rows), 1), np.float32), rows, None))


@torch.no_grad()
def _accuracy(head: nn.Module | None, episodes: Episodes) -> float:
    if head is None:
        return float(evaluate("cosine", episodes).accuracy)
    device = [*head.parameters(), *head.buffers(), torch.empty(0)][0].device
    table = torch.tensor(episodes.features.embeddings, device=device)
    arrays = episodes.support, episodes.support_labels, episodes.query, episodes.query_labels
    blocks = (torch.tensor(array, device=device).long().split(EPISODES_AT_ONCE) for array in arrays)
    head.eval()
    right = [
        head(table[support], labels, table[query]).argmax(2) == truth
        for support, labels, query, truth in zip(*blocks, strict=True)
    ]
    head.train()
    return 100 * torch.cat(right).double().mean().item()
