"""From features and a protocol to a sampler, or to a message that says what would fit."""

import numpy as np

from cache.draws.sampler import Pool, Sampler, Shape
from cache.errors import HeadlabError, listing
from headlab.episodes.features import Features
from headlab.episodes.protocol import MAX_EPISODE_ROWS, MAX_EPISODE_SCORES, Protocol


def make_sampler(features: Features, queried: Features, protocol: Protocol, seed: int) -> Sampler:
    """`queried` gives the queries, and is usually `features` itself."""
    shape = _shape(features, protocol)
    if queried is features:
        groups = features.groups
        if groups is not None:
            groups = np.unique(groups, return_inverse=True)[1]
        elif protocol.disjoint:
            groups = np.arange(len(features))
        pool = Pool.of(features.labels, groups)
        _require(features, pool, shape, shape.max_shots, shape.queries_of_one_class)
        if features.groups is not None:
            _require_groups(features, pool, shape)
        return Sampler(pool, shape, seed)
    labels = _labels_in(features, queried)
    groups, query_groups = _common_groups(features, queried)
    pool, query_pool = Pool.of(features.labels, groups), Pool.of(labels, query_groups)
    _require(features, pool, shape, shape.max_shots, 0)
    _require(queried, query_pool, shape, 0, shape.queries_of_one_class, features)
    return Sampler(pool, shape, seed, query_pool)


def _shape(features: Features, protocol: Protocol) -> Shape:
    classes = len(features.class_names)
    ways = max(2, classes - protocol.open_ways) if protocol.ways == "all" else protocol.ways
    shape = Shape(
        ways,
        protocol.max_ways or ways,
        protocol.shots,
        protocol.max_shots or protocol.shots,
        protocol.queries,
        float(protocol.dirichlet or 0),
        protocol.open_ways,
        protocol.disjoint,
    )
    if shape.max_ways + shape.open_ways > classes:
        raise HeadlabError(
            f"An episode needs {shape.max_ways + shape.open_ways} classes, but {features.name} "
            f"has {classes}. Ask for at most {classes} ways"
            + (", the open ones included." if shape.open_ways else ".")
        )
    rows = shape.supports + shape.query_rows
    if rows > MAX_EPISODE_ROWS or rows * shape.max_ways > MAX_EPISODE_SCORES:
        raise HeadlabError(
            f"An episode of {rows:,} images in {shape.max_ways:,} classes is past the limit of "
            f"{MAX_EPISODE_ROWS:,} images, or of {MAX_EPISODE_SCORES:,} images times classes."
        )
    return shape


def _require(
    features: Features,
    pool: Pool,
    shape: Shape,
    shots: int,
    queries: int,
    named_by: Features | None = None,
) -> None:
    names, sizes = (named_by or features).class_names, pool.sizes
    short = np.flatnonzero(sizes < shots + queries).tolist()
    if short:
        why = " (with Dirichlet proportions, one class may get all the queries)" * bool(
            shape.dirichlet
        )
        raise HeadlabError(
            f"{shots} shots and {queries} queries{why} need {shots + queries} images a class, but "
            f"{len(short)} classes in {features.name} have fewer: "
            f"{listing(f'{names[label]} ({sizes[label]})' for label in short)}. "
            f"Shots and queries that add up to {sizes.min()} would fit."
        )


def _require_groups(features: Features, pool: Pool, shape: Shape) -> None:
    def divisible(rows: np.ndarray) -> bool:
        reachable = 1  # bit k says that some choice of groups holds k images
        for size in np.unique(pool.groups[rows], return_counts=True)[1].tolist():
            reachable |= reachable << size
        spare = len(rows) - shape.queries_of_one_class - shape.max_shots
        return bool((reachable >> shape.max_shots) & ((2 << spare) - 1))

    members = np.split(pool.rows, pool.starts[1:-1])
    stuck = [
        name
        for name, rows in zip(features.class_names, members, strict=True)
        if not divisible(rows)
    ]
    if stuck:
        raise HeadlabError(
            f"The groups of these classes in {features.name} cannot be divided into "
            f"{shape.max_shots} shots and {shape.queries_of_one_class} queries: {listing(stuck)}."
        )


def _labels_in(features: Features, queried: Features) -> np.ndarray:
    """The labels of `queried` as `features` numbers its classes; -1 for a class that it lacks."""
    backbones = {features.backbone_fingerprint, queried.backbone_fingerprint} - {None}
    if len(backbones) > 1 or features.dim != queried.dim:
        raise HeadlabError(
            f"Support and queries need one backbone, but {features.name} and {queried.name} "
            "come from different ones."
        )
    if absent := sorted(set(features.class_names) - set(queried.class_names)):
        raise HeadlabError(f"There are no queries in {queried.name} for: {listing(absent)}.")
    numbers = {name: label for label, name in enumerate(features.class_names)}
    return np.array([numbers.get(name, -1) for name in queried.class_names])[queried.labels]


def _common_groups(features: Features, queried: Features) -> list[np.ndarray]:
    """Group the rows of both: those that share an id or a group id must stay on one side."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ids = np.unique([*features.ids, *queried.ids], return_inverse=True)[1]
    linked = ids.copy()
    grouped = np.concatenate([np.full(len(f), f.groups is not None) for f in (features, queried)])
    if grouped.any():
        groups = np.concatenate([f.groups for f in (features, queried) if f.groups is not None])
        linked[grouped] = len(ids) + np.unique(groups, return_inverse=True)[1]
    links = coo_array((np.ones(len(ids)), (ids, linked)), shape=(2 * len(ids),) * 2)
    return np.split(connected_components(links, directed=False)[1][ids], [len(features)])
