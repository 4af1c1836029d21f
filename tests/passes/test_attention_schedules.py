"""Each transformation of a loop with two products, on wordings that do and do not allow it."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import ON_GPU, SIMULATED, every_mode, modes
from tests.support.remarks import made, planned
from tilewright.ir.arithmetic import ZERO, substitute

DIM, KEYS = 32, 32


@tilewright.jit(pass_configs={tilewright.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def attend(rows, tiles, wording):
    seq = rows * tiles

    @T.prim_func
    def attend(
        Q: T.Tensor((seq, DIM), "float16"),
        K: T.Tensor((seq, DIM), "float16"),
        V: T.Tensor((seq, DIM), "float16"),
        Out: T.Tensor((seq, DIM), "float32"),
    ):
        with T.Kernel(tiles, threads=2 * rows) as bx:
            q = T.alloc_shared((rows, DIM), "float16")
            k, v = T.alloc_shared((KEYS, DIM), "float16"), T.alloc_shared((KEYS, DIM), "float16")
            scores, acc = T.alloc_fragment((rows, KEYS), "float32"), T.alloc_fragment((rows, DIM), "float32")
            weights = (T.alloc_shared if wording == "weights in shared" else T.alloc_fragment)((rows, KEYS), "float16")
            part, total = T.alloc_fragment((rows,), "float32"), T.alloc_fragment((rows,), "float32")
            T.copy(Q[bx * rows, 0], q)
            T.clear(acc)
            T.fill(total, 1)
            for step in T.Pipelined((bx + 1) * rows // KEYS, num_stages=1):
                T.copy(K[step * KEYS, 0], k)
                T.copy(V[step * KEYS, 0], v)
                for i, j in T.Parallel(rows, KEYS):
                    scores[i, j] = T.if_then_else(step * KEYS + j <= bx * rows + i, 0, -T.infinity("float32"))
                T.gemm(q, k, scores, transpose_B=True)
                for i, j in T.Parallel(rows, KEYS):
                    scores[i, j] = T.exp2(scores[i, j] / 16)
                T.copy(scores, weights)
                if wording == "sum last":
                    T.gemm(weights, v, acc)
                T.reduce_sum(scores, part, dim=1)
                for i in T.Parallel(rows):
                    total[i] = T.max(total[i], 0) + part[i] if wording == "sum is read" else total[i] + part[i]
                if wording != "sum last":
                    T.gemm(weights, v, acc)
            for i, j in T.Parallel(rows, DIM):
                Out[bx * rows + i, j] = acc[i, j] / total[i]

    return attend


CASES = {
    "plain": (128, 3, ["overlap", "deferred_sum"]),
    "sum last": (64, 6, ["overlap", "deferred_sum"]),
    "sum is read": (64, 2, ["overlap"]),
    "weights in shared": (128, 2, ["overlap", "deferred_sum"]),
    "three consumers": (192, 2, ["overlap", "ping_pong", "deferred_sum"]),
}


@pytest.mark.parametrize("wording", CASES)
def test_what_is_done(wording):
    rows, tiles, done = CASES[wording]
    names, schedule = made(kernel := attend(rows, tiles, wording)), planned(kernel)
    assert [name for name in ("overlap", "ping_pong", "deferred_sum") if name in names] == done
    assert names >= {"skipped_mask", "folded_clear"}
    assert (schedule.tile_order.name, schedule.persistence) == ("longest first", "dynamic")


@modes(SIMULATED[1], *ON_GPU)
@pytest.mark.parametrize("wording", CASES)
def test_the_answer(numbers, mode, wording):
    rows, tiles, _ = CASES[wording]
    q, k, v = (numbers("float16", rows * tiles, DIM) for _ in "qkv")
    out = np.full(q.shape, np.nan, "f4")
    mode.run(attend(rows, tiles, wording), q, k, v, out)
    weights = np.tril(np.exp2(q.astype("f8") @ k.T.astype("f8") / 16))
    np.testing.assert_allclose(out, weights @ v / (1 + weights.sum(1, keepdims=True)), atol=3e-3)


@every_mode
def test_a_masks_bound_is_read_only_where_the_program_reads_it(mode):
    @T.prim_func
    def masked(A: T.Tensor((64, 64), "float16"), Ends: T.Tensor((2,), "int32"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, ends = T.alloc_shared((64, 64), "float16"), T.alloc_shared((2,), "int32")
            acc = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.copy(Ends, ends)
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=2):
                T.gemm(a, a, acc)
                for i, j in T.Parallel(64, 64):
                    if k < 2:
                        acc[i, j] = T.if_then_else(j < ends[k], acc[i, j], 0)
            T.copy(acc, C)

    ends = np.array([64, 10], "i4")
    mode.run(tilewright.compile(masked), np.ones((64, 64), "f2"), ends, c := np.zeros((64, 64), "f4"))
    assert (c == np.where(np.arange(64) < 10, 256, 128)).all()


def test_the_longest_tiles_go_first_where_a_length_is_the_difference_of_two_starts():
    @T.prim_func
    def triangles(
        A: T.Tensor((8192, 64), "float16"), Starts: T.Tensor((5,), "int32"), C: T.Tensor((8192, 64), "float32")
    ):
        with T.Kernel(32, 4, threads=128) as (bx, b):
            a, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            start, end = Starts[b], Starts[b + 1]
            T.clear(total)
            for t in T.Pipelined(T.ceildiv(T.min(bx * 64 + 64, end - start), 64), num_stages=2):
                T.copy(A[start + t * 64, 0], a)
                T.gemm(a, a, total)
            T.copy(total, C[start + bx * 64, 0])

    order = planned(tilewright.compile(triangles)).tile_order
    assert substitute(order.positions[0], {order.number: ZERO}).value == 31
