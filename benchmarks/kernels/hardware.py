"""GEMMs that ask by name for Hopper's clusters, warp roles, single `wgmma`s and sparse tensor cores."""

import tilewright
import tilewright.language as T


@tilewright.jit
def cluster_gemm(m, n, k, block_m, block_n, block_k, stages, threads, dtype="bfloat16"):
    """A @ B.T, scheduled by hand. The first of each two blocks loads the rows of B for both."""
    steps, producers = T.ceildiv(k, block_k), 128

    @T.prim_func
    def main(A: T.Tensor((m, k), dtype), B: T.Tensor((n, k), dtype), C: T.Tensor((m, n), dtype)):
        grid = T.ceildiv(m, block_m), T.ceildiv(n, block_n)
        with T.ClusterKernel(*grid, threads=threads + producers, cluster_dims=(2, 1, 1)) as (row, column):
            a, b = T.alloc_shared((stages, block_m, block_k), dtype), T.alloc_shared((stages, block_n, block_k), dtype)
            total = T.alloc_fragment((block_m, block_n), "float32")
            full = T.alloc_barrier([producers] * stages)
            empty = T.alloc_cluster_barrier([2 * threads // 32] * stages)
            thread = T.get_thread_binding()
            T.cluster_sync()
            if thread >= threads:
                for step in T.serial(steps):
                    stage = step % stages
                    T.barrier_wait(empty[stage], step // stages % 2 ^ 1)
                    top, left, first = row * block_m, column * block_n, step * block_k
                    T.tma_copy(A[top : top + block_m, first : first + block_k], a[stage, :, :], barrier=full[stage])
                    T.tma_copy(
                        B[left : left + block_n, first : first + block_k],
                        b[stage, :, :],
                        barrier=full[stage],
                        cluster_mask=0b11,
                    )
                    T.barrier_arrive(full[stage])
            else:
                T.clear(total)
                for step in T.serial(steps):
                    stage = step % stages
                    T.barrier_wait(full[stage], step // stages % 2)
                    T.gemm(a[stage, :, :], b[stage, :, :], total, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
                    if thread % 32 < 2:
                        T.mbarrier_arrive(empty[stage], thread % 32)
                T.copy(total, C[row * block_m, column * block_n])
            T.cluster_sync()

    return main


@tilewright.jit
def sparse_gemm(m, n, k, block_m, block_n, block_k, stages, threads, dtype="bfloat16"):
    """A @ B.T, where A holds two of each four elements, and E says which."""

    @T.prim_func
    def main(
        A: T.Tensor((m, k // 2), dtype),
        E: T.Tensor((m, k // 16), "int16"),
        B: T.Tensor((n, k), dtype),
        C: T.Tensor((m, n), dtype),
    ):
        with T.Kernel(T.ceildiv(n, block_n), T.ceildiv(m, block_m), threads=threads) as (column, row):
            a, b = T.alloc_shared((block_m, block_k // 2), dtype), T.alloc_shared((block_n, block_k), dtype)
            e, total = (
                T.alloc_shared((block_m, block_k // 16), "int16"),
                T.alloc_fragment((block_m, block_n), "float32"),
            )
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, block_k), num_stages=stages):
                T.copy(A[row * block_m, step * block_k // 2], a)
                T.copy(E[row * block_m, step * block_k // 16], e)
                T.copy(B[column * block_n, step * block_k], b)
                T.gemm_sp(a, e, b, total, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
            T.copy(total, C[row * block_m, column * block_n])

    return main


@tilewright.jit
def declared_gemm(m, n, k, block_m, block_n, block_k, stages, threads, dtype="bfloat16"):
    """Written straight through, with a schedule that gives the loads to a warp of their own."""
    sync, warps = T.WSSync, 4 + threads // 32
    roles = [
        T.WSRole("load", warps_lo=0, warps_hi=1, max_nreg=24),
        T.WSRole("math", warps_lo=4, warps_hi=warps, max_nreg=240),
    ]
    load = [sync.producer_acquire("tiles"), "a", "b", sync.producer_commit("tiles")]
    math = [sync.consumer_wait("tiles"), "product", sync.consumer_release("tiles")]
    scopes = [
        T.WSScope("k", {"load": load, "math": math}),
        T.WSScope(T.WSScope.ROOT, {"load": ["k"], "math": ["clear", "k", "store"]}),
    ]

    @T.prim_func
    def main(a: T.Tensor((m, k), dtype), b: T.Tensor((n, k), dtype), c: T.Tensor((m, n), dtype)):
        with T.Kernel(T.ceildiv(n, block_n), T.ceildiv(m, block_m), threads=threads) as (bx, by):
            left, right = T.alloc_shared((block_m, block_k), dtype), T.alloc_shared((block_n, block_k), dtype)
            total = T.alloc_fragment((block_m, block_n), "float32")
            T.annotate_ws_schedule(T.WSSchedule(warps, roles, [T.WSPipeline("tiles", [left, right], stages)], scopes))
            T.fill(total, 0, annotations={T.WSID: "clear"})
            for step in T.serial(T.ceildiv(k, block_k), annotations={T.WSID: "k"}):
                T.copy(a[by * block_m, step * block_k], left, annotations={T.WSID: "a"})
                T.copy(b[bx * block_n, step * block_k], right, annotations={T.WSID: "b"})
                T.gemm(left, right, total, transpose_B=True, annotations={T.WSID: "product"})
            T.copy(total, c[by * block_m, bx * block_n], annotations={T.WSID: "store"})

    return main


@tilewright.jit
def emitted_gemm(m, n, k, block_m, block_n, block_k, stages, threads, dtype="bfloat16"):
    """Single `wgmma` instructions in a pipelined loop."""
    warps, swizzled = threads // 32, tilewright.layout.make_swizzled_layout
    emitter = T.WGMMATensorCoreIntrinEmitter(
        dtype, dtype, "float32", False, True, warps, 1, block_m // warps, block_n, block_k
    )

    @T.prim_func
    def main(a: T.Tensor((m, k), dtype), b: T.Tensor((n, k), dtype), c: T.Tensor((m, n), dtype)):
        with T.Kernel(T.ceildiv(n, block_n), T.ceildiv(m, block_m), threads=threads) as (bx, by):
            left, right = T.alloc_shared((block_m, block_k), dtype), T.alloc_shared((block_n, block_k), dtype)
            total = T.alloc_fragment((block_m, block_n), "float32")
            emitter._assign_a_shared_layout(swizzled(left))
            emitter._assign_b_shared_layout(swizzled(right))
            T.annotate_layout(
                {left: swizzled(left), right: swizzled(right), total: emitter.make_mma_store_layout(total)}
            )
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, block_k), num_stages=stages):
                T.copy(a[by * block_m, step * block_k], left)
                T.copy(b[bx * block_n, step * block_k], right)
                emitter.wgmma(left[:, :], right[:, :], total[:, :])
            T.copy(total, c[by * block_m, bx * block_n])

    return main
