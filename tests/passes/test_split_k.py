"""A small grid's long loop of products is shared out among the blocks of a cluster."""

from functools import partial

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import ON_HOPPER, modes, on_hopper
from tests.support.remarks import made, missed
from tilewright import ops

DEPTH = 128
LOOPS = {"late wait": T.serial, "unrolled": T.unroll}
WITH_OTHER = ("two sums", "last part", "batch of one")


@tilewright.jit(out_idx=[-1])
def product(m, n, steps, form="plain", rows=64, threads=128, dtype="bfloat16"):
    total_dtype = "int32" if dtype == "int8" else "float32"

    @T.prim_func
    def product(
        A: T.Tensor((m, steps * DEPTH), dtype),
        B: T.Tensor((n, steps * DEPTH), dtype),
        R: T.Tensor((m, n), total_dtype),
        C: T.Tensor((m, n), total_dtype),
    ):
        with T.Kernel(T.ceildiv(n, 64), T.ceildiv(m, rows), threads=threads) as (bx, by):
            a, b = T.alloc_shared((rows, DEPTH), dtype), T.alloc_shared((64, DEPTH), dtype)
            total, other = T.alloc_fragment((rows, 64), total_dtype), T.alloc_fragment((rows, 64), total_dtype)
            late = T.alloc_shared((rows, 64), total_dtype)
            if form == "from R":
                T.copy(R[by * rows, bx * 64], total)
            elif form != "cleared by the first":
                T.clear(total)
            if form == "two sums":
                T.fill(other, 1)
            elif form == "batch of one":
                T.fill(batch := T.alloc_fragment((1, rows, 64), total_dtype), 1)
            for k in LOOPS.get(form, partial(T.Pipelined, num_stages=3))(steps):
                T.copy(A[by * rows, k * DEPTH], a)
                T.copy(B[bx * 64, k * DEPTH], b)
                if form in ("promoted", "alternating", "last part"):
                    T.gemm(a, b, other, transpose_B=True, clear_accum=True)
                    for i, j in T.Parallel(rows, 64):
                        total[i, j] = (-total[i, j] if form == "alternating" else total[i, j]) + other[i, j] * (k % 3)
                elif form == "skipping":
                    if k % 3 != 1:
                        T.gemm(a, b, total, transpose_B=True)
                else:
                    clears = {"cleared by the first": k == 0, "cleared again": k == 5}.get(form, False)
                    T.gemm(a, b, total, transpose_B=True, clear_accum=clears)
                if form == "two sums":
                    T.gemm(a, b, other, transpose_B=True)
                elif form == "batch of one":
                    for i, j in T.Parallel(rows, 64):
                        batch[0, i, j] += R[by * rows + i, bx * 64 + j]
            if form == "batch of one":
                T.copy(batch, other)
            elif form == "late wait":
                T.pdl_sync()
            elif form == "late tile":
                T.copy(R[by * rows, bx * 64], late)
            for i, j in T.Parallel(rows, 64):
                more = other[i, j] if form in WITH_OTHER else late[i, j] if form == "late tile" else 0
                C[by * rows + i, bx * 64 + j] = T.max(total[i, j], 0) + more

    return product


def expected(form, a, b, r):
    steps = a.shape[1] // DEPTH
    parts = np.einsum("msk,nsk->smn", *(x.astype("f4").reshape(len(x), steps, DEPTH) for x in (a, b)), optimize=True)
    k = np.arange(steps)
    weights = {
        "promoted": k % 3,
        "last part": k % 3,
        "alternating": k % 3 * (-1) ** (steps - 1 - k),
        "skipping": k % 3 != 1,
        "cleared again": k >= 5,
    }.get(form, np.ones(steps))
    total = np.tensordot(weights, parts, 1) + (r if form == "from R" else 0)
    more = {"two sums": total + 1, "last part": parts[-1], "late tile": r, "batch of one": steps * r + 1}
    return np.maximum(total, 0) + more.get(form, 0)


def check(mode, numbers, m, n, steps, form="plain", dtype="bfloat16", **tiles):
    kernel = product(m, n, steps, form, dtype=dtype, **tiles)
    a, b = numbers(dtype, m, steps * DEPTH), numbers(dtype, n, steps * DEPTH)
    r = numbers("int32" if dtype == "int8" else "float32", m, n)
    np.testing.assert_array_equal(mode.run(kernel, a, b, r), expected(form, a, b, r))
    return kernel


@on_hopper
@pytest.mark.parametrize(
    "form", ["plain", "from R", "cleared by the first", "two sums", "promoted", "skipping", "batch of one"]
)
def test_sums_are_shared_out(mode, numbers, form):
    assert "split_k" in made(check(mode, numbers, 60, 100, 23, form))


@on_hopper
@pytest.mark.parametrize(
    "options", [{"rows": 16}, {"rows": 32, "threads": 32}, {"rows": 128, "threads": 256}, {"dtype": "int8"}]
)
def test_any_layout_is_summed(mode, numbers, options):
    assert "split_k" in made(check(mode, numbers, 40, 64, 48, **options))


@on_hopper
@pytest.mark.parametrize("form", ["alternating", "cleared again", "last part", "late tile", "late wait", "unrolled"])
def test_other_loops_stay_whole(mode, numbers, form):
    kernel = check(mode, numbers, 64, 64, 23, form)
    assert "split_k" in missed(kernel) and "split_k" not in made(kernel)


@pytest.mark.parametrize(("n", "steps"), [(64 * 67, 64), (64, 3)])
def test_a_full_grid_or_a_short_loop_is_left_alone(n, steps):
    kernel = product(64, n, steps)
    assert "split_k" not in {*made(kernel), *missed(kernel)}


def test_cards_that_may_be_small_are_left_alone():
    assert "split_k" not in made(product(64, 64, 64), "sm_120")


def test_it_can_be_switched_off():
    whole = tilewright.compile(product(64, 64, 32).prim_func, pass_configs={"tilewright.disable_split_k": True})
    assert "split_k" not in made(whole)


@modes(ON_HOPPER)
def test_matmul_gives_the_same_bits_once_its_rows_are_dynamic(mode):
    import torch

    a, b = torch.randn(64, 8192, device="cuda").bfloat16(), torch.randn(256, 8192, device="cuda").bfloat16()
    first, *others = (ops.matmul(a[:m], b.T, out_dtype=torch.float32)[:40] for m in (40, 40, *range(41, 49)))
    assert all(torch.equal(first, other) for other in others)
    torch.testing.assert_close(first, a[:40].float() @ b.float().T, rtol=1e-3, atol=1e-2)
