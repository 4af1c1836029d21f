"""The kernel language: `import tilewright.language as T`."""

import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING

from tilewright._collector import collector_paused as _collector_paused

with _collector_paused():
    from tilewright.language import dtypes
    from tilewright.language import unsupported as _unsupported
    from tilewright.language.buffers import declarations
    from tilewright.language.buffers.declarations import (
        FragmentBuffer,
        LocalBuffer,
        Ref,
        SharedBuffer,
        StridedTensor,
        Tensor,
        const,
        dynamic,
        empty,
        make_tensor,
        make_tensor_from_addr,
    )
    from tilewright.language.buffers.layouts import (
        Fragment,
        Layout,
        PartialFragment,
        annotate_layout,
        annotate_safe_value,
    )
    from tilewright.language.buffers.memory import (
        alloc_barrier,
        alloc_buffer,
        alloc_fragment,
        alloc_global,
        alloc_local,
        alloc_reducer,
        alloc_shared,
        alloc_var,
        index_to_coordinates,
        reshape,
        view,
    )
    from tilewright.language.buffers.pointers import (
        annotate_host_mapped_buffers,
        annotate_restrict_buffers,
        handle_add_byte_offset,
        isnullptr,
    )
    from tilewright.language.control.branches import And, Else, If, Not, Or, Select, Then, if_then_else
    from tilewright.language.control.debugging import assume, breakpoint, device_assert, print
    from tilewright.language.control.launches import (
        ClusterKernel,
        Kernel,
        get_block_binding,
        get_block_bindings,
        get_block_extent,
        get_block_extents,
        get_lane_idx,
        get_thread_binding,
        get_thread_bindings,
        get_thread_extent,
        get_thread_extents,
        get_warp_group_idx,
        get_warp_idx,
        thread_binding,
        thread_return,
        use_swizzle,
        ws,
    )
    from tilewright.language.control.loops import (
        Parallel,
        Persistent,
        Pipelined,
        continue_loop,
        grid,
        loop_break,
        parallel,
        serial,
        unroll,
        vectorized,
    )
    from tilewright.language.control.schedulers import BaseTileScheduler, PersistentTileScheduler
    from tilewright.language.dtypes import (
        bfloat16,
        bfloat16x2,
        bool,
        double,
        dtype,
        float,
        float4_e2m1fn,
        float8_e4m3,
        float8_e4m3fn,
        float8_e5m2,
        float8_e8m0fnu,
        float16,
        float16x2,
        float32,
        float32x2,
        float64,
        half,
        handle,
        int,
        int4,
        int8,
        int16,
        int32,
        int64,
        is_float4,
        long,
        ptr,
        short,
        tfloat32,
        uint,
        uint4,
        uint8,
        uint16,
        uint32,
        uint64,
    )
    from tilewright.language.entry.programs import macro, meta_class, prim_func
    from tilewright.language.hardware.clusters import (
        alloc_cluster_barrier,
        block_rank_in_cluster,
        cluster_arrive,
        cluster_arrive_relaxed,
        cluster_sync,
        cluster_wait,
        copy_cluster,
        get_cluster_dims,
        get_cluster_extent,
        get_cluster_extents,
        get_cluster_id,
        get_cluster_ids,
        get_cluster_size,
    )
    from tilewright.language.hardware.descriptors import create_tma_descriptor, tma_load
    from tilewright.language.hardware.emitters.ladder import TensorCoreIntrinEmitterWithLadderTransform
    from tilewright.language.hardware.emitters.sparse import SparseTensorCoreIntrinEmitter
    from tilewright.language.hardware.emitters.warpgroups import (
        WGMMATensorCoreIntrinEmitter,
        WGSparseTensorCoreIntrinEmitter,
    )
    from tilewright.language.hardware.emitters.warps import TensorCoreIntrinEmitter
    from tilewright.language.hardware.lane_maps import (
        get_ldmatrix_offset,
        get_mma_micro_size,
        get_swizzle_layout,
        mma_store_index_map,
    )
    from tilewright.language.hardware.matrix_descriptors import (
        WGMMADescriptorParams,
        alloc_descriptor,
        alloc_wgmma_desc,
        compute_gmma_descriptor,
        increase_descriptor_offset,
        initialize_wgmma_descriptor,
    )
    from tilewright.language.hardware.mma import mma_fill, mma_store, ptx_ldmatrix, ptx_mma, ptx_mma_sm70, ptx_mma_sp
    from tilewright.language.hardware.wgmma import ptx_wgmma_rs, ptx_wgmma_sp_rs, ptx_wgmma_sp_ss, ptx_wgmma_ss
    from tilewright.language.keywords import WSID
    from tilewright.language.options import PassConfigKey, annotate_compile_flags, annotate_pass_configs
    from tilewright.language.prim_funcs import PrimFunc, func_attr
    from tilewright.language.schedules.declarations import (
        WSInstr,
        WSOpRef,
        WSPipeline,
        WSRole,
        WSSchedule,
        WSScope,
        WSSync,
        WSSyncKind,
        annotate_ws_schedule,
        ws_op,
    )
    from tilewright.language.threads import synchronisation
    from tilewright.language.threads.external import (
        access_ptr,
        address_of,
        call_extern,
        evaluate,
        import_source,
        tvm_access_ptr,
        type_annotation,
    )
    from tilewright.language.threads.source_kernels import CUDASourceCodeKernel
    from tilewright.language.threads.synchronisation import (
        async_copy,
        cp_async_barrier_noinc,
        dec_max_nreg,
        fence_proxy_async,
        inc_max_nreg,
        mbarrier_arrive,
        mbarrier_arrive_expect_tx,
        mbarrier_expect_tx,
        mbarrier_wait_parity,
        named_barrier_arrive,
        pdl_sync,
        pdl_trigger,
        ptx_commit_group,
        ptx_cp_async,
        ptx_cp_async_barrier,
        ptx_fence_barrier_init,
        ptx_init_barrier_thread_count,
        ptx_wait_group,
        set_max_nreg,
        sync_grid,
        sync_threads,
        sync_warp,
        tma_copy,
        tma_store_arrive,
        tma_store_wait,
        tvm_storage_sync,
        wait_wgmma,
        warpgroup_arrive,
        warpgroup_commit_batch,
        warpgroup_fence_operand,
        warpgroup_wait,
    )
    from tilewright.language.threads.votes import (
        activemask,
        all_sync,
        any_sync,
        ballot,
        match_all_sync,
        match_any_sync,
        shuffle_elect,
        syncthreads_and,
        syncthreads_count,
        syncthreads_or,
        tvm_warp_activemask,
    )
    from tilewright.language.threads.warps import (
        attr,
        comm_reducer,
        shfl_down,
        shfl_sync,
        shfl_up,
        shfl_xor,
        tvm_thread_allreduce,
        tvm_warp_shuffle,
        tvm_warp_shuffle_down,
        tvm_warp_shuffle_up,
        warp_reduce_bitand,
        warp_reduce_bitor,
        warp_reduce_max,
        warp_reduce_min,
        warp_reduce_sum,
    )
    from tilewright.language.threads.words import (
        __ldg,
        ldg32,
        ldg64,
        ldg128,
        ldg256,
        lds32,
        lds64,
        lds128,
        prefetch_l1,
        prefetch_l2,
        stg32,
        stg64,
        stg128,
        stg256,
        sts32,
        sts64,
        sts128,
    )
    from tilewright.language.tiles.atomics import (
        atomic_add,
        atomic_addx2,
        atomic_addx4,
        atomic_load,
        atomic_max,
        atomic_min,
        atomic_mul,
        atomic_or,
        atomic_store,
    )
    from tilewright.language.tiles.copies import clear, copy, fill, im2col, transpose
    from tilewright.language.tiles.products import GemmWarpPolicy, dp4a, gemm, gemm_sp, wgmma_gemm, wgmma_gemm_sp
    from tilewright.language.tiles.reductions import (
        all_of,
        any_of,
        cummax,
        cumsum,
        finalize_reducer,
        reduce,
        reduce_absmax,
        reduce_abssum,
        reduce_bitand,
        reduce_bitor,
        reduce_bitxor,
        reduce_max,
        reduce_min,
        reduce_sum,
        reducer_init,
        reducer_update,
    )
    from tilewright.language.tiles.scaled_products import gemm_blockscaled
    from tilewright.language.values import scalars
    from tilewright.language.values.functions import (
        Cast,
        __ffs,
        __fns,
        abs,
        acos,
        acosh,
        align_up,
        asin,
        asinh,
        atan,
        atan2,
        atanh,
        bitwise_and,
        bitwise_not,
        bitwise_or,
        bitwise_xor,
        cast,
        ceil,
        ceildiv,
        clamp,
        clamp_symmetric,
        clz,
        copysign,
        cos,
        cosh,
        erf,
        exp,
        exp2,
        exp10,
        expm1,
        floor,
        floordiv,
        floormod,
        fma,
        fmod,
        hypot,
        infinity,
        isfinite,
        isinf,
        isnan,
        ldexp,
        log,
        log1p,
        log2,
        log10,
        max,
        max_value,
        min,
        min_value,
        nextafter,
        popcount,
        pow,
        reinterpret,
        round,
        rsqrt,
        shift_left,
        shift_right,
        sigmoid,
        sin,
        sinh,
        sqrt,
        tan,
        tanh,
        trunc,
        truncdiv,
        truncmod,
    )
    from tilewright.language.values.lanes import (
        Broadcast,
        Ramp,
        Shuffle,
        extract_lane,
        fma2,
        vectorcombine,
        vectorhigh,
        vectorlow,
    )
    from tilewright.language.values.precision import (
        __cos,
        __exp,
        __exp10,
        __log,
        __log2,
        __log10,
        __sin,
        __tan,
        fast_rcp,
        ieee_add,
        ieee_fdiv,
        ieee_fmaf,
        ieee_frcp,
        ieee_frsqrt,
        ieee_fsqrt,
        ieee_mul,
        ieee_sub,
    )
    from tilewright.language.values.randomness import rng_init, rng_rand, rng_rand_float
    from tilewright.language.values.spellings import EQ, GE, GT, LE, LT, NE, Add, Div, Mul, Sub, likely
    from tilewright.language.values.vectors import abs2, add2, max2, min2, mul2, sub2
    from tilewright.layout import make_swizzled_layout as _make_swizzled_layout

