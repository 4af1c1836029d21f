"""Kernels, and the indices of their blocks and threads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from tilewright.ir import program
from tilewright.ir.arithmetic import FALSE, ONE, TRUE, ZERO, equal, less, maximum
from tilewright.ir.expr import Expr, Var
from tilewright.ir.statements import Role
from tilewright.language.buffers.layouts import apply_annotations
from tilewright.language.buffers.outgrown import with_room
from tilewright.language.buffers.pools import with_pool
from tilewright.language.buffers.private_fragments import with_private_fragments
from tilewright.language.builder import Builder, OpenKernel, collective, current, error, inside_kernel, without_labels
from tilewright.language.control.branches import only_if
from tilewright.language.control.loops import RunTimeLoop
from tilewright.language.keywords import annotated, to_flag
from tilewright.language.values.scalars import Integer, Scalar, from_extent, from_index, is_scalar, to_index, to_int
from tilewright.nvidia.base import WARP, WARPGROUP
from tilewright.nvidia.cluster import ClusterArrive, ClusterWait
from tilewright.nvidia.escapes import Assert
from tilewright.nvidia.sync import ThreadExit

MOST_THREADS = 1024
LARGEST_CLUSTER = 8


@contextmanager
def Kernel(
    *grid: Integer,
    threads: int | Sequence[int] | None = 128,
    prelude: str | None = None,
    cluster_dims: Any = None,
    is_cpu: bool = False,
    name: str | None = None,
) -> Iterator[Any]:
    """Launches a grid of up to three dimensions, and binds the block's indices: `with T.Kernel(m, n) as (bx, by):`.

    `threads` is a count, or up to three extents. `prelude` is CUDA text that goes before the kernel, and `name` is
    that of the CUDA function.
    """
    builder = current("T.Kernel")
    builder.on_launch()
    if builder.kernel or builder.block.in_parallel:
        raise error("a kernel cannot be launched inside another kernel or a parallel loop")
    if to_flag(is_cpu, "is_cpu"):
        raise error("is_cpu is not supported", "leave it out: any kernel runs on the CPU when given CPU arrays")
    if name is not None and not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise error(f"a kernel's name must be an ASCII identifier, not {name!r}")
    if len(grid) > 3:
        raise error(f"a grid has at most 3 dimensions, not {len(grid)}", "merge two, and split the index with // and %")
    at, extents = builder.at, tuple(to_index(extent, "a grid's extent") for extent in grid or (1,))
    if any(extent.buffers for extent in extents):
        raise error("a grid's extent cannot be read from a tensor", "pass it as a scalar, or as a T.dynamic size")
    blocks = tuple(map(Var.below, builder.take_names(*("bx", "by", "bz")[: len(extents)]), extents))
    shape = _block_shape(builder.block_sizes.get(builder.kernel_count, 128 if threads is None else threads))
    thread = Var.below("tx", math.prod(shape))
    cluster = () if cluster_dims is None else _cluster_shape(builder, cluster_dims, extents)
    preludes = [*builder.prelude, *filter(None, [prelude])]
    builder.kernel = kernel = OpenKernel(extents, blocks, thread, shape, preludes, cluster)
    with builder.nested("kernel", *blocks, thread) as block:
        block.statements += builder.host_assertions
        builder.host_assertions = []
        yield from_index(blocks[0]) if len(blocks) == 1 else tuple(map(from_index, blocks))
    body, layouts = apply_annotations(kernel, with_room(block.body, kernel.layouts))
    if kernel.schedule:
        from tilewright.language.schedules.roles import as_roles

        body, layouts = as_roles(body, layouts, kernel.schedule)
    elif kernel.has_labels:
        body = without_labels(body)
    if kernel.has_cluster_barriers:
        body = (ClusterArrive(relaxed=True, at=at), ClusterWait(at=at), *body)
    builder.kernel, builder.kernel_count = None, builder.kernel_count + 1
    label = f"{builder.name}_kernel" + (f"_{builder.kernel_count - 1}" if builder.kernel_count > 1 else "")
    text = "\n".join(dict.fromkeys(kernel.prelude))
    launch = program.Kernel(
        label, extents, blocks, kernel.threads, thread, body, layouts, text, kernel.band, cluster, name or "", at=at
    )
    for stmt in with_pool(with_private_fragments(launch)):
        builder.emit(stmt)


def ClusterKernel(
    *grid: Integer, threads: Any = 128, cluster_dims: Any = None, prelude: str | None = None, name: str | None = None
) -> Any:
    """`T.Kernel`, launched in clusters of up to eight blocks. `cluster_dims` must divide the grid's extents."""
    return Kernel(*grid, threads=threads, prelude=prelude, cluster_dims=cluster_dims, name=name)


