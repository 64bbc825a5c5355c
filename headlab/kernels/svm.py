"""One-against-one linear SVMs by sequential minimal optimisation on the support's Gram matrix.

Each pair of classes solves libsvm's dual problem, with its rule for the intercept. A sample's
`pull` is its label (+1 for the pair's lower class) times its multiplier, and its `slack` is its
label less its decision value. At the optimum, no sample whose pull may rise has more slack than
one whose pull may fall.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from cache.compiling import kernel, subroutine
from headlab.kernels.buffers import buffer, padded
from headlab.kernels.products import blend_line
from headlab.kernels.simd import (
    LANES,
    if_less,
    lane_numbers,
    largest,
    load,
    maximum,
    splat,
    store,
    tag_of,
)

TOLERANCE = 2e-4  # on the decision values; scikit-learn's default is 1e-3
NEAREST = 1e-6  # smaller squared distances are lost in a float32 Gram matrix
MAX_STEPS = 10_000_000
BARRED = np.float32(-1e30)
# The rows of `state`. A pair's two classes lie side by side there, each from a register's start.
LABEL, DECISION, SQUARE, MAY_RISE, MAY_FALL = range(5)


class _Work(NamedTuple):
    state: ndarray
    pull: ndarray  # float64, as it adds up many small steps
    sample: ndarray  # the support's number for each place in `state`
    sums: ndarray  # [ways, s]: each class's Gram rows, added up


@subroutine
def _set_pull(work: Any, place: int, pull: float, c: float) -> None:
    label = work.state[LABEL, place]
    multiplier = pull * label
    if multiplier > c * (1 - 1e-10):
        multiplier = c
    elif multiplier < 1e-12 * min(c, 1.0):
        multiplier = 0.0
    work.pull[place] = multiplier * label
    may_grow, may_shrink = multiplier < c, multiplier > 0
    work.state[MAY_RISE, place] = 0 if (may_grow if label > 0 else may_shrink) else BARRED
    work.state[MAY_FALL, place] = 0 if (may_shrink if label > 0 else may_grow) else BARRED


@subroutine
def _start(gram: ndarray, bounds: ndarray, first: int, second: int, c: float, work: Any) -> int:
    """Lay out a pair, with W along the line between its means. Returns the places used."""
    state, sums = work.state, work.sums
    sizes = (bounds[first + 1] - bounds[first], bounds[second + 1] - bounds[second])
    places, distance = 0, 0.0
    for side in range(2):
        start, size, label = bounds[second if side else first], sizes[side], 1 - 2 * side
        for offset in range(0, size, LANES):
            along = load(sums, first, start + offset) / sizes[0]
            along -= load(sums, second, start + offset) / sizes[1]
            store(state, DECISION, places + offset, along)
            store(state, LABEL, places + offset, if_less(lane_numbers(), size - offset, label, 0))
            store(state, SQUARE, places + offset, splat(1.0))
            store(state, MAY_RISE, places + offset, splat(BARRED))
            store(state, MAY_FALL, places + offset, splat(BARRED))
        for offset in range(size):
            work.sample[places + offset] = start + offset
            state[SQUARE, places + offset] = gram[start + offset, start + offset]
            distance += label * state[DECISION, places + offset] / size
        places += -(-size // LANES) * LANES
    strength = min(c * min(sizes), 2 / max(distance, 1e-30))
    for place in range(0, places, LANES):
        store(state, DECISION, place, strength * load(state, DECISION, place))
    for place in range(places):
        label = state[LABEL, place]
        if label:
            _set_pull(work, place, label * strength / sizes[0 if label > 0 else 1], c)
    return places


@subroutine
def _optimise(gram: ndarray, places: int, c: float, work: Any) -> bool:
    """Move pull from one sample to another, choosing each pair by its second-order gain."""
    state, sample, pull = work.state, work.sample, work.pull
    step, rising, falling = 0.0, 0, 0
    for _ in range(MAX_STEPS):
        most, where, least = splat(BARRED), splat(0.0), splat(BARRED)
        for place in range(0, places, LANES):
            change = load(gram, sample[rising], sample[place])
            change -= load(gram, sample[falling], sample[place])
            decision = load(state, DECISION, place) + step * change
            store(state, DECISION, place, decision)
            slack = load(state, LABEL, place) - decision
            candidate = slack + load(state, MAY_RISE, place)
            where = if_less(most, candidate, lane_numbers() + place, where)
            most = maximum(most, candidate)
            least = maximum(least, load(state, MAY_FALL, place) - slack)
        top = largest(most)
        if top + largest(least) < TOLERANCE:
            return True
        rising = tag_of(where, most, top)

        most = splat(BARRED)
        for place in range(0, places, LANES):
            gap = maximum(top - (load(state, LABEL, place) - load(state, DECISION, place)), 0.0)
            squares = state[SQUARE, rising] + load(state, SQUARE, place)
            distance = maximum(squares - 2 * load(gram, sample[rising], sample[place]), NEAREST)
            gain = gap * gap / distance + load(state, MAY_FALL, place)
            where = if_less(most, gain, lane_numbers() + place, where)
            most = maximum(most, gain)
        falling = tag_of(where, most, largest(most))

        gap = top - (state[LABEL, falling] - state[DECISION, falling])
        squares = state[SQUARE, rising] + state[SQUARE, falling]
        distance = max(squares - 2 * gram[sample[rising], sample[falling]], NEAREST)
        headroom = (c if state[LABEL, rising] > 0 else 0.0) - pull[rising]
        legroom = pull[falling] + (0.0 if state[LABEL, falling] > 0 else c)
        step = min(gap / distance, headroom, legroom)
        _set_pull(work, rising, pull[rising] + step, c)
        _set_pull(work, falling, pull[falling] - step, c)
    return False


@subroutine
def _intercept(state: ndarray, places: int) -> float:
    """The mean slack of the free samples or, with none, the middle of the range left open."""
    free, free_slack, low, high = 0, 0.0, -np.inf, np.inf
    for place in range(places):
        slack = np.float64(state[LABEL, place]) - state[DECISION, place]
        may_rise, may_fall = state[MAY_RISE, place] == 0, state[MAY_FALL, place] == 0
        free += may_rise & may_fall
        free_slack += slack if may_rise & may_fall else 0.0
        low = max(low, slack if may_rise else -np.inf)
        high = min(high, slack if may_fall else np.inf)
    return free_slack / free if free else (low + high) / 2


@kernel
def _fit(
    pulls: ndarray, intercepts: ndarray, grams: ndarray, all_bounds: ndarray, c: float, work: Any
) -> bool:
    for episode in range(len(grams)):
        gram, bounds, pair = grams[episode], all_bounds[episode], 0
        for way in range(len(bounds) - 1):
            for column in range(0, gram.shape[1], LANES):
                running = splat(0.0)
                for member in range(bounds[way], bounds[way + 1]):
                    running += load(gram, member, column)
                store(work.sums, way, column, running)
        for first in range(len(bounds) - 1):
            for second in range(first + 1, len(bounds) - 1):
                places = _start(gram, bounds, first, second, c, work)
                if not _optimise(gram, places, c, work):
                    return False
                intercepts[episode, pair] = _intercept(work.state, places)
                pair += 1
                for place in range(places):
                    label = work.state[LABEL, place]
                    if label:
                        rival = second if label > 0 else first
                        pulls[episode, rival, work.sample[place]] = work.pull[place]
    return True


def fit_pairs(grams: ndarray, bounds: ndarray, c: float) -> tuple[ndarray, ndarray, bool]:
    """Each sample's pull against each rival class [B, ways, s], the intercepts [B, pairs], and
    whether all converged. Pairs run (0, 1), (0, 2), ..., (1, 2), ..."""
    episodes, samples, ways = *grams.shape[:2], bounds.shape[1] - 1
    pulls = buffer(episodes, ways, samples)
    intercepts = np.empty((episodes, ways * (ways - 1) // 2), np.float32)
    places = 2 * padded(samples)
    work = _Work(
        buffer(5, places), np.empty(places), np.empty(places, np.uint32), buffer(ways, samples)
    )
    return pulls, intercepts, _fit(pulls, intercepts, grams, bounds, float(c), work)


@kernel
def _blend_pairs(
    out: ndarray,
    pulls: ndarray,
    bounds: ndarray,
    table: ndarray,
    rows: ndarray,
    weights: ndarray,
    members: ndarray,
) -> None:
    for episode in range(len(out)):
        pair = 0
        for first in range(pulls.shape[1]):
            for second in range(first + 1, pulls.shape[1]):
                count = 0
                for own, rival in ((first, second), (second, first)):
                    for sample in range(bounds[episode, own], bounds[episode, own + 1]):
                        weights[0, count] = pulls[episode, rival, sample]
                        members[count] = rows[episode, sample]
                        count += weights[0, count] != 0
                blend_line(out[episode][pair : pair + 1], weights, table, members[:count])
                pair += 1


def blend_pairs(pulls: ndarray, bounds: ndarray, table: ndarray, rows: ndarray) -> ndarray:
    """For each pair, the sum of its samples' rows by their pulls: [B, pairs, width]."""
    episodes, ways, samples = pulls.shape
    out = buffer(episodes, ways * (ways - 1) // 2, table.shape[1])
    _blend_pairs(out, pulls, bounds, table, rows, buffer(1, samples), np.empty(samples, np.int32))
    return out


@kernel
def _vote(out: ndarray, decisions: ndarray, intercepts: ndarray) -> None:
    for episode in range(len(out)):
        votes = out[episode]
        for column in range(0, votes.shape[1], LANES):
            for way in range(len(votes)):
                store(votes, way, column, splat(0.0))
            pair = 0
            for first in range(len(votes)):
                for second in range(first + 1, len(votes)):
                    decision = load(decisions[episode], pair, column) + intercepts[episode, pair]
                    won = if_less(0.0, decision, 1.0, 0.0)
                    store(votes, first, column, load(votes, first, column) + won)
                    store(votes, second, column, load(votes, second, column) + (1.0 - won))
                    pair += 1


def vote(decisions: ndarray, intercepts: ndarray, ways: int) -> ndarray:
    """How many pairs each class wins, [B, ways, q], from `decisions` [B, pairs, q]."""
    out = buffer(len(decisions), ways, decisions.shape[2])
    _vote(out, decisions, intercepts)
    return out
