"""Warp schedules that a program declares for a kernel that is written straight through."""

import numpy as np
import pytest

import tilewright.language as T
from tests.language.arrays import count, floats, halves, ints, same, small, zeros
from tests.support.modes import every_mode
from tilewright import jit
from tilewright.diagnostics import ProgramError, TilewrightWarning

acquire, commit = T.WSSync.producer_acquire, T.WSSync.producer_commit
wait, release = T.WSSync.consumer_wait, T.WSSync.consumer_release
ROOT = T.WSScope.ROOT


def named(name):
    return {T.WSID: name}


def role(name, first, end, registers=0):
    return T.WSRole(name, warps_lo=first, warps_hi=end, max_nreg=registers)


def produce(pipeline, *steps, stage=0):
    return [acquire(pipeline, stage), *steps, commit(pipeline, stage)]


def consume(pipeline, *steps, stage=0):
    return [wait(pipeline, stage), *steps, release(pipeline, stage)]


def product(consumers=4, load=T.copy, scheduled=True, tile=(128, 32, 32), stages=3, workers=2):
    """Persistent, with ragged edges."""
    rows, columns, depth = tile

    @jit
    def kernel(a, b):
        m, n, k = T.const("m, n, k")
        a: T.Tensor((m, k), "float16")
        b: T.Tensor((n, k), "float16")
        c = T.empty((m, n), "float16")
        with T.Kernel(workers, threads=128) as block:
            left, right = T.alloc_shared((rows, depth), "float16"), T.alloc_shared((columns, depth), "float16")
            total = T.alloc_fragment((rows, columns), "float32")
            tiles = T.PersistentTileScheduler(T.ceildiv(m, rows), T.ceildiv(n, columns), workers, swizzle_size=8)
            in_k = {"load": produce("in", "a", "b"), "math": consume("in", "product", stage=2)}
            in_wave = {"load": ["place", "k", "next"], "math": ["place", "clear", "k", "next", "store"]}
            scopes = {"k": in_k, "wave": in_wave, ROOT: dict.fromkeys(in_k, ("first", T.WSOpRef("wave")))}
            roles = [role("load", 0, 1, 40), role("math", 4, 4 + consumers, 232)]
            pipelines, scopes = [T.WSPipeline("in", [left, right], stages)], [T.WSScope(*x) for x in scopes.items()]
            if scheduled:
                T.annotate_ws_schedule(T.WSSchedule(4 + consumers, roles, pipelines, scopes))
            with T.ws_op("first"):
                tiles.init(block)
            with T.ws_op("wave"):
                while tiles.valid():
                    with T.ws_op("place"):
                        row, column = tiles.m_idx * rows, tiles.n_idx * columns
                    T.clear(total, annotations=named("clear"))
                    for step in T.Pipelined(T.ceildiv(k, depth), num_stages=2, annotations=named("k")):
                        load(a[row, step * depth], left, annotations=named("a"))
                        T.copy(b[column, step * depth], right, annotations=named("b"))
                        T.gemm(left, right, total, transpose_B=True, annotations=named("product"))
                    T.copy(total, c[row, column], annotations=named("store"))
                    with T.ws_op("next"):
                        tiles.next_tile()
        return c

    return kernel


@every_mode
@pytest.mark.parametrize("options", [{}, {"consumers": 8}, {"load": T.async_copy}, {"scheduled": False}])
def test_a_producer_feeds_a_persistent_product(mode, options):
    a, b = small(200, 104), small(72, 104)
    same(mode.run(product(**options), a.astype("f2"), b.astype("f2")), a @ b.T)


