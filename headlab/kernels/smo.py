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
    total,
)

TOLERANCE = 2e-4  # on the decision values; scikit-learn's default is 1e-3
NEAREST = 1e-6  # smaller squared distances are lost in a float32 Gram matrix
MAX_STEPS = 10_000_000
BARRED = np.float32(-1e30)
# Each step waits on the one before, so several pairs take turns, which the processor overlaps.
BENCHES = 10
# The rows of a bench's `state`. Its two classes lie side by side, each from a register's start.
LABEL, DECISION, SQUARE, MAY_RISE, MAY_FALL = range(5)
PROBLEM = np.dtype(
    [(name, np.int64) for name in ("episode", "pair", "first", "second", "places", "steps")]
    + [("rising", np.uint64), ("falling", np.uint64), ("top", np.float32), ("step", np.float32)]
    + [("busy", np.bool_)],
    align=True,
)


class Benches(NamedTuple):
    problem: ndarray
    state: ndarray
    pull: ndarray  # float64, as it adds up many small steps
    sample: ndarray  # the support's number for each place in `state`


@subroutine
def _set_pull(state: ndarray, pulls: ndarray, place: int, pull: float, c: float) -> None:
    ceiling, nothing = c * (state[LABEL, place] > 0), 1e-12 * c
    pulls[place] = pull
    state[MAY_RISE, place] = BARRED * np.float32(ceiling - pull <= nothing)
    state[MAY_FALL, place] = BARRED * np.float32(pull - (ceiling - c) <= nothing)


