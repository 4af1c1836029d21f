"""Barriers and copies between the blocks of a cluster."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.language.arrays import count, floats, halves, ints, same, small, zeros
from tests.support.modes import AS_WRITTEN, ON_HOPPER, SIMULATED, every_mode, modes, on_hopper
from tests.support.remarks import lowered
from tilewright import jit
from tilewright.cuda import driver
from tilewright.cuda.architecture import architecture
from tilewright.diagnostics import ExecutionError, ProgramError, TilewrightWarning
from tilewright.ir.traverse import find, kernels
from tilewright.nvidia.cluster import ClusterArrive, RemoteSend

SIMULATOR = SIMULATED[1]


@every_mode
def test_a_block_knows_its_cluster(mode):
    @jit
    def kernel(out: ints(6, 4, 5)):
        with T.ClusterKernel(4, 6, threads=32, cluster_dims=(2, 3)) as (x, y):
            assert (T.get_cluster_dims(), T.get_cluster_extents()) == ([2, 3, 1], [2, 2, 1])
            facts = (*T.get_cluster_ids(), T.get_cluster_id(2), T.get_cluster_size(), T.get_cluster_extent(1))
            for number, fact in enumerate(facts):
                out[y, x, number] = fact

    mode.run(kernel, out := np.full((6, 4, 5), -1, "i4"))
    same(out, [[[x // 2, y // 3, 0, 6, 2] for x in range(4)] for y in range(6)])


def passing_round(dtype, columns, signal):
    """Each block sends part of its tile to the next rank."""

    @jit
    def kernel(a: T.Tensor((2, 4, 8, 32), dtype), out: T.Tensor((2, 4, 8, 32), dtype)):
        with T.ClusterKernel(4, 2, cluster_dims=(2, 2)) as (x, y):
            own, received = T.alloc_shared((8, 32), dtype), T.alloc_shared((8, 32), dtype)
            landed, following = T.alloc_cluster_barrier([1]), (T.block_rank_in_cluster() + 1) % 4
            T.clear(received)
            T.copy(a[y, x, :, :], own)
            if signal != "early":
                T.cluster_sync()
            barrier = landed if signal == "mbarrier" else None
            T.copy_cluster(own[:, :columns], received[:, :columns], dst_block=following, remote_barrier=barrier)
            if signal == "mbarrier":
                T.mbarrier_wait_parity(landed[0], 0)
            elif signal == "relaxed":
                T.cluster_arrive_relaxed()
                T.cluster_wait()
            elif signal != "none":
                T.cluster_arrive()
                T.cluster_wait()
            T.copy(received, out[y, x, :, :])

    return kernel


def passed_round(a, columns):
    by_rank = a.reshape(2, 2, 2, 8, 32).transpose(1, 0, 2, 3, 4).reshape(2, 4, 8, 32)
    want = np.roll(by_rank, 1, axis=1).reshape(2, 2, 2, 8, 32).transpose(1, 0, 2, 3, 4).reshape(a.shape)
    return np.where(np.arange(32) < columns, want, 0)


@on_hopper
@pytest.mark.parametrize(
    ("dtype", "columns", "signal"),
    [("float32", 32, "mbarrier"), ("float32", 31, "cluster"), ("int16", 20, "mbarrier"), ("int8", 3, "cluster")],
)
def test_a_tile_reaches_another_block(mode, dtype, columns, signal):
    a = count(2, 4, 8, 32) % 101 + np.arange(8).reshape(2, 4, 1, 1)
    mode.run(passing_round(dtype, columns, signal), a.astype(dtype), out := np.full(a.shape, -1, dtype))
    same(out, passed_round(a, columns))


@pytest.mark.parametrize("signal", ["none", "relaxed", "early"])
def test_the_simulator_finds_a_race_between_blocks(signal):
    with pytest.raises(
        ExecutionError, match=r"(?s)race on shared memory.*received.*of the block of rank.*cluster_sync"
    ):
        SIMULATOR.run(passing_round("float32", 32, signal), count(2, 4, 8, 32, dtype="f4"), zeros(2, 4, 8, 32))


@on_hopper
def test_a_tile_from_another_block_feeds_the_tensor_cores(mode):
    @jit
    def kernel(a: halves(2, 64, 64), c: floats(2, 64, 64)):
        with T.ClusterKernel(2, cluster_dims=2) as block:
            own, other = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.copy(a[block, :, :], own)
            T.copy_cluster(own, other, dst_block=1 - block)
            T.cluster_sync()
            T.gemm(own, other, total, clear_accum=True)
            T.copy(total, c[block, :, :])

    mode.run(kernel, (a := small(2, 64, 64)).astype("f2"), c := zeros(2, 64, 64))
    same(c, a @ a[::-1])


@modes(ON_HOPPER)
def test_an_exported_kernel_has_its_cluster(mode, tmp_path):
    arch = driver.Device(0).architecture.name
    bundle = tilewright.export(
        {"rotate": passing_round("float32", 32, "mbarrier").compile()}, tmp_path, arch, libraries=False
    )
    mode.run(tilewright.load(bundle).rotate, a := count(2, 4, 8, 32, dtype="f4"), out := zeros(2, 4, 8, 32))
    same(out, passed_round(a, 32))


def through_a_tensor(ordered):
    @jit
    def kernel(mail: ints(4, 128), out: ints(4, 128)):
        with T.ClusterKernel(4, cluster_dims=2) as block:
            for i in T.Parallel(128):
                mail[block, i] = block * 128 + i
            T.cluster_sync()
            for i in T.Parallel(128):
                out[block, i] = mail[block ^ (1 if ordered else 2), 127 - i]

    return kernel


@on_hopper
def test_the_barrier_orders_a_tensor_within_the_cluster(mode):
    mode.run(through_a_tensor(True), np.full((4, 128), -1, "i4"), out := np.zeros((4, 128), "i4"))
    same(out, count(4, 128)[[1, 0, 3, 2], ::-1])


def test_it_orders_no_other_cluster():
    with pytest.warns(TilewrightWarning, match="race between blocks"):
        through_a_tensor(False)(np.full((4, 128), -1, "i4"), np.zeros((4, 128), "i4"))


@modes(AS_WRITTEN, SIMULATOR)
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("short", r"(?s)deadlock.*block 0.*still needs 1 of its 65 arrivals"),
        ("absent", r"(?s)deadlock.*at the cluster's barrier, for threads 0.* of block 0"),
        ("twice", "arrive at the cluster's barrier again without waiting"),
        ("unannounced", "wait at the cluster's barrier without having arrived"),
        ("far", "reaches for rank 2, but its cluster has 2 blocks"),
    ],
)
def test_blocks_that_would_hang_are_found(mode, fault, message):
    @jit
    def kernel(out: ints(2)):
        with T.ClusterKernel(2, threads=32, cluster_dims=2) as block:
            gathered = T.alloc_cluster_barrier(65)
            T.mbarrier_arrive(gathered, block + 1 if fault == "far" else 0)
            if fault == "twice":
                T.cluster_arrive()
                T.cluster_arrive()
            elif fault == "unannounced":
                T.cluster_wait()
            if block == 0:
                T.mbarrier_wait_parity(gathered, 0)
            if fault == "absent":
                T.cluster_sync()
            out[block] = 1

    with pytest.raises(ExecutionError, match=message):
        mode.run(kernel, np.zeros(2, "i4"))


@every_mode
@pytest.mark.parametrize("mask", [0b0110, 0b1111])
def test_the_blocks_of_a_mask_get_the_lowest_ones_tile(mode, mask):
    @jit
    def kernel(a: floats(16, 128), starts: ints(8), out: floats(8, 2, 16)):
        with T.ClusterKernel(8, cluster_dims=4) as block:
            tile, row = T.alloc_shared(16, "float32"), T.alloc_var("int32", init=3)
            column = starts[block] * 16
            for k in T.serial(2):
                T.copy_cluster(a[row + block, column], tile, cluster_mask=mask)
                T.copy(tile, out[block, k, :])
                row += 2

    starts = np.arange(8, dtype="i4")[::-1].copy()
    mode.run(kernel, a := count(16, 128, dtype="f4"), starts, out := zeros(8, 2, 16))
    named = [block // 4 * 4 + (mask == 0b0110) if mask >> block % 4 & 1 else block for block in range(8)]
    same(out, [a.reshape(16, 8, 16)[[3 + block, 5 + block], starts[block]] for block in named])


STAGES, STEPS = 2, 5


def multicasting(releases_both=True):
    """Two blocks multiply their own rows by the same columns, which the first loads for both."""

    @jit
    def kernel(a: halves(256, 32 * STEPS), b: halves(32 * STEPS, 64), c: floats(256, 64)):
        with T.ClusterKernel(4, threads=256, cluster_dims=2) as block:
            left, right = T.alloc_shared((STAGES, 64, 32), "float16"), T.alloc_shared((STAGES, 32, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            full = T.alloc_barrier([128] * STAGES)
            empty = T.alloc_cluster_barrier([256 if releases_both else 128] * STAGES)
            with T.ws(1):
                for k in T.serial(STEPS):
                    stage = k % STAGES
                    T.barrier_wait(empty[stage], k // STAGES % 2 ^ 1)
                    T.tma_copy(a[block * 64, k * 32], left[stage, :, :], barrier=full[stage])
                    T.tma_copy(b[k * 32, 0], right[stage, :, :], barrier=full[stage], cluster_mask=0b11)
                    T.barrier_arrive(full[stage])
            with T.ws(0):
                T.clear(total)
                for k in T.serial(STEPS):
                    T.barrier_wait(full[k % STAGES], k // STAGES % 2)
                    T.gemm(left[k % STAGES, :, :], right[k % STAGES, :, :], total)
                    for rank in (0, 1) if releases_both else (None,):
                        T.mbarrier_arrive(empty[k % STAGES], rank)
                T.copy(total, c[block * 64, 0])

    return kernel


@on_hopper
def test_a_ring_is_filled_by_multicast(mode):
    a, b = small(256, 32 * STEPS), small(32 * STEPS, 64)
    mode.run(multicasting(), a.astype("f2"), b.astype("f2"), c := zeros(256, 64))
    same(c, a @ b)


def test_its_result_leaves_through_tma():
    assert "tma_store" in multicasting().compile().get_kernel_source(arch="sm_90a")


def test_the_simulator_finds_a_multicast_into_a_tile_in_use():
    with pytest.raises(ExecutionError, match=r"race on shared memory in block 1: this TMA load of right.*rank 0"):
        SIMULATOR.run(multicasting(False), np.ones((256, 160), "f2"), np.ones((160, 64), "f2"), zeros(256, 64))


@jit
def split_along_k(a: halves(128, 512), b: halves(512, 64), c: floats(128, 64)):
    with T.ClusterKernel(2, 2, cluster_dims=(1, 2)) as (row, part):
        left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
        total, parts = T.alloc_fragment((64, 64), "float32"), T.alloc_shared((2, 64, 64), "float32")
        landed = T.alloc_cluster_barrier(1)
        T.clear(total)
        T.cluster_sync()
        for k in T.Pipelined(4, num_stages=2):
            T.copy(a[row * 64, (part * 4 + k) * 64], left)
            T.copy(b[(part * 4 + k) * 64, 0], right)
            T.gemm(left, right, total)
        T.copy(total, parts[part, :, :])
        T.cluster_sync()
        if part == 1:
            T.copy_cluster(parts[1, :, :], parts[1, :, :], dst_block=0, remote_barrier=landed)
        else:
            T.mbarrier_wait_parity(landed, 0)
            for i, j in T.Parallel(64, 64):
                c[row * 64 + i, j] = parts[0, i, j] + parts[1, i, j]


@on_hopper
def test_partial_sums_meet_in_one_block(mode):
    a, b = small(128, 512), small(512, 64)
    mode.run(split_along_k, a.astype("f2"), b.astype("f2"), c := zeros(128, 64))
    same(c, a @ b)


def test_an_exchange_after_the_loads_keeps_the_producer():
    assert "tma_load" in split_along_k.compile().get_kernel_source(arch="sm_90a")


def test_the_first_release_with_clusters_gets_no_relaxed_arrival():
    kernel, hopper = passing_round("float32", 32, "cluster").compile(), architecture("sm_90a")
    for arch, is_relaxed in ((hopper, True), (hopper.limited_to((11, 8)), False)):
        assert find(kernels(lowered(kernel, arch)), ClusterArrive)[0].relaxed == is_relaxed
    with pytest.raises(ProgramError, match=r"(?s)remote arrivals.*CUDA 12\.0"):
        lowered(passing_round("float32", 32, "mbarrier").compile(), hopper.limited_to((11, 8)))


@pytest.mark.parametrize(("signal", "own", "added"), [("cluster", 2, 1), ("mbarrier", 1, 2), ("none", 1, 2)])
def test_a_closing_barrier_is_added_only_if_none_follows_the_last_exchange(signal, own, added):
    kernel = passing_round("float32", 32, signal).compile()
    assert len(find(kernels(lowered(kernel, architecture("sm_90a"))), ClusterArrive)) == own + added


@on_hopper
def test_senders_may_arrive_and_leave_without_waiting(mode):
    @jit
    def kernel(a: floats(4, 128), out: floats(4, 128)):
        with T.ClusterKernel(4, cluster_dims=4) as block:
            own, gathered = T.alloc_shared(128, "float32"), T.alloc_shared((4, 128), "float32")
            T.copy(a[block, :], own)
            T.copy_cluster(own, gathered[block, :], dst_block=0)
            T.cluster_arrive()
            if block == 0:
                T.cluster_wait()
                T.copy(gathered, out)

    mode.run(kernel, a := count(4, 128, dtype="f4"), out := zeros(4, 128))
    same(out, a)


@on_hopper
@pytest.mark.parametrize("leaving", [0, 1])
def test_a_block_that_returns_stays_while_it_can_be_reached(mode, leaving):
    @jit
    def kernel(a: floats(2, 128), out: floats(128)):
        with T.ClusterKernel(2, cluster_dims=2) as block:
            own, other = T.alloc_shared(128, "float32"), T.alloc_shared(128, "float32")
            landed, free = T.alloc_cluster_barrier(1), T.alloc_cluster_barrier(128)
            if block == leaving:
                T.copy(a[block, :], own)
                T.copy_cluster(own, other, dst_block=1 - block, remote_barrier=landed)
                T.thread_return()
            T.mbarrier_wait_parity(landed, 0)
            T.copy(other, out)
            T.mbarrier_arrive(free, leaving)

    mode.run(kernel, a := count(2, 128, dtype="f4"), out := zeros(128))
    same(out, a[leaving])


def telling_all(words, also_passes):
    """Each block sends a few words to every block. It may first pass the next one more, on the same signal."""

    @jit
    def kernel(a: floats(4, 4), out: floats(4, 5, words)):
        with T.ClusterKernel(4, cluster_dims=4) as block:
            own, gathered = T.alloc_shared(words, "float32"), T.alloc_shared((5, words), "float32")
            landed = T.alloc_cluster_barrier(4)
            T.copy(a[block, :words], own)
            if also_passes:
                T.copy_cluster(own, gathered[4, :], dst_block=(block + 1) % 4)
            else:
                T.copy(a[(block + 3) % 4, :words], gathered[4, :])
            for rank in T.serial(4):
                T.copy_cluster(own, gathered[block, :], dst_block=rank, remote_barrier=landed)
            T.mbarrier_wait_parity(landed, 0)
            T.copy(gathered, out[block, :, :])

    return kernel


@on_hopper
@pytest.mark.parametrize(("words", "also_passes"), [(1, False), (2, False), (3, False), (4, False), (2, True)])
def test_a_few_words_bring_their_own_arrival(mode, words, also_passes):
    mode.run(telling_all(words, also_passes), a := count(4, 4, dtype="f4"), out := zeros(4, 5, words))
    same(out, [[*a[:, :words], a[block - 1, :words]] for block in range(4)])


@pytest.mark.parametrize(("release", "also_passes"), [((13, 0), False), ((12, 0), False), ((13, 0), True)])
def test_words_go_without_a_fence_if_their_arrival_vouches_for_no_more(release, also_passes):
    program = lowered(telling_all(2, also_passes).compile(), architecture("sm_90a").limited_to(release))
    (send,) = find(kernels(program), RemoteSend)
    assert send.publishes == (also_passes or release == (12, 0))


def test_a_target_without_clusters_refuses_them():
    with pytest.raises(ProgramError, match="needs thread block clusters, which this build for sm_80 lacks"):
        split_along_k.compile().get_kernel_source(arch="sm_80")


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda a, tile, own: T.copy_cluster(tile, tile, dst_block=2), "has 2 blocks, and none of rank 2"),
        (lambda a, tile, own: T.copy_cluster(a[0], tile, cluster_mask=0b101), "but cluster_mask is 0b101"),
        (lambda a, tile, own: T.copy_cluster(a[0], tile, dst_block=1), "copies from shared to shared memory"),
        (lambda a, tile, own: T.copy_cluster(tile, tile, dst_block=1, cluster_mask=3), "but not both"),
        (lambda a, tile, own: T.tma_copy(tile, a[0], cluster_mask=3), "only a load can have a cluster_mask"),
        (lambda a, tile, own: T.copy_cluster(a[own], tile, cluster_mask=3), "depends on `own`"),
    ],
)
def test_a_copy_that_has_no_meaning_is_refused(use, message):
    @jit
    def kernel(a: floats(128)):
        with T.ClusterKernel(2, cluster_dims=2) as block:
            tile, own = T.alloc_shared(32, "float32"), T.alloc_var("int32", init=block * 32)
            use(a, tile, own)

    with pytest.raises(ProgramError, match=message):
        kernel(zeros(128))
