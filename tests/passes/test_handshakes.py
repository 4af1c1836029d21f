"""A pipelined loop whose own roles hand tiles over gets its stages, if nobody could tell."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import on_hopper
from tests.support.remarks import lowered
from tilewright.ir.traverse import buffers_in


@tilewright.jit
def handed_over(steps, stages, form):
    @T.prim_func
    def handed_over(
        A: T.Tensor((64, steps * 64), "float16"),
        B: T.Tensor((steps * 64, 64), "float16"),
        C: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total, note = T.alloc_fragment((64, 64), "float32"), T.alloc_shared((64,), "float32")
            sums, running = T.alloc_fragment((64,), "float32"), T.alloc_fragment((64, 64), "float32")
            full, free = T.alloc_barrier(128), T.alloc_barrier(128)
            b_full, b_free = T.alloc_barrier(128), T.alloc_barrier(128)
            with T.ws(0):
                T.clear(total)
            for k in T.Pipelined(steps, num_stages=stages):
                with T.ws(1):
                    T.barrier_wait(free, (k + 1) % 2)
                    if form == "by threads":
                        T.copy(A[0, k * 64], a)
                    else:
                        T.tma_copy(A[0, k * 64], a, barrier=full)
                    if form == "two pairs":
                        T.barrier_arrive(full)
                        T.barrier_wait(b_free, (k + 1) % 2)
                    if form == "with a note":
                        T.fill(note, k)
                    T.tma_copy(B[k * 64, 0], b, barrier=b_full if form == "two pairs" else full)
                    T.barrier_arrive(b_full if form == "two pairs" else full)
                with T.ws(0):
                    T.barrier_wait(full, k % 2)
                    if form == "two pairs":
                        T.barrier_wait(b_full, k % 2)
                    T.gemm(a, b, total)
                    if form == "with a note":
                        for i, j in T.Parallel(64, 64):
                            total[i, j] += note[j]
                    if form == "reduced":
                        T.reduce_sum(b, sums, dim=1)
                        T.cumsum(a, running, dim=1)
                        for i, j in T.Parallel(64, 64):
                            total[i, j] += sums[i] + running[i, j]
                    T.barrier_arrive(free)
                    if form == "two pairs":
                        T.barrier_arrive(b_free)
            with T.ws(0):
                if form == "used again":
                    T.gemm(a, b, total)
                T.copy(total, C)

    return handed_over


@on_hopper
@pytest.mark.parametrize(
    ("form", "stages", "slots"),
    [
        ("plain", 2, 2),
        ("plain", 3, 3),
        ("by threads", 2, 2),
        ("two pairs", 3, 3),
        ("reduced", 2, 2),
        ("plain", 16, 1),
        ("with a note", 2, 1),
        ("used again", 2, 1),
    ],
)
def test_a_handshake_gets_stages_where_nobody_can_tell(mode, numbers, form, stages, slots):
    a, b, c = numbers("float16", 64, 7 * 64), numbers("float16", 7 * 64, 64), np.zeros((64, 64), "f4")
    mode.run(kernel := handed_over(7, stages, form), a, b, c)
    a, b = a.astype("f4"), b.astype("f4")
    reduced = b.reshape(7, 64, 64).sum((0, 2))[:, None] + a.reshape(64, 7, 64).sum(1).cumsum(1)
    more = {"with a note": sum(range(7)), "used again": a[:, -64:] @ b[-64:], "reduced": reduced}.get(form, 0)
    np.testing.assert_array_equal(c, a @ b + more)
    assert {x.size_bytes for x in buffers_in(lowered(kernel).body) if x.name == "full"} == {8 * slots}


@on_hopper
@pytest.mark.parametrize(("through", "slots"), [(None, 3), ("shared", 1), ("tensor", 1)])
def test_users_that_count_on_keeping_in_step_get_no_stages(mode, numbers, through, slots):
    @T.prim_func
    def in_step(A: T.Tensor((7, 256), "float32"), Mail: T.Tensor((2, 256), "float32"), C: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=384):
            a, total = T.alloc_shared((256,), "float32"), T.alloc_fragment((256,), "float32")
            mail = Mail if through == "tensor" else T.alloc_shared((2, 256), "float32")
            full, free = T.alloc_barrier(128), T.alloc_barrier(256)
            with T.ws(1):
                T.clear(total)
            for k in T.Pipelined(7, num_stages=3):
                with T.ws(2):
                    T.barrier_wait(free, (k + 1) % 2)
                    T.copy(A[k, :], a)
                    T.barrier_arrive(full)
                with T.ws(0):
                    T.barrier_wait(full, k % 2)
                    T.copy(a, mail[k % 2, :])
                    T.barrier_arrive(free)
                with T.ws(1):
                    T.barrier_wait(full, k % 2)
                    for i in T.Parallel(256):
                        if k > 0:
                            total[i] += mail[(k + 1) % 2, i] if through else a[i]
                    T.barrier_arrive(free)
            with T.ws(1):
                T.copy(total, C)

    a, c = numbers("float32", 7, 256), np.zeros(256, "f4")
    mode.run(kernel := tilewright.compile(in_step), a, np.zeros((2, 256), "f4"), c)
    np.testing.assert_array_equal(c, (a[:-1] if through else a[1:]).sum(0))
    assert {x.size_bytes for x in buffers_in(lowered(kernel).body) if x.name == "full"} == {8 * slots}
