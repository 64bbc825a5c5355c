import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from headlab.kernels import products
from headlab.kernels.buffers import pad
from tests.helpers import REPOSITORY


@pytest.mark.parametrize(
    ("left", "right", "dim"),
    [(1, 1, 1), (5, 75, 64), (7, 33, 50), (140, 271, 117), (33, 160, 1100), (51, 530, 1030)],
)
def test_products_match_numpy(left, right, dim):
    random = np.random.default_rng(0)
    table = random.normal(size=(300, dim)).astype(np.float32) / (1 + dim // 200)
    rows, others = (random.integers(300, size=(3, n), dtype=np.int32) for n in (left, right))
    weights = random.normal(size=(3, left, right)).astype(np.float32)
    for got, expected in (
        (products.dots(pad(table), rows, pad(table), others), table[rows] @ table[others].mT),
        (products.gram(pad(table), others), table[others] @ table[others].mT),
        (products.blend(weights, pad(table), others), weights @ table[others]),
    ):
        np.testing.assert_allclose(got[..., : expected.shape[2]], expected, atol=1e-4)
        assert not got[..., expected.shape[2] :].any()


@pytest.mark.parametrize(("left", "dim"), [(23, 100), (23, 200), (53, 1100)])
def test_a_product_has_the_same_bits_wherever_it_falls_in_a_tile(left, dim):
    table = pad(np.random.default_rng(0).normal(size=(2, dim)))
    same = products.dots(table, np.zeros((1, left), np.int32), table, np.ones((1, 112), np.int32))
    assert len(np.unique(same)) == 1


def test_a_product_does_not_copy_a_great_many_long_rows():
    table = pad(np.ones((1, 1024)))
    left, right = np.zeros((1, 50), np.int32), np.zeros((1, 20_000), np.int32)
    products.dots(table, left[:, :1], table, left)  # which compiles
    tracemalloc.start()
    out = products.dots(table, left, table, right)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (out == 1024).all()
    assert peak < 2 * out.nbytes


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names an x86 processor")
def test_the_kernels_are_right_without_avx512():
    narrow = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    tests = [
        f"{__file__}::test_products_match_numpy",
        "tests/headlab/kernels/test_tally.py",
        "tests/headlab/heads/test_solvers.py::test_uneven_shots",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *tests],
        env=narrow,
        cwd=REPOSITORY,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
