"""Mistakes that the text of a kernel shows, so that they are named without running it. Each has an innocent twin."""

import pytest

import tilewright
import tilewright.language as T

Row, Square = T.Tensor((64,), "float32"), T.Tensor((16, 16), "float16")
NO_RACE_CHECK = {tilewright.PassConfigKey.TL_DISABLE_DATA_RACE_CHECK: True}


@pytest.mark.parametrize("cure", ["clear", "clear_accum", "branch"])
def test_an_accumulator_that_nothing_wrote(warned, cure):
    def make(cure):
        @T.prim_func
        def kernel(a: Square, c: Square):
            with T.Kernel(1):
                tile, total = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
                if cure == "clear":
                    T.clear(total)
                for k in T.Pipelined(4, num_stages=2):
                    T.copy(a, tile)
                    if cure == "branch" and k == 0:
                        T.clear(total)
                    T.gemm(tile, tile, total, clear_accum=cure == "clear_accum" and k == 0)  # here
                T.copy(total, c)

        return tilewright.compile(kernel)

    make(cure)
    with warned("reads total, which nothing has written yet.*fill or clear total"):
        make(None)


def test_a_shared_tile_that_only_a_later_line_writes(warned):
    def make(guarded):
        @T.prim_func
        def kernel(x: Row, y: Row):
            with T.Kernel(1):
                previous = T.alloc_shared((16,), "float32")
                for k in T.serial(4):
                    for i in T.Parallel(16):
                        y[k * 16 + i] = previous[i] if not guarded or k > 0 else 0  # here
                    T.copy(x[k * 16], previous)

        return tilewright.compile(kernel)

    make(guarded=True)
    with warned("reads previous, which nothing has written yet"):
        make(guarded=False)


def test_iterations_that_update_one_element(warned):
    def make(allocate, **options):
        @T.prim_func
        def kernel(x: Row, y: Row):
            with T.Kernel(1):
                sums = allocate((8,), "float32")
                T.clear(sums)
                for i, j in T.Parallel(8, 8):
                    row = 7 - i
                    sums[row] += x[i * 8 + j]  # here
                T.copy(sums, y[0:8])

        return tilewright.compile(kernel, **options)

    make(T.alloc_fragment)
    make(T.alloc_shared, pass_configs=NO_RACE_CHECK)
    with warned("race in a parallel loop: every j updates the same element of sums.*T.atomic_add"):
        make(T.alloc_shared)


@pytest.mark.parametrize("twin", ["guarded", "same value", "gathered"])
def test_iterations_that_store_to_one_element(warned, twin):
    def make(twin):
        @T.prim_func
        def kernel(x: Row, y: Row):
            with T.Kernel(1):
                for i, j in T.Parallel(8, 8):
                    place = T.cast(x[j], "int32") if twin == "gathered" else i
                    if twin != "guarded" or j == i:
                        y[place] = x[i if twin == "same value" else i * 8 + j]  # here

        return tilewright.compile(kernel)

    make(twin)
    with warned("race in a parallel loop: every j stores to the same element of y"):
        make(None)


@pytest.mark.parametrize("twin", ["own part", "guarded", "same values", "looked up"])
def test_blocks_that_store_one_tile(warned, twin):
    def make(twin):
        @T.prim_func
        def kernel(x: Row, y: Row, starts: T.Tensor((2,), "int32")):
            with T.Kernel(2, 2) as (bx, by):
                tile = T.alloc_fragment((16,), "float32")
                T.copy(x[by * 32 + (0 if twin == "same values" else bx * 16)], tile)
                start = {"own part": bx * 16, "looked up": starts[bx]}.get(twin, 0)
                if twin != "guarded" or bx == 0:
                    T.copy(tile, y[by * 32 + start])  # here

        return tilewright.compile(kernel)

    make(twin)
    with warned("race between blocks: every bx stores to the same elements of y"):
        make(None)


def test_blocks_that_update_one_element(warned):
    def make(blocks):
        @T.prim_func
        def kernel(x: Row, y: Row):
            with T.Kernel(blocks) as block:
                for i in T.Parallel(32):
                    y[i] += x[block * 32 + i]  # here

        return tilewright.compile(kernel)

    make(1)
    with warned("race between blocks: every block updates the same elements of y.*atomics"):
        make(2)


@pytest.mark.parametrize("kind", ["branch", "loop"])
def test_a_barrier_under_divergent_control(warned, kind):
    def make(divisor):
        @T.macro
        def meet():
            T.sync_threads()  # here

        @T.prim_func
        def kernel(x: Row):
            with T.Kernel(1, threads=64):
                thread = T.get_thread_binding()
                if kind == "loop":
                    for _ in T.serial(1 + thread // divisor % 2):
                        meet()
                elif thread // divisor % 2 == 0:
                    meet()

        return tilewright.compile(kernel)

    make(64)
    with warned("barrier is under control that differs between threads, such as threads 0 and 4"):
        make(4)


@pytest.mark.parametrize(("shift", "worst"), [(1, 32), (-1, -1)])
def test_an_index_that_leaves_a_shared_buffer(warned, shift, worst):
    def make(guarded):
        @T.prim_func
        def kernel(x: Row, y: Row):
            with T.Kernel(1):
                tile = T.alloc_shared((32,), "float32")
                T.copy(x[0], tile)
                for i in T.Parallel(32):
                    y[i] = tile[i + shift] if not guarded or 0 <= i + shift < 32 else 0  # here

        return tilewright.compile(kernel)

    make(guarded=True)
    with warned(rf"index 0 of tile reaches {worst}, but this shared buffer has shape \[32\]"):
        make(guarded=False)


def test_a_barrier_for_a_range_of_threads_that_is_no_role(warned):
    def make(copies):
        @T.prim_func
        def kernel(x: Row, y: Row):
            with T.Kernel(1, threads=128):
                if T.get_thread_binding() < 64:
                    if copies:
                        T.copy(x, y)
                    T.sync_threads()  # here

        return tilewright.compile(kernel)

    make(copies=True)
    with warned("control that differs between threads, so it waits only for threads 0 to 63"):
        make(copies=False)


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        (4, "a multiple of the cluster's, which is 4, but is 6"),
        ((3, 2), "along y"),
        (9, "1 to 8 blocks"),
        (0, "1 to 8"),
    ],
)
def test_clusters_that_do_not_fit_the_grid(refused, dims, message):
    with refused(message):

        @T.prim_func
        def kernel(x: Row):
            with T.ClusterKernel(6, cluster_dims=dims) as block:  # here
                x[block] = 0


def test_a_grid_barrier_among_clusters(refused):
    @T.prim_func
    def kernel(x: Row):
        with T.ClusterKernel(6, cluster_dims=2) as block:
            x[block] = 0
            T.sync_grid()  # here

    with refused("a kernel with clusters cannot call T.sync_grid"):
        tilewright.compile(kernel)


def test_a_reducer_that_two_roles_add_into(refused):
    @T.prim_func
    def kernel(x: Row, y: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=256):
            total = T.alloc_reducer((1,), "float32", op="sum")
            T.clear(total)
            with T.ws(0):
                for i in T.Parallel(32):
                    total[0] += x[i]
            with T.ws(1):
                for i in T.Parallel(32):
                    total[0] += x[32 + i]
            T.finalize_reducer(total)  # here
            with T.ws(0):
                T.copy(total, y)

    with refused("separate ranges of threads add into total"):
        tilewright.compile(kernel)