# Other spellings.
DataType = dtype
Buffer = Tensor
Serial = serial
Unroll = unroll
Vectorized = vectorized
symbolic = dynamic
cdiv = ceildiv
c2d_im2col = im2col
gemm_v1 = gemm
nearbyint = round
barrier_arrive = mbarrier_arrive
ptx_arrive_barrier = ptx_arrive_cluster_barrier = mbarrier_arrive
ptx_arrive_barrier_expect_tx = mbarrier_arrive_expect_tx
wgmma_mma = wgmma_gemm
barrier_wait = mbarrier_wait_parity
ballot_sync = ballot
match_buffer = make_tensor
FloorDiv = floordiv
FloorMod = floormod
Min = min
Max = max
fabs = abs
fmul = ieee_mul
get_warp_idx_sync = get_warp_idx
call_pure_extern = call_extern
PrimExpr = scalars.Scalar
Mod = truncmod
IntImm = FloatImm = Cast
Var = SizeVar = declarations.symbol
ramp = Ramp
broadcast = Broadcast
boolean = bool
break_loop = loop_break
inline = macro
WarpSpecialize = ws
prefetchu_l1 = prefetch_l1
get_tvm_dtype = dtype
make_mma_swizzle_layout = _make_swizzled_layout
is_float4_e2m1fn = is_float4