@subroutine
def _start(
    problem: Any,
    state: ndarray,
    pulls: ndarray,
    sample: ndarray,
    gram: ndarray,
    bounds: ndarray,
    c: float,
) -> None:
    """Lay out a pair, with W along the line between its means."""
    starts = bounds[problem.first], bounds[problem.second]
    sizes = bounds[problem.first + 1] - starts[0], bounds[problem.second + 1] - starts[1]
    places, distance = 0, splat(0.0)
    for side in range(2):
        start, size = starts[side], sizes[side]
        for offset in range(0, size, LANES):
            to_first, to_second = splat(0.0), splat(0.0)
            for member in range(starts[0], starts[0] + sizes[0]):
                to_first += load(gram, member, start + offset)
            for member in range(starts[1], starts[1] + sizes[1]):
                to_second += load(gram, member, start + offset)
            along = to_first * (1 / sizes[0]) - to_second * (1 / sizes[1])
            label = if_less(lane_numbers(), size - offset, 1 - 2 * side, 0)
            distance += label * along * (1 / size)
            store(state, DECISION, places + offset, along)
            store(state, LABEL, places + offset, label)
            store(state, SQUARE, places + offset, splat(1.0))
            store(state, MAY_RISE, places + offset, splat(BARRED))
            store(state, MAY_FALL, places + offset, splat(BARRED))
        places += -(-size // LANES) * LANES
    strength = min(c * min(sizes), 2 / max(total(distance), 1e-30))
    for place in range(0, places, LANES):
        store(state, DECISION, place, strength * load(state, DECISION, place))
    for side in range(2):
        pull, base = (1 - 2 * side) * strength / sizes[side], side * -(-sizes[0] // LANES) * LANES
        for offset in range(sizes[side]):
            own, spot = np.uint64(starts[side] + offset), np.uint64(base + offset)
            sample[spot], state[SQUARE, spot] = own, gram[own, own]
            _set_pull(state, pulls, spot, pull, c)
    problem.places, problem.busy = places, True
    problem.steps = problem.rising = problem.falling = problem.step = 0


@subroutine
def _choose_rising(problem: Any, state: ndarray, sample: ndarray, gram: ndarray) -> bool:
    """Apply the last step, and find the sample with most slack. Returns whether all is optimal."""
    rose, fell, step = sample[problem.rising], sample[problem.falling], problem.step
    most, where, least = splat(BARRED), splat(0.0), splat(BARRED)
    for place in range(np.uint64(0), np.uint64(problem.places), np.uint64(LANES)):
        change = load(gram, rose, sample[place]) - load(gram, fell, sample[place])
        decision = load(state, DECISION, place) + step * change
        store(state, DECISION, place, decision)
        slack = load(state, LABEL, place) - decision
        candidate = slack + load(state, MAY_RISE, place)
        where = if_less(most, candidate, lane_numbers() + np.int32(place), where)
        most = maximum(most, candidate)
        least = maximum(least, load(state, MAY_FALL, place) - slack)
    problem.top = top = largest(most)
    problem.rising = tag_of(where, most, top)
    return top + largest(least) < TOLERANCE


@subroutine
def _choose_falling(problem: Any, state: ndarray, sample: ndarray, gram: ndarray) -> None:
    """The partner with the largest second-order gain."""
    top, member, square = problem.top, sample[problem.rising], state[SQUARE, problem.rising]
    most, where = splat(BARRED), splat(0.0)
    for place in range(np.uint64(0), np.uint64(problem.places), np.uint64(LANES)):
        gap = maximum(top - (load(state, LABEL, place) - load(state, DECISION, place)), 0.0)
        distance = square + load(state, SQUARE, place) - 2 * load(gram, member, sample[place])
        gain = gap * gap / maximum(distance, NEAREST) + load(state, MAY_FALL, place)
        where = if_less(most, gain, lane_numbers() + np.int32(place), where)
        most = maximum(most, gain)
    problem.falling = tag_of(where, most, largest(most))


@subroutine
def _move(
    problem: Any, state: ndarray, pulls: ndarray, sample: ndarray, gram: ndarray, c: float
) -> None:
    """Move as much pull from the falling sample to the rising one as helps and is allowed."""
    rising, falling = problem.rising, problem.falling
    gap = problem.top - (state[LABEL, falling] - state[DECISION, falling])
    distance = (
        state[SQUARE, rising] + state[SQUARE, falling] - 2 * gram[sample[rising], sample[falling]]
    )
    headroom = c * (state[LABEL, rising] > 0) - pulls[rising]
    legroom = c * (state[LABEL, falling] < 0) + pulls[falling]
    step = min(gap / max(distance, NEAREST), headroom, legroom)
    _set_pull(state, pulls, rising, pulls[rising] + step, c)
    _set_pull(state, pulls, falling, pulls[falling] - step, c)
    problem.step = step
    problem.steps += 1


@subroutine
def _intercept(state: ndarray, places: int) -> float:
    """The middle of the range that the optimum leaves open, which a free sample closes."""
    low, high = splat(BARRED), splat(BARRED)
    for place in range(0, places, LANES):
        slack = load(state, LABEL, place) - load(state, DECISION, place)
        low = maximum(low, load(state, MAY_RISE, place) + slack)
        high = maximum(high, load(state, MAY_FALL, place) - slack)
    # The slacks are near +1 and -1 when C is small, so the last digits come from the decisions.
    sides, rests = 0.0, 0.0
    for row, sign, edge in ((MAY_RISE, 1.0, largest(low)), (MAY_FALL, -1.0, largest(high))):
        side = 1.0 if sign * edge > 0 else -1.0
        best = splat(BARRED)
        for place in range(0, places, LANES):
            rest = load(state, LABEL, place) - side - load(state, DECISION, place)
            best = maximum(best, load(state, row, place) + sign * rest)
        sides, rests = sides + side, rests + sign * largest(best)
    return (sides + rests) / 2


@subroutine
def _hand_in(problem: Any, pulls: ndarray, out: ndarray, bounds: ndarray) -> None:
    base = 0
    for own, rival in ((problem.first, problem.second), (problem.second, problem.first)):
        size = bounds[own + 1] - bounds[own]
        for offset in range(size):
            out[rival, bounds[own] + offset] = pulls[base + offset]
        base += -(-size // LANES) * LANES


@kernel
def solve_pairs(
    out: ndarray, intercepts: ndarray, grams: ndarray, bounds: ndarray, c: float, benches: Any
) -> bool:
    problems, states, pulls, samples = benches
    episode, pair, first, second, busy = 0, 0, 0, 1, 0
    while episode < len(grams) or busy:
        for at in range(BENCHES):
            problem = problems[at]
            if not problem.busy and episode < len(grams):
                problem.episode, problem.pair, problem.first, problem.second = (
                    episode,
                    pair,
                    first,
                    second,
                )
                _start(
                    problem, states[at], pulls[at], samples[at], grams[episode], bounds[episode], c
                )
                busy, pair, second = busy + 1, pair + 1, second + 1
                if second == out.shape[1]:
                    first, second = first + 1, first + 2
                if pair == intercepts.shape[1]:
                    episode, pair, first, second = episode + 1, 0, 0, 1
            if problem.busy and _choose_rising(
                problem, states[at], samples[at], grams[problem.episode]
            ):
                intercepts[problem.episode, problem.pair] = _intercept(states[at], problem.places)
                _hand_in(problem, pulls[at], out[problem.episode], bounds[problem.episode])
                problem.busy, busy = False, busy - 1
        for at in range(BENCHES):
            if problems[at].busy:
                _choose_falling(problems[at], states[at], samples[at], grams[problems[at].episode])
        for at in range(BENCHES):
            if problems[at].busy:
                _move(
                    problems[at], states[at], pulls[at], samples[at], grams[problems[at].episode], c
                )
                if problems[at].steps > MAX_STEPS:
                    return False
    return True


def make_benches(bounds: ndarray) -> Benches:
    places = 2 * padded(int(np.diff(bounds).max()))
    return Benches(
        np.zeros(BENCHES, PROBLEM),
        buffer(BENCHES, 5, places),
        np.empty((BENCHES, places)),
        np.empty((BENCHES, places), np.uint32),
    )