def test_the_producer_loads_by_tma_and_gives_its_registers_away(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_ARCH", "sm_90a")
    source = product(consumers=8).compile(m=256, n=256, k=256).get_kernel_source()
    for text in ("cp.async.bulk.tensor", "setmaxnreg.dec.sync.aligned.u32 40", "setmaxnreg.inc.sync.aligned.u32 232"):
        assert text in source


def lagging(is_while, consumer=None):
    """The second product of each iteration runs an iteration late, on a value and a fragment from the first."""

    @jit
    def kernel(q: halves(64, 16), k: halves(80, 16), v: halves(80, 16), lengths: ints(4), out: floats(4, 64, 16)):
        with T.Kernel(4, threads=128) as block:
            queries, keys, values = (T.alloc_shared((rows, 16), "float16") for rows in (64, 16, 16))
            scores, total = T.alloc_fragment((64, 16), "float32"), T.alloc_fragment((64, 16), "float32")
            weights, done = T.alloc_fragment((64, 16), "float16"), T.alloc_var("int32", init=0)
            load = ["at", *produce("k", "keys"), *produce("v", "values"), "next"]
            math = consumer or ["at", *consume("k", "scores"), *consume("v", "sum", stage=1), "weights", "next"]
            outer = {"load": [*produce("q", "queries"), "loop"], "math": ["clear", *consume("q", "loop"), "store"]}
            pipelines = [T.WSPipeline(*x) for x in (("q", [queries], 1), ("k", [keys], 2), ("v", [values], 2))]
            scopes = [T.WSScope("loop", {"load": load, "math": math}), T.WSScope(ROOT, outer)]
            T.annotate_ws_schedule(T.WSSchedule(8, [role("math", 0, 4), role("load", 5, 6)], pipelines, scopes))

            def iteration():
                with T.ws_op("at"):
                    first = done * 16
                T.copy(k[first, 0], keys, annotations=named("keys"))
                T.copy(v[first, 0], values, annotations=named("values"))
                T.gemm(queries, keys, scores, transpose_B=True, clear_accum=True, annotations=named("scores"))
                T.copy(scores, weights, annotations=named("weights"))
                if first != 32:
                    T.gemm(weights, values, total, annotations=named("sum"))
                with T.ws_op("next"):
                    done[0] += 1

            length = lengths[block]
            T.copy(q, queries, annotations=named("queries"))
            T.clear(total, annotations=named("clear"))
            if is_while:
                with T.ws_op("loop"):
                    while done < length:
                        iteration()
            else:
                for _ in T.serial(length, annotations=named("loop")):
                    iteration()
            T.copy(total, out[block, :, :], annotations=named("store"))

    return kernel


@every_mode
@pytest.mark.parametrize("is_while", [False, True])
def test_a_later_stage_runs_an_iteration_behind(mode, is_while):
    q, k, v, lengths = small(64, 16), small(80, 16), small(80, 16, seed=1), np.array([5, 0, 1, 3], "i4")
    mode.run(lagging(is_while), *(x.astype("f2") for x in (q, k, v)), lengths, out := zeros(4, 64, 16))
    keys = np.arange(80)
    same(out, [(q @ k.T * (keys < 16 * length) * (keys // 16 != 2)) @ v for length in lengths])


def test_a_schedule_that_changes_the_order_of_dependent_work_is_pointed_out():
    steps = ["at", *consume("k", "scores"), "weights", *consume("v", "sum", stage=1), "next"]
    with pytest.warns(TilewrightWarning, match="changes the order of 'weights' and 'sum', which both use `weights`"):
        lagging(False, steps).compile()


@every_mode
def test_the_thread_index_counts_the_schedules_warps_and_threads_may_produce(mode):
    @jit
    def kernel(x: ints(6, 64), flags: ints(2), out: ints(2, 2, 6, 64)):
        with T.Kernel(2, threads=64) as block:
            thread, tile = T.get_thread_binding(), T.alloc_shared(64, "int32")
            lane, group = thread % 64, thread // 128
            bodies = {"fill": produce("p", "copy", "add"), "one": consume("p", "read"), "two": consume("p", "read")}
            roles = [role("one", 0, 2), role("fill", 2, 3), role("two", 6, 8)]
            scopes = [T.WSScope("loop", bodies), T.WSScope(ROOT, dict.fromkeys(bodies, ("loop",)))]
            T.annotate_ws_schedule(T.WSSchedule(8, roles, [T.WSPipeline("p", [tile], 3)], scopes))
            if flags[block]:
                for i in T.serial(2, 8, annotations=named("loop")):
                    T.copy(x[i - 2, :], tile, annotations=named("copy"))
                    if x[i - 2, 0] > 100:
                        for j in T.Parallel(64, annotations=named("add")):
                            tile[j] += 1000
                    with T.ws_op("read"):
                        out[block, group, i - 2, lane] = T.reshape(tile, (8, 8))[lane % 8, lane // 8]

    mode.run(kernel, x := count(6, 64), np.array([1, 0], "i4"), out := np.zeros((2, 2, 6, 64), "i4"))
    same(out[0], [(x + 1000 * (x[:, :1] > 100)).reshape(6, 8, 8).swapaxes(1, 2).reshape(6, 64)] * 2)
    same(out[1], 0)


@every_mode
def test_a_tile_in_nested_pipelines_has_a_version_for_each_pair(mode):
    @jit
    def kernel(out: ints(5, 5, 32)):
        with T.Kernel(1):
            tile = T.alloc_shared(32, "int32")
            inner = {"write": produce("in", "write"), "each": consume("in", "read")}
            outer = {"write": produce("out", "inner"), "each": ["inner"], "last": consume("out", "final")}
            scopes = [
                T.WSScope("inner", inner),
                T.WSScope("outer", outer),
                T.WSScope(ROOT, dict.fromkeys(outer, ("outer",))),
            ]
            roles = [role(name, n, n + 1) for n, name in enumerate(outer)]
            T.annotate_ws_schedule(
                T.WSSchedule(4, roles, [T.WSPipeline("in", [tile], 3), T.WSPipeline("out", [tile], 2)], scopes)
            )
            for i in T.serial(5, annotations=named("outer")):
                for j in T.serial(4, annotations=named("inner")):
                    T.fill(tile, 10 * i + j, annotations=named("write"))
                    T.copy(tile, out[i, j, :], annotations=named("read"))
                T.copy(tile, out[i, 4, :], annotations=named("final"))

    mode.run(kernel, out := np.zeros((5, 5, 32), "i4"))
    same(out[..., 7], np.add.outer(10 * np.arange(5), [0, 1, 2, 3, 3]))


def copying(load=None, store=None, fault=None, registers=(0, 0)):
    @T.prim_func
    def kernel(x: floats(4, 32), y: floats(4, 32)):
        with T.Kernel(1):
            tile, other, held = (
                T.alloc_shared(32, "float32"),
                T.alloc_shared(32, "float32"),
                T.alloc_fragment(32, "float32"),
            )
            bodies = {"load": load or produce("p", "in"), "store": store or ["scale", *consume("p", "hold"), "out"]}
            scopes = [T.WSScope("loop", bodies), T.WSScope(ROOT, dict.fromkeys(bodies, ("loop",)))]
            roles = [role("load", 0, 1, registers[0]), role("store", 1, 2, registers[1])]
            pipelines = [T.WSPipeline("p", [tile], 2), T.WSPipeline("q", [tile if fault == "twice" else other], 1)]
            T.annotate_ws_schedule(T.WSSchedule(4, roles, pipelines, scopes))
            for i in (T.unroll if fault == "unrolled" else T.serial)(4, annotations=named("loop")):
                if fault == "break" and x[i, 0] > 0:
                    break
                with T.ws_op("scale"):
                    scale = x[i, 1]
                T.copy(x[i, :], tile, annotations=named("in"))
                T.copy(tile, held, annotations=None if fault == "no id" else named("hold"))
                for j in T.Parallel(32, annotations=named("out")):
                    y[i, j] = held[j] * scale


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fault": "no id"}, "this statement has no id"),
        ({"fault": "unrolled"}, "must be one serial loop"),
        ({"fault": "break"}, "cannot be left early"),
        ({"fault": "twice"}, "`tile` is in several pipelines"),
        ({"registers": (40, 224)}, "share a warpgroup, so they need the same max_nreg"),
        ({"registers": (40, 41)}, "a multiple of 8"),
        ({"load": produce("r", "in")}, "no pipeline called 'r'"),
        ({"load": produce("p", "inn")}, "lists 'inn', but no statement"),
        ({"load": produce("p", "in", "in")}, "lists 'in' twice"),
        ({"load": produce("p")}, "gives 'in' to no role"),
        ({"load": [acquire("p"), "in"]}, "still holds the pipeline 'p'"),
        ({"load": [acquire("p"), *produce("p", "in")]}, "takes the pipeline 'p' while it holds it"),
        ({"load": [acquire("p"), "in", release("p")]}, "without the matching acquire or wait"),
        ({"load": [acquire("p"), "in", commit("p", 1)]}, "at stage 0, and hands it on at 1"),
        ({"load": ["in", *produce("p")]}, "touches `tile` here, while it does not hold its pipeline"),
        ({"load": [*produce("p", "in"), *consume("p")]}, "both a producer and a consumer of 'p'"),
        ({"load": [*produce("p", "in"), *produce("p")]}, "'load' takes 2 and 'store' takes 1"),
        ({"load": [*produce("p", "in"), *produce("q")]}, "'q' has no consumer"),
        (
            {"load": ["scale", *produce("p", "in")], "store": [*consume("p", "hold"), "out"]},
            "needs a value from 'scale'",
        ),
        (
            {
                "load": consume("q", *produce("p", "in")),
                "store": ["scale", *consume("p", "hold", *produce("q")), "out"],
            },
            "deadlock: 'load' waits on 'q', and 'store' waits on 'p'",
        ),
    ],
)
def test_a_mistake_is_refused(options, message):
    with pytest.raises(ProgramError, match=message) as caught:
        copying(**options)
    assert caught.value.at.file == __file__


@every_mode
def test_a_barrier_gets_a_new_count_and_waits_for_copies(mode):
    @jit
    def kernel(x: floats(32, 4), y: floats(32, 4)):
        with T.Kernel(1, threads=64):
            tile, ready, thread = T.alloc_shared((32, 4), "float32"), T.alloc_barrier(1), T.get_thread_binding()
            if thread == 0:
                T.ptx_init_barrier_thread_count(ready[0], 32)
                T.ptx_fence_barrier_init()
            T.sync_threads()
            if thread < 32:
                T.ptx_cp_async(T.address_of(tile[thread, 0]), T.address_of(x[thread, 0]), 4)
                T.ptx_cp_async_barrier(ready[0])
                T.ptx_arrive_barrier_expect_tx(ready[0], 0)
            else:
                T.mbarrier_wait_parity(ready[0], 0)
                T.copy(tile, y)

    mode.run(kernel, x := small(32, 4), y := zeros(32, 4))
    same(y, x)


@pytest.mark.parametrize(
    ("outer", "inner", "message"),
    [
        (["loop"], ["store"], "reads `done` here, and runs nothing that sets it within the loop"),
        (["loop", "last"], ["store", "next"], "reads `scale` here, and runs nothing that sets it"),
    ],
)
def test_a_role_must_set_the_variables_that_it_reads(outer, inner, message):
    with pytest.raises(ProgramError, match=f"the role 'b' {message}"):

        @T.prim_func
        def kernel(out: ints(5)):
            with T.Kernel(1):
                done, scale = T.alloc_var("int32"), T.alloc_var("int32")
                scopes = [
                    T.WSScope("loop", {"a": ["next"], "b": inner}),
                    T.WSScope(ROOT, {"a": ["set", "loop"], "b": outer}),
                ]
                T.annotate_ws_schedule(T.WSSchedule(4, [role("a", 0, 1), role("b", 1, 2)], [], scopes))
                with T.ws_op("set"):
                    scale = 3
                with T.ws_op("loop"):
                    while done < 4:
                        with T.ws_op("store"):
                            out[done] = 1
                        with T.ws_op("next"):
                            done += 1
                with T.ws_op("last"):
                    out[4] = scale


@every_mode
def test_an_id_ends_with_a_macro_that_returns_and_a_guard_may_pick_threads(mode):
    @T.macro
    def first_of(x):
        with T.ws_op("first"):
            return x[0]

    @jit
    def kernel(x: ints(128), out: ints(2, 128)):
        with T.Kernel(1):
            T.annotate_ws_schedule(
                T.WSSchedule(4, [role("a", 0, 4)], [], [T.WSScope(ROOT, {"a": ["first", "copy", "fill"]})])
            )
            first = first_of(x)
            if T.get_thread_binding() < 32 and x[1] > 0:
                T.copy(x, out[0, :], annotations=named("copy"))
            T.fill(out[1, :], first, annotations=named("fill"))

    mode.run(kernel, x := count(128) + 7, out := np.zeros((2, 128), "i4"))
    same(out, [x, np.full(128, 7)])


@every_mode
def test_a_release_waits_for_what_still_reads_the_tile(mode):
    @jit
    def kernel(x: halves(6 * 64, 64), copy: halves(6 * 64, 64), out: floats(64, 64)):
        with T.Kernel(1):
            tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            inner = {"load": produce("p", "load"), "math": consume("p", "product"), "store": consume("p", "copy")}
            outer = {"load": ["loop"], "math": ["clear", "loop", "out"], "store": ["loop"]}
            roles = [role("math", 0, 4), role("load", 4, 5), role("store", 5, 6)]
            scopes = [T.WSScope("loop", inner), T.WSScope(ROOT, outer)]
            T.annotate_ws_schedule(T.WSSchedule(8, roles, [T.WSPipeline("p", [tile], 2)], scopes))
            T.clear(total, annotations=named("clear"))
            for k in T.serial(6, annotations=named("loop")):
                T.copy(x[k * 64, 0], tile, annotations=named("load"))
                T.wgmma_gemm(tile, tile, total, transpose_A=True, annotations=named("product"))
                T.tma_copy(tile, copy[k * 64, 0], annotations=named("copy"))
            T.copy(total, out, annotations=named("out"))

    x = small(6 * 64, 64)
    mode.run(kernel, x.astype("f2"), copy := zeros(6 * 64, 64, dtype="f2"), out := zeros(64, 64))
    same(copy, x)
    same(out, x.T @ x)