# Hints that change nothing.
tvm_thread_invariant = ignore_loop_partition = likely
annotate_ws_pipeline_depth = synchronisation.placement_hint
no_set_max_nreg = synchronisation.register_hint
disable_warp_group_reg_alloc = synchronisation.register_hint
annotate_producer_reg_dealloc = synchronisation.register_hint
annotate_consumer_reg_alloc = synchronisation.register_hint
annotate_l2_hit_ratio = synchronisation.placement_hint
annotate_min_blocks_per_sm = synchronisation.placement_hint

# fmt: off
__all__ = [  # noqa: RUF022
    "Add", "And", "BaseTileScheduler", "Broadcast", "Buffer", "CUDASourceCodeKernel", "Cast", "ClusterKernel",
    "DataType", "Div", "EQ", "Else", "FloatImm", "FloorDiv", "FloorMod", "Fragment", "FragmentBuffer", "GE", "GT",
    "GemmWarpPolicy", "If", "IntImm", "Kernel", "LE", "LT", "Layout", "LocalBuffer", "Max", "Min", "Mod", "Mul", "NE",
    "Not", "Or", "Parallel", "PartialFragment", "PassConfigKey", "Persistent", "PersistentTileScheduler", "Pipelined",
    "PrimExpr", "PrimFunc", "Ramp", "Ref", "Select", "Serial", "SharedBuffer", "Shuffle", "SizeVar",
    "SparseTensorCoreIntrinEmitter", "StridedTensor", "Sub", "Tensor", "TensorCoreIntrinEmitter",
    "TensorCoreIntrinEmitterWithLadderTransform", "Then", "Unroll", "Var", "Vectorized", "WGMMADescriptorParams",
    "WGMMATensorCoreIntrinEmitter", "WGSparseTensorCoreIntrinEmitter", "WSID", "WSInstr", "WSOpRef", "WSPipeline",
    "WSRole", "WSSchedule", "WSScope", "WSSync", "WSSyncKind", "WarpSpecialize", "__cos", "__exp", "__exp10", "__ffs",
    "__fns", "__ldg", "__log", "__log10", "__log2", "__sin", "__tan", "abs", "abs2", "access_ptr", "acos", "acosh",
    "activemask", "add2", "address_of", "align_up", "all_of", "all_sync", "alloc_barrier", "alloc_buffer",
    "alloc_cluster_barrier", "alloc_descriptor", "alloc_fragment", "alloc_global", "alloc_local", "alloc_reducer",
    "alloc_shared", "alloc_var", "alloc_wgmma_desc", "annotate_compile_flags", "annotate_consumer_reg_alloc",
    "annotate_host_mapped_buffers", "annotate_l2_hit_ratio", "annotate_layout", "annotate_min_blocks_per_sm",
    "annotate_pass_configs", "annotate_producer_reg_dealloc", "annotate_restrict_buffers", "annotate_safe_value",
    "annotate_ws_pipeline_depth", "annotate_ws_schedule", "any_of", "any_sync", "asin", "asinh", "assume", "async_copy",
    "atan", "atan2", "atanh", "atomic_add", "atomic_addx2", "atomic_addx4", "atomic_load", "atomic_max", "atomic_min",
    "atomic_mul", "atomic_or", "atomic_store", "attr", "ballot", "ballot_sync", "barrier_arrive", "barrier_wait",
    "bfloat16", "bfloat16x2", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "block_rank_in_cluster",
    "bool", "boolean", "break_loop", "breakpoint", "broadcast", "c2d_im2col", "call_extern", "call_pure_extern", "cast",
    "cdiv", "ceil", "ceildiv", "clamp", "clamp_symmetric", "clear", "cluster_arrive", "cluster_arrive_relaxed",
    "cluster_sync", "cluster_wait", "clz", "comm_reducer", "compute_gmma_descriptor", "const", "continue_loop", "copy",
    "copy_cluster", "copysign", "cos", "cosh", "cp_async_barrier_noinc", "create_tma_descriptor", "cummax", "cumsum",
    "dec_max_nreg", "device_assert", "disable_warp_group_reg_alloc", "double", "dp4a", "dtype", "dtypes", "dynamic",
    "empty", "erf", "evaluate", "exp", "exp10", "exp2", "expm1", "extract_lane", "fabs", "fast_rcp",
    "fence_proxy_async", "fill", "finalize_reducer", "float", "float16", "float16x2", "float32", "float32x2",
    "float4_e2m1fn", "float64", "float8_e4m3", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "floor", "floordiv",
    "floormod", "fma", "fma2", "fmod", "fmul", "func_attr", "gemm", "gemm_blockscaled", "gemm_sp", "gemm_v1",
    "get_block_binding", "get_block_bindings", "get_block_extent", "get_block_extents", "get_cluster_dims",
    "get_cluster_extent", "get_cluster_extents", "get_cluster_id", "get_cluster_ids", "get_cluster_size",
    "get_lane_idx", "get_ldmatrix_offset", "get_mma_micro_size", "get_swizzle_layout", "get_thread_binding",
    "get_thread_bindings", "get_thread_extent", "get_thread_extents", "get_tvm_dtype", "get_warp_group_idx",
    "get_warp_idx", "get_warp_idx_sync", "grid", "half", "handle", "handle_add_byte_offset", "hypot", "ieee_add",
    "ieee_fdiv", "ieee_fmaf", "ieee_frcp", "ieee_frsqrt", "ieee_fsqrt", "ieee_mul", "ieee_sub", "if_then_else",
    "ignore_loop_partition", "im2col", "import_source", "inc_max_nreg", "increase_descriptor_offset",
    "index_to_coordinates", "infinity", "initialize_wgmma_descriptor", "inline", "int", "int16", "int32", "int4",
    "int64", "int8", "is_float4", "is_float4_e2m1fn", "isfinite", "isinf", "isnan", "isnullptr", "ldexp", "ldg128",
    "ldg256", "ldg32", "ldg64", "lds128", "lds32", "lds64", "likely", "log", "log10", "log1p", "log2", "long",
    "loop_break", "macro", "make_mma_swizzle_layout", "make_tensor", "make_tensor_from_addr", "match_all_sync",
    "match_any_sync", "match_buffer", "max", "max2", "max_value", "mbarrier_arrive", "mbarrier_arrive_expect_tx",
    "mbarrier_expect_tx", "mbarrier_wait_parity", "meta_class", "min", "min2", "min_value", "mma_fill", "mma_store",
    "mma_store_index_map", "mul2", "named_barrier_arrive", "nearbyint", "nextafter", "no_set_max_nreg", "parallel",
    "pdl_sync", "pdl_trigger", "popcount", "pow", "prefetch_l1", "prefetch_l2", "prefetchu_l1", "prim_func", "print",
    "ptr", "ptx_arrive_barrier", "ptx_arrive_barrier_expect_tx", "ptx_arrive_cluster_barrier", "ptx_commit_group",
    "ptx_cp_async", "ptx_cp_async_barrier", "ptx_fence_barrier_init", "ptx_init_barrier_thread_count", "ptx_ldmatrix",
    "ptx_mma", "ptx_mma_sm70", "ptx_mma_sp", "ptx_wait_group", "ptx_wgmma_rs", "ptx_wgmma_sp_rs", "ptx_wgmma_sp_ss",
    "ptx_wgmma_ss", "ramp", "reduce", "reduce_absmax", "reduce_abssum", "reduce_bitand", "reduce_bitor",
    "reduce_bitxor", "reduce_max", "reduce_min", "reduce_sum", "reducer_init", "reducer_update", "reinterpret",
    "reshape", "rng_init", "rng_rand", "rng_rand_float", "round", "rsqrt", "serial", "set_max_nreg", "shfl_down",
    "shfl_sync", "shfl_up", "shfl_xor", "shift_left", "shift_right", "short", "shuffle_elect", "sigmoid", "sin", "sinh",
    "sqrt", "stg128", "stg256", "stg32", "stg64", "sts128", "sts32", "sts64", "sub2", "symbolic", "sync_grid",
    "sync_threads", "sync_warp", "syncthreads_and", "syncthreads_count", "syncthreads_or", "tan", "tanh", "tfloat32",
    "thread_binding", "thread_return", "tma_copy", "tma_load", "tma_store_arrive", "tma_store_wait", "transpose",
    "trunc", "truncdiv", "truncmod", "tvm_access_ptr", "tvm_storage_sync", "tvm_thread_allreduce",
    "tvm_thread_invariant", "tvm_warp_activemask", "tvm_warp_shuffle", "tvm_warp_shuffle_down", "tvm_warp_shuffle_up",
    "type_annotation", "uint", "uint16", "uint32", "uint4", "uint64", "uint8", "unroll", "use_swizzle", "vectorcombine",
    "vectorhigh", "vectorized", "vectorlow", "view", "wait_wgmma", "warp_reduce_bitand", "warp_reduce_bitor",
    "warp_reduce_max", "warp_reduce_min", "warp_reduce_sum", "warpgroup_arrive", "warpgroup_commit_batch",
    "warpgroup_fence_operand", "warpgroup_wait", "wgmma_gemm", "wgmma_gemm_sp", "wgmma_mma", "ws", "ws_op",
]
# fmt: on

if not _TYPE_CHECKING:  # editors should still flag a misspelt name

    def __getattr__(name: str) -> "dtype | _unsupported.Submodule":
        if found := dtypes.vector_named(name) or dtypes.foreign_named(name):
            return found
        if (private := "__" + name.partition("__")[2]) in __all__:  # as Python spells `T.__exp` within a class
            return globals()[private]
        if name in _unsupported.SUBMODULES.split():
            return _unsupported.Submodule(name, _sys.modules[__name__])
        raise _unsupported.missing_name(name, __all__)
