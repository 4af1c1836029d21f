"""A tall MMA whose result is used up at once runs on half its rows at a time."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import ON_GPU, SIMULATED, modes
from tests.support.remarks import made

ROWS, TALL, SIDE, DEPTH, STEPS = 300, 256, 128, 32, 3
on_hopper = modes(SIMULATED[1], ON_GPU[0])
IN_PASSES = ["plain", "transposed", "cleared", "scaled by column", "late scales"]
WHOLE = ["rows reversed", "reduced", "kept", "refilled", "refilled by a view", "signalled"]


@tilewright.jit
def scaled_sum(way, tall=TALL):
    turned = way == "transposed"

    @T.prim_func
    def scaled_sum(
        A: T.Tensor((STEPS * DEPTH, 304) if turned else (ROWS, STEPS * DEPTH), "float16"),
        B: T.Tensor((SIDE, STEPS * DEPTH), "float16"),
        Scales: T.Tensor((ROWS, STEPS), "float32"),
        C: T.Tensor((ROWS, SIDE), "float32"),
    ):
        with T.Kernel(T.ceildiv(ROWS, tall), threads=256) as block:
            a = T.alloc_shared((DEPTH, tall) if turned else (tall, DEPTH), "float16")
            b = T.alloc_shared((SIDE, DEPTH), "float16")
            part, total = (T.alloc_fragment((tall, SIDE), "float32") for _ in range(2))
            scale, by_column = T.alloc_fragment((tall,), "float32"), T.alloc_fragment((SIDE,), "float32")
            late = T.alloc_shared((tall,), "float32")
            first = block * tall
            T.clear(total)
            for k in T.Pipelined(STEPS, num_stages=2):
                T.copy(A[k * DEPTH, first] if turned else A[first, k * DEPTH], a)
                T.copy(B[0, k * DEPTH], b)
                for i in T.Parallel(tall):
                    scale[i] = Scales[first + i, k]
                if way == "cleared":
                    T.clear(part)
                T.gemm(a, b, part, transpose_A=turned, transpose_B=True, clear_accum=way != "cleared")
                if way == "refilled":
                    T.clear(b)
                if way == "refilled by a view":
                    T.clear(T.view(b, (SIDE * DEPTH,)))
                if way == "signalled":
                    for _ in T.Parallel(1):
                        T.atomic_add(C[0, 0], 0.0, memory_order="release")
                if way == "late scales":
                    for i in T.Parallel(tall):
                        late[i] = Scales[first + i, k]
                if way == "scaled by column":
                    for j in T.Parallel(SIDE):
                        by_column[j] = j % 3
                if way == "reduced":
                    T.reduce_max(part, scale, dim=1)
                for i, j in T.Parallel(tall, SIDE):
                    factor = late[i] if way == "late scales" else scale[i]
                    value = part[tall - 1 - i if way == "rows reversed" else i, j]
                    total[i, j] += value * (factor + by_column[j] if way == "scaled by column" else factor)
            T.copy(part if way == "kept" else total, C[first, 0])

    return scaled_sum


@on_hopper
@pytest.mark.parametrize("way", IN_PASSES)
def test_each_half_gets_its_own_rows(mode, numbers, way):
    a, b = numbers("float16", 304, STEPS * DEPTH), numbers("float16", SIDE, STEPS * DEPTH)
    scales, c = numbers("float32", ROWS, STEPS), np.zeros((ROWS, SIDE), "f4")
    mode.run(scaled_sum(way), a.T.copy() if way == "transposed" else a[:ROWS], b, scales, c)
    parts = np.einsum("isk,jsk->isj", *(x.astype("f4").reshape(-1, STEPS, DEPTH) for x in (a[:ROWS], b)))
    factors = scales[..., None] + (np.arange(SIDE) % 3 if way == "scaled by column" else 0)
    np.testing.assert_array_equal(c, (parts * factors).sum(1))
    assert "row_passes" in made(scaled_sum(way))


@pytest.mark.parametrize("way", WHOLE)
def test_rows_that_mix_or_outlast_their_operands_stay_whole(way):
    assert "row_passes" not in made(scaled_sum(way))


def test_a_tile_that_fits_stays_whole():
    assert "row_passes" not in made(scaled_sum("plain", tall=128))