def _cluster_shape(builder: Builder, dims: Any, grid: tuple[Expr, ...]) -> tuple[int, ...]:
    shape = tuple(to_int(extent, "a cluster's extent") for extent in ((dims,) if is_scalar(dims) else dims))
    if len(shape) > 3 or min(shape, default=1) < 1 or math.prod(shape) > LARGEST_CLUSTER:
        raise error(f"a cluster has 1 to {LARGEST_CLUSTER} blocks in up to three dimensions, but cluster_dims={dims}")
    for axis, side, extent in zip("xyz", shape, (*grid, ONE, ONE)):
        rule = f"the grid's extent along {axis} must be a multiple of the cluster's, which is {side}"
        divides = equal(maximum(extent, 0) % side, 0)
        if divides is FALSE:
            raise error(f"{rule}, but is {extent}", f"round it up, as in T.ceildiv(n, {side}) * {side}")
        if divides is not TRUE:
            builder.emit(Assert(divides, rule, at=builder.at))
    return shape if math.prod(shape) > 1 else ()


def _block_shape(threads: Any) -> tuple[int, int, int]:
    extents = [to_int(extent, "the number of threads") for extent in ((threads,) if is_scalar(threads) else threads)]
    if not 1 <= len(extents) <= 3 or min(extents) < 1 or math.prod(extents) > MOST_THREADS:
        raise error(f"a block has 1 to {MOST_THREADS} threads in up to three dimensions, but threads={threads}")
    x, y, z = (*extents, 1, 1)[:3]
    return x, y, z


def _dimension(dim: int) -> int:
    if dim not in (0, 1, 2):
        raise error(f"the dimension must be 0, 1 or 2, not {dim}")
    return dim


def thread_index(kernel: OpenKernel, dim: int) -> Expr:
    return kernel.thread // math.prod(kernel.thread_extents[:dim]) % kernel.thread_extents[dim]


def _kernel(what: str) -> OpenKernel:
    return current(what).in_kernel(what)


def get_thread_binding(dim: int = 0) -> Scalar:
    """The thread's index in its block, along `dim`."""
    return from_index(thread_index(_kernel("a thread's index"), _dimension(dim)))


def get_thread_bindings() -> list[Scalar]:
    """The thread's three indices."""
    return [get_thread_binding(dim) for dim in range(3)]


def get_thread_extent(dim: int = 0) -> int:
    """How many threads the block has along `dim`."""
    return _kernel("a block's extent").thread_extents[_dimension(dim)]


def get_thread_extents() -> list[int]:
    """The block's three extents."""
    return [get_thread_extent(dim) for dim in range(3)]


def get_block_extents() -> list[Integer]:
    """The grid's three extents."""
    return [get_block_extent(dim) for dim in range(3)]


def get_block_extent(dim: int = 0) -> Integer:
    """How many blocks the grid has along `dim`."""
    return from_extent((*_kernel("a grid's extent").grid, ONE, ONE)[_dimension(dim)])


def get_block_binding(dim: int = 0) -> Scalar:
    """The block's index in the grid, along `dim`."""
    return from_index((*_kernel("a block's index").block_indices, ZERO, ZERO)[_dimension(dim)])


