"""The compiled side of `cache.draws.sampler`, which describes the arguments."""

import math
from typing import Any

from numpy import ndarray

from cache.compiling import kernel, subroutine
from cache.draws.generator import State, below, log_gamma, stream, uniform

UNKNOWN = -1  # the label of a query from outside the episode's classes
FREE, SUPPORT, SPENT = 0, 1, 2  # what a group is to the episode being drawn
ATTEMPTS = 2000


@subroutine
def _deal(state: State, deck: ndarray, picks: ndarray, size: int, count: int) -> State:
    """Put `count` distinct numbers below `size`, in random order, at the front of `picks`.

    This is a partial Fisher-Yates shuffle of `deck`, which is 0, 1, 2, ... before and after.
    """
    for turn in range(count):
        state, step = below(state, size - turn)
        picks[turn] = deck[turn + step]
        deck[turn + step] = deck[turn]
    for turn in range(count):
        deck[turn] = turn
        deck[picks[turn]] = picks[turn]
    return state


@subroutine
def _plan(state: State, shape: Any, classes: int, work: Any) -> tuple[State, int]:
    """Choose an episode's ways, its classes, and how many shots and queries each gives."""
    state, more = below(state, shape.max_ways - shape.ways + 1)
    ways = shape.ways + more
    state = _deal(state, work.deck, work.classes, classes, ways + shape.open_ways)
    for way in range(ways + shape.open_ways):
        work.shots[way], work.queries[way] = shape.shots if way < ways else 0, shape.queries
    if shape.max_shots > shape.shots:
        for way in range(ways):
            state, more = below(state, shape.max_shots - shape.shots + 1)
            work.shots[way] += more
    if shape.dirichlet > 0:
        state = _unbalance(state, shape.dirichlet, ways, ways * shape.queries, work)
    return state, ways


@subroutine
def _unbalance(state: State, concentration: float, ways: int, total: int, work: Any) -> State:
    """Share out the queries in Dirichlet proportions, rounded up or down without bias."""
    largest, mass = -math.inf, 0.0
    for way in range(ways):
        state, work.shares[way] = log_gamma(state, concentration)
        largest = max(largest, work.shares[way])
    for way in range(ways):
        mass += math.exp(work.shares[way] - largest)
    state, reached = uniform(state)
    given = 0
    for way in range(ways):
        reached += total * math.exp(work.shares[way] - largest) / mass
        so_far = total if way == ways - 1 else min(total, math.ceil(reached) - 1)
        work.queries[way], given = so_far - given, so_far
    return state


@subroutine
def _finish(state: State, ways: int, open_ways: int, work: Any, out: Any, slot: int) -> None:
    """Label the rows, which arrive class by class, and shuffle the queries."""
    supports = queries = 0
    for way in range(ways + open_ways):
        out.classes[slot, way] = work.classes[way]
        for _ in range(work.shots[way]):
            out.support_labels[slot, supports] = way
            supports += 1
        for _ in range(work.queries[way]):
            state, place = below(state, queries + 1)
            row = out.query[slot, queries]
            out.query[slot, queries] = out.query[slot, place]
            out.query_labels[slot, queries] = out.query_labels[slot, place]
            out.query[slot, place] = row
            out.query_labels[slot, place] = way if way < ways else UNKNOWN
            queries += 1
    out.ways[slot] = ways


@kernel
def draw_freely(pool: Any, shape: Any, seed: int, first: int, work: Any, out: Any) -> None:
    """Support and queries from one pool, in which any two rows may meet."""
    for slot in range(len(out.ways)):
        state, ways = _plan(stream(seed, first + slot), shape, len(pool.starts) - 1, work)
        supports = queries = 0
        for way in range(ways + shape.open_ways):
            start, stop = pool.starts[work.classes[way]], pool.starts[work.classes[way] + 1]
            shots, wanted = work.shots[way], work.shots[way] + work.queries[way]
            state = _deal(state, work.deck, work.picks, stop - start, wanted)
            for turn in range(shots):
                out.support[slot, supports] = pool.rows[start + work.picks[turn]]
                supports += 1
            for turn in range(shots, wanted):
                out.query[slot, queries] = pool.rows[start + work.picks[turn]]
                queries += 1
        _finish(state, ways, shape.open_ways, work, out, slot)


@subroutine
def _free_rows(pool: Any, label: int, sides: ndarray, enough: int) -> int:
    found = 0
    for place in range(pool.starts[label], pool.starts[label + 1]):
        found += sides[pool.groups[pool.rows[place]]] == FREE
        if found >= enough:
            break
    return found


@subroutine
def _shuffle_class(state: State, pool: Any, label: int, work: Any) -> tuple[State, int]:
    """Put a class's rows, in random order, at the front of `work.picks`. Returns how many."""
    start, size = pool.starts[label], pool.starts[label + 1] - pool.starts[label]
    state = _deal(state, work.deck, work.picks, size, size)
    for turn in range(size):
        work.picks[turn] = pool.rows[start + work.picks[turn]]
    return state, size


@subroutine
def _draw_support(
    state: State, pool: Any, query_pool: Any, ways: int, work: Any, rows: ndarray
) -> tuple[State, int]:
    """Walk each class in random order, passing over groups that its queries cannot spare."""
    taken = 0
    for way in range(ways):
        label, goal = work.classes[way], taken + work.shots[way]
        state, size = _shuffle_class(state, pool, label, work)
        for row in work.picks[:size]:
            side = work.sides[pool.groups[row]]
            if taken == goal or side == SPENT:
                continue
            work.sides[pool.groups[row]] = SUPPORT
            if _free_rows(query_pool, label, work.sides, work.queries[way]) < work.queries[way]:
                work.sides[pool.groups[row]] = side
            else:
                rows[taken] = row
                taken += 1
    return state, taken


@subroutine
def _draw_queries(
    state: State, pool: Any, ways: int, work: Any, rows: ndarray
) -> tuple[State, int]:
    taken = 0
    for way in range(ways):
        label, goal = work.classes[way], taken + work.queries[way]
        state, size = _shuffle_class(state, pool, label, work)
        for row in work.picks[:size]:
            if taken < goal and work.sides[pool.groups[row]] == FREE:
                rows[taken] = row
                taken += 1
    return state, taken


@kernel
def draw_apart(
    pool: Any, query_pool: Any, shape: Any, seed: int, first: int, work: Any, out: Any
) -> int:
    """Keep each group on one side, and with `shape.disjoint` in one episode.

    Returns how many episodes were drawn before one could not be.
    """
    for slot in range(len(out.ways)):
        state, complete, ways = stream(seed, first + slot), False, 0
        support, query = out.support[slot], out.query[slot]
        supports = queries = 0
        for _ in range(ATTEMPTS):
            state, ways = _plan(state, shape, len(pool.starts) - 1, work)
            state, supports = _draw_support(state, pool, query_pool, ways, work, support)
            state, queries = _draw_queries(state, query_pool, ways + shape.open_ways, work, query)
            missing = (ways + shape.open_ways) * shape.queries - queries - supports
            for way in range(ways):
                missing += work.shots[way]
            complete = missing == 0
            for row in support[:supports]:
                work.sides[pool.groups[row]] = SPENT if complete and shape.disjoint else FREE
            if complete:
                break
        if not complete:
            return slot
        for place in range(supports, len(support)):
            support[place] = -1
        for place in range(len(query)):
            if place >= queries:
                query[place] = -1
            elif shape.disjoint:
                work.sides[query_pool.groups[query[place]]] = SPENT
        _finish(state, ways, shape.open_ways, work, out, slot)
    return len(out.ways)
