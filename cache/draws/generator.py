"""A counter-based generator (SplitMix64) with a stream of its own for each (seed, episode).

Each function takes the stream's state, and returns the next state with what it drew.
"""

import math

import numpy as np

from cache.compiling import subroutine

u64 = np.uint64
State = np.uint64
STRIDE = u64(0x9E3779B97F4A7C15)
LOW_HALF = u64(0xFFFFFFFF)


@subroutine
def scramble(bits: State) -> State:
    bits = (bits ^ (bits >> u64(30))) * u64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> u64(27))) * u64(0x94D049BB133111EB)
    return bits ^ (bits >> u64(31))


@subroutine
def stream(seed: int, episode: int) -> State:
    return scramble(scramble(u64(seed) + STRIDE) ^ scramble(u64(episode) * STRIDE + u64(1)))


@subroutine
def below(state: State, bound: int) -> tuple[State, int]:
    """A whole number in [0, bound), bound < 2**32: the top of a 96-bit product.

    Its bias is under bound / 2**64.
    """
    state += STRIDE
    bits = scramble(state)
    product = (bits >> u64(32)) * u64(bound) + (((bits & LOW_HALF) * u64(bound)) >> u64(32))
    return state, np.int64(product >> u64(32))  # type: ignore[return-value]


@subroutine
def uniform(state: State) -> tuple[State, float]:
    """A number in (0, 1]."""
    state += STRIDE
    return state, ((scramble(state) >> u64(11)) + u64(1)) * 2.0**-53


@subroutine
def log_gamma(state: State, shape: float) -> tuple[State, float]:
    """The logarithm of a Gamma(shape) draw, which itself underflows for a small shape.

    Marsaglia and Tsang's method draws Gamma(shape + 1); a power of a uniform draw lowers it.
    """
    centre = shape + 2 / 3
    while True:
        state, radius = uniform(state)
        state, angle = uniform(state)
        state, trial = uniform(state)
        normal = math.sqrt(-2 * math.log(radius)) * math.cos(2 * math.pi * angle)
        cube = (1 + normal / math.sqrt(9 * centre)) ** 3
        if cube > 0 and math.log(trial) < normal**2 / 2 + centre * (1 - cube + math.log(cube)):
            state, lowering = uniform(state)
            return state, math.log(centre * cube) + math.log(lowering) / shape