def get_block_bindings() -> list[Scalar]:
    """The block's indices, one for each dimension of the grid."""
    return list(map(from_index, _kernel("a block's index").block_indices))


def get_lane_idx(warp_size: int | None = None) -> Scalar:
    """The thread's index in its warp."""
    return from_index(_kernel("a lane's index").thread % (warp_size or WARP))


def get_warp_idx(warp_size: int | None = None) -> Scalar:
    """The warp's index in its block."""
    return from_index(_kernel("a warp's index").thread // (warp_size or WARP))


def get_warp_group_idx(warp_size: int | None = None, warps_per_group: int | None = None) -> Scalar:
    """The index of the thread's group of four warps."""
    return from_index(_kernel("a warp group's index").thread // ((warp_size or WARP) * (warps_per_group or 4)))


class _Binding(RunTimeLoop, Scalar):
    """An index of the launch, which serves as a value and as a loop."""

    def __init__(self, index: Expr, start: Expr, count: Expr) -> None:
        @contextmanager
        def trace(builder: Builder) -> Iterator[Sequence[Scalar]]:
            with only_if(builder, less(index, count)):
                yield [from_index(start + index)]

        RunTimeLoop.__init__(self, trace)
        Scalar.__init__(self, from_index(start + index)._expr)


def thread_binding(
    start: Integer, stop: Integer | None = None, thread: str | None = None, *, annotations: Any = None
) -> Any:
    """A loop whose variable is an index of the enclosing kernel, named as in CUDA: "threadIdx.x", "blockIdx.y"."""
    kernel = _kernel("T.thread_binding")
    annotated(annotations)
    if isinstance(stop, str):
        stop, thread = None, stop
    first, end = (ZERO, to_index(start)) if stop is None else (to_index(start), to_index(stop))
    indices = {f"threadIdx.{axis}": thread_index(kernel, dim) for dim, axis in enumerate("xyz")}
    indices |= {f"blockIdx.{axis}": index for axis, index in zip("xyz", (*kernel.block_indices, ZERO, ZERO))}
    if thread not in indices:
        raise error(f"`thread` must be one of {', '.join(indices)}, not {thread!r}")
    index = indices[thread]
    if (count := end - first).low > index.high + 1:
        raise error(f"the loop has {count} iterations, but the kernel has only {index.high + 1} along {thread}")
    return _Binding(index, first, count)


@contextmanager
def ws(*groups: int) -> Iterator[None]:
    """A block that only these groups of 128 threads run. Its tile operations are divided among them."""
    builder = collective("T.ws")
    numbers = sorted({to_int(group, "a warp group's number") for group in groups})
    threads, at = builder.in_kernel("T.ws").threads, builder.at
    if not numbers or numbers[0] < 0 or numbers[-1] * WARPGROUP >= threads:
        raise error(f"T.ws{groups} does not name warp groups of a block of {threads} threads")
    if numbers != list(range(numbers[0], numbers[-1] + 1)):
        raise error(f"the warp groups of T.ws must be consecutive, not {numbers}")
    with builder.nested("role") as block:
        yield
    builder.emit(Role(range(numbers[0] * WARPGROUP, min((numbers[-1] + 1) * WARPGROUP, threads)), block.body, at=at))


def thread_return() -> None:
    """The calling thread leaves the kernel."""
    builder = inside_kernel("T.thread_return")
    builder.emit(ThreadExit(at=builder.at))


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """A hint to visit the grid in bands of `panel_size` blocks, which helps the L2 cache."""
    orders: dict[str, Literal["row", "column"]] = {"row": "row", "col": "column", "column": "column"}
    if order not in orders:
        raise error(f'order must be "row" or "column", not {order!r}')
    if to_flag(enable, "enable") and (size := to_int(panel_size, "panel_size")) > 0:
        _kernel("T.use_swizzle").band = orders[order], size
