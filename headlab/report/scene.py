"""One episode as a t-SNE picture, with each head's mistakes: the hypernetwork paper's Figure 2."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from headlab.episodes.sampling import Episodes
from headlab.report.svg import COLOURS, Figure, Scale, colour, points_text
from headlab.report.tsne import tsne

MAX_SHOTS, MAX_QUERIES = 5, 15  # of each class


@dataclass(frozen=True)
class Scene:
    """The first episode, and never a hand-picked one; of a large one, its first few images."""

    points: np.ndarray  # [n, d]: the support, then the queries
    labels: np.ndarray  # [n]
    places: np.ndarray  # where the queries stand in the episode
    names: list[str]

    @classmethod
    def of(cls, episodes: Episodes) -> "Scene":
        draw, features = episodes.draw(0, 1), episodes.features
        support = _first_of_each(draw.support_labels[0], MAX_SHOTS)
        query = _first_of_each(draw.query_labels[0], MAX_QUERIES)
        rows = (
            features.embeddings[draw.support[0, support]],
            episodes.query_features.embeddings[draw.query[0, query]],
        )
        labels = np.concatenate([draw.support_labels[0, support], draw.query_labels[0, query]])
        names = [features.class_names[label] for label in draw.classes[0, : draw.ways[0]]]
        return cls(np.concatenate(rows), labels, query, names)

    def figures(self, answers: Sequence[tuple[str, np.ndarray]]) -> Iterator[Figure]:
        """A panel for each head's name and its predictions for the episode's queries."""
        flat, shots = tsne(self.points), len(self.points) - len(self.places)
        across, up = Scale.around(flat[:, 0], (4, 296)), Scale.around(flat[:, 1], (256, 4))
        spots = [(across(x), up(y)) for x, y in flat]
        turns = np.arange(10) * np.pi / 5
        star = np.tile([9, 4], 5)[:, None] * np.column_stack([np.sin(turns), -np.cos(turns)])
        for head, predictions in answers:
            chosen, truth = predictions[self.places], self.labels[shots:]
            figure = Figure(f"{head}: {np.sum(chosen == truth)} of {len(truth)} right", 300, 260)
            figure.legend = [(colour(way), name) for way, name in enumerate(self.names[:COLOURS])]
            for (x, y), real, answer in zip(spots[shots:], truth, chosen, strict=True):
                told = self.names[real]
                if answer != real:
                    told += f", taken for {self.names[answer]}"
                    ring = colour(answer) if answer < COLOURS else "ideal"
                    figure.add("circle", f"ring {ring}", cx=x, cy=y, r=6)
                figure.add("circle", f"dot {colour(real)}", tooltip=told, cx=x, cy=y, r=3.5)
            for spot, real in zip(spots[:shots], self.labels, strict=False):
                style, outline = f"star {colour(real)}", points_text(star + spot)
                figure.add("polygon", style, tooltip=self.names[real], points=outline)
            yield figure


def _first_of_each(labels: np.ndarray, most: int) -> np.ndarray:
    return np.concatenate([np.flatnonzero(labels == way)[:most] for way in range(COLOURS)])
