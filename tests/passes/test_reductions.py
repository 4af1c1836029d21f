"""A thread's part of a reduction, which runs in several chains where it is long."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import every_mode


def extremes(rows, columns, dtype, reduce):
    @T.prim_func
    def kernel(x: T.Tensor((columns, rows, columns), dtype), y: T.Tensor((columns, rows), dtype)):
        with T.Kernel(columns, threads=32) as block:
            tile, found = T.alloc_fragment((rows, columns), dtype), T.alloc_fragment((rows,), dtype)
            T.annotate_layout({tile: T.Fragment((rows, columns), lambda i, j: (i % 32, i // 32 * columns + j))})
            T.copy(x[block, :, :], tile)
            reduce(tile, found, dim=1)
            T.copy(found, y[block, :])

    return tilewright.compile(kernel)


@every_mode
@pytest.mark.parametrize(
    ("rows", "columns", "dtype", "reduce", "extreme"),
    [
        (32, 24, "float32", T.reduce_max, -3),
        (64, 17, "float16", T.reduce_min, -9),
        (32, 19, "int32", T.reduce_absmax, -9),
    ],
)
def test_the_extreme_is_found_wherever_it_lies(mode, rows, columns, dtype, reduce, extreme):
    kernel = extremes(rows, columns, dtype, reduce)
    assert "_chains" in kernel.get_kernel_source(arch="sm_80")
    x = np.full((columns, rows, columns), -5, dtype)
    x[range(columns), :, range(columns)] = extreme
    mode.run(kernel, x, y := np.zeros((columns, rows), dtype))
    assert (y == (abs(extreme) if reduce is T.reduce_absmax else extreme)).all()


@every_mode
def test_a_nan_at_the_head_of_a_chain_is_passed_over(mode):
    x = np.full((24, 32, 24), np.nan, "f4")
    x[range(24), 1:, range(24)] = -3
    mode.run(extremes(32, 24, "float32", T.reduce_max), x, y := np.zeros((24, 32), "f4"))
    assert (y[:, 1:] == -3).all() and (y[:, 0] == -np.inf).all()
