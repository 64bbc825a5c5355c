from dataclasses import dataclass
from typing import Literal

import numpy as np
import pytest

from cache.errors import HeadlabError
from cache.options import Checked, build, option


@dataclass(frozen=True)
class Example(Checked):
    rate: float = option(0.1, "A rate.", least=0, most=1)
    steps: int | None = option(3, "Steps.", least=1)
    body: Literal["none", "lstm"] = option("lstm", "A body.")
    tied: bool = option(False, "A switch.")
    shot_counts: tuple[int, ...] = option((1,), "A list.", least=1)


def test_text_becomes_each_field_s_type():
    typed = {
        "rate": ".5",
        "steps": "None",
        "body": "none",
        "tied": "True",
        "shot-counts": ["1", "5"],
    }
    assert build(Example, typed) == Example(0.5, None, "none", True, (1, 5))
    assert Example(rate=np.float32(0.5), steps=np.int64(2)) == Example(0.5, 2)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"rate": "fast"}, "rate takes a number, but got 'fast'"),
        ({"rate": "nan"}, "finite"),
        ({"rate": 2}, "at most 1"),
        ({"steps": "1.5"}, "a whole number or none"),
        ({"body": "gru"}, "one of none, lstm"),
        ({"shot_counts": [1, 0]}, "at least 1"),
        ({"stpes": 1}, "Did you mean 'steps'"),
    ],
)
def test_a_bad_value_is_named(values, message):
    with pytest.raises(HeadlabError, match=message):
        build(Example, values)
