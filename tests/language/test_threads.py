"""What threads do by themselves and within their warps."""

import numpy as np
import pytest

import tilewright.language as T
from tests.language.arrays import count, floats, ints, same, small, zeros
from tests.support.modes import every_mode
from tilewright import jit


def on_each_thread(mode, functions, x):
    @jit
    def kernel(x: T.Tensor((64,), x.dtype), y: T.Tensor((len(functions), 64), "float64")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            for row, function in enumerate(functions):
                y[row, t] = function(x[t])

    mode.run(kernel, x, y := zeros(len(functions), 64, dtype="float64"))
    return y


@every_mode
@pytest.mark.parametrize("dtype", ["float32", "float16", "int64"])
def test_shuffles(mode, dtype):
    t, x = np.arange(64), (count(64) * 5 % 64).astype(dtype)
    sources = {
        lambda v: T.shfl_sync(v, 3): t // 32 * 32 + 3,
        lambda v: T.tvm_warp_shuffle(0xFFFFFFFF, v, 1, 8, 32): t // 8 * 8 + 1,
        lambda v: T.shfl_sync(0xFFFFFFFF, v, 2): t // 32 * 32 + 2,
        lambda v: T.shfl_xor(v, 5): t ^ 5,
        lambda v: T.shfl_down(v, 2, width=16): np.where(t % 16 < 14, t + 2, t),
        lambda v: T.shfl_up(v, 4): np.where(t % 32 >= 4, t - 4, t),
        lambda v: T.tvm_warp_shuffle_up(0xFFFFFFFF, v, 1, 32, 32): np.where(t % 32, t - 1, t),
    }
    same(on_each_thread(mode, list(sources), x), [x[source] for source in sources.values()])


@every_mode
def test_votes_and_reductions_over_a_warp(mode):
    x = count(64) * 3 + 128
    warps = x.reshape(2, 32)
    known = {T.warp_reduce_sum: warps.sum(1), T.warp_reduce_max: warps.max(1), T.warp_reduce_min: warps.min(1)}
    known |= {T.warp_reduce_bitand: [128, 0], T.warp_reduce_bitor: [255, 511]}
    known |= {lambda v: T.ballot(v % 2 == 0): [0x55555555] * 2, lambda v: T.any_sync(v > 300): [0, 1]}
    known |= {lambda v: T.all_sync(v < 300): [1, 0]}
    same(on_each_thread(mode, list(known), x), np.repeat(list(known.values()), 32, 1))


@every_mode
@pytest.mark.parametrize(("threads", "dim"), [((8, 16), 0), ((4, 32), 1), ((96, 1), 0)])
def test_allreduce_along_a_thread_dimension(mode, threads, dim):
    @jit
    def kernel(x: floats(*threads), y: floats(*threads)):
        with T.Kernel(1, threads=threads):
            indices, total = T.get_thread_bindings()[:2], T.alloc_local(1, "float32")
            reducer = T.comm_reducer(lambda a, b: a + b, [T.float32(0)])
            with T.attr(reducer, "reduce_scope", T.reinterpret(T.uint64(0), dtype="handle")):
                T.evaluate(
                    T.tvm_thread_allreduce(T.uint32(1), x[indices], True, total[0], indices[dim], dtype="handle")
                )
            y[indices] = total[0]

    mode.run(kernel, x := small(*threads), y := zeros(*threads))
    same(y, np.broadcast_to(x.sum(dim, keepdims=True), threads))


@every_mode
def test_local_arrays(mode):
    @jit
    def kernel(x: T.Tensor((32, 8), "int8"), y: ints(32, 4)):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            mine, results = T.alloc_local(8, "int8"), T.alloc_buffer(4, "int32", scope="local")
            for k in T.vectorized(8):
                mine[k] = x[t, k]
            T.clear(results)
            T.dp4a(mine[0], mine[4], results[0])
            results[1], results[2] = T.any_of(mine[0:2]), T.all_of(mine)
            for k in T.unroll(1, 8, 3):
                results[3] += mine[k] + mine[t % 8]
            T.copy(results, y[t, :])

    mode.run(kernel, x := small(32, 8, dtype="int8"), y := count(32, 4))
    walked = x[:, 1::3].sum(1) + 3 * x[range(32), count(32) % 8]
    same(y.T, [(x[:, :4] * x[:, 4:]).sum(1), x[:, :2].any(1), x.all(1), walked])


@every_mode
def test_threads_that_return_take_no_further_part(mode):
    @jit
    def kernel(y: ints(64), n: T.int32):
        with T.Kernel(1, threads=64):
            t, tile = T.get_thread_binding(), T.alloc_shared(64, "int32")
            T.assume(n > 0)
            if t >= n:
                T.thread_return()
            tile[t] = t
            y[t] = tile[n - 1 - t]

    mode.run(kernel, y := zeros(64, dtype="int32") - 1, 40)
    same(y, [*range(39, -1, -1), *[-1] * 24])


@every_mode
def test_scalar_atomics(mode):
    @jit
    def kernel(tickets: ints(64), cells: ints(4), x: floats(64, 4), sums: floats(6)):
        with T.Kernel(1, threads=64):
            t, counter = T.get_thread_binding(), T.alloc_shared(1, "int32")
            T.clear(counter)
            tickets[T.atomic_add(counter[0], 1, return_prev=True)] = t
            T.atomic_max(cells[0], t, memory_order="acq_rel")
            T.atomic_or(cells[1], 1 << t % 5)
            T.atomic_addx4(sums[0], x[t, 0])
            T.atomic_addx2(sums[4], x[t, 2])
            T.sync_threads()
            if t == 0:
                T.atomic_store(cells[2], T.atomic_load(cells[0], "acquire") + counter[0], "release")
                T.atomic_mul(cells[3], 6)

    mode.run(kernel, tickets := count(64) * 0, cells := count(4), x := small(64, 4), sums := zeros(6))
    same(np.sort(tickets), count(64))
    same(cells, [63, 31, 127, 18])
    same(sums, x.sum(0)[[0, 1, 2, 3, 2, 3]])


@every_mode
def test_random_numbers(mode):
    @jit
    def kernel(bits: T.Tensor((256, 4), "uint32"), reals: floats(2, 256, 16)):
        with T.Kernel(2) as block:
            t = block * 128 + T.get_thread_binding()
            T.rng_init(0)
            for k in T.serial(4):
                bits[t, k] = T.rng_rand()
            for k in T.serial(16):
                reals[0, t, k], reals[1, t, k] = T.rng_rand_float(), T.rng_rand_float(dist="normal")

    mode.run(kernel, bits := zeros(256, 4, dtype="uint32"), reals := zeros(2, 256, 16))
    same(bits[0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])  # Philox 4x32-10 of a zero key and counter
    assert len(np.unique(bits)) == bits.size and 0 < reals[0].min() < reals[0].max() <= 1
    np.testing.assert_allclose([reals.mean((1, 2)), reals.std((1, 2))], [[0.5, 0], [12**-0.5, 1]], atol=0.05)


def test_print_shows_real_values(capsys):
    @jit
    def kernel(x: floats(2)):
        with T.Kernel(1, threads=1):
            T.print(x[1] * 2, "doubled")
            T.print(x)

    kernel(np.array([0.5, 1.25], "float32"))
    assert capsys.readouterr().out == "doubled [block 0, thread 0] 2.5\n[block 0] x[0] = 0.5\n[block 0] x[1] = 1.25\n"


@every_mode
def test_shuffles_take_a_full_mask_first(mode):
    @jit
    def kernel(y: ints(4, 32)):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            y[0, lane] = T.shfl_xor(0xFFFFFFFF, lane, 1)
            y[1, lane] = T.shfl_down(T.uint32(0xFFFFFFFF), lane, 2, 8)
            y[2, lane] = T.shfl_up(-1, lane, 4)
            y[3, lane] = T.shfl_sync(0xFFFFFFFF, lane, 31 - lane)

    mode.run(kernel, y := zeros(4, 32, dtype="int32"))
    lane = count(32)
    same(y, [lane ^ 1, lane + 2 * (lane % 8 < 6), lane - 4 * (lane >= 4), 31 - lane])
