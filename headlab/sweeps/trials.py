"""The episodes that go with a setting: on validation classes, unbalanced, or on the support."""

from dataclasses import replace

import numpy as np

from cache.draws.sampler import Draw
from cache.errors import HeadlabError, listing
from cache.fingerprints import fingerprint
from headlab.episodes.sampling import Episodes

CONCENTRATION = 2.0  # Veilleux et al., 2021


def on_validation(episodes: Episodes, count: int | None) -> Episodes:
    """The same protocol on the validation classes, with fewer ways if those are too few."""
    validation, protocol = episodes.features.validation, episodes.protocol
    if validation is None:
        raise HeadlabError("there are no validation classes.")
    if validation is episodes.features:
        return episodes
    shared = sorted(set(validation.class_names) & set(episodes.features.class_names))
    if shared and not episodes.features.allow_seen:
        raise HeadlabError(
            f"{len(shared)} validation classes are also scored ({listing(shared)}). "
            "To choose on them all the same, pass --allow-seen."
        )
    most = max(2, len(validation.class_names) - protocol.open_ways)
    ways = min(episodes.shape.ways, most)
    max_ways = protocol.max_ways and min(protocol.max_ways, most)
    # A choice is best made on many episodes, and few disjoint ones fit.
    fitting = replace(protocol, ways=ways, max_ways=max_ways, disjoint=False)
    wanted = count or (10_000 if protocol.disjoint else len(episodes))
    return Episodes(validation, fitting, wanted, episodes.seed)


def unbalanced(episodes: Episodes) -> Episodes:
    """With queries in uneven proportions, and fewer of them if one class could not give all."""
    protocol, shape, queried = episodes.protocol, episodes.shape, episodes.query_features
    spare = int(np.bincount(queried.labels).min()) - shape.max_shots
    queries = max(1, min(shape.queries, spare // shape.max_ways))
    uneven = replace(protocol, dirichlet=CONCENTRATION, queries=queries)
    return Episodes(episodes.features, uneven, len(episodes), episodes.seed, queried)


class OnSupport(Episodes):
    """Episodes whose queries are their own support, which shows how closely a head fits it."""

    def __init__(self, episodes: Episodes) -> None:
        self.episodes, self._count, self.seed = episodes, len(episodes), episodes.seed
        self.features = self.query_features = episodes.features
        self.protocol = episodes.protocol
        self.shape = episodes.shape._replace(queries=episodes.shape.max_shots, open_ways=0)
        self.fingerprint = fingerprint(episodes.fingerprint, "support")

    def draw(self, start: int, stop: int) -> Draw:
        drawn = self.episodes.draw(start, stop)
        return drawn._replace(query=drawn.support, query_labels=drawn.support_labels)
