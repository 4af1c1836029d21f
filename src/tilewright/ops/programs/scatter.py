"""Scatter and gather along one axis, as plain parallel loops. Any extent in a shape may be None."""

import tilewright
import tilewright.language as T


def symbolic(name, shape):
    return tuple(T.dynamic(f"{name}_{axis}") if extent is None else extent for axis, extent in enumerate(shape))


def redirected(at, axis, index, extent):
    """The coordinates `at` with `index` along the axis. If that is out of range, a store is dropped and a load is 0."""
    at = list(at) if isinstance(at, list | tuple) else [at]
    index = T.cast(index, "int64")
    at[axis] = T.if_then_else(index < 0, index + extent, index)
    return tuple(at)


@tilewright.jit
def scatter(shape, index_shape, axis, dtype, index_dtype="int64", reduction="none", scalar=False, in_place=False):
    """Out is `data` with the updates combined into it. If `in_place`, pass the data as Out, and None before it."""
    shape, index_shape = symbolic("data", shape), symbolic("index", index_shape)

    @T.prim_func
    def scatter(
        data: T.Tensor(shape, dtype),
        indices: T.Tensor(index_shape, index_dtype),
        updates: T.dtype(dtype) if scalar else T.Tensor(index_shape, dtype),
        Out: T.Tensor(shape, dtype),
    ):
        if not in_place:
            for at in T.Parallel(*shape):
                Out[at] = data[at]
        if reduction == "mean":
            counts = T.alloc_global(shape, "int32")
            for at in T.Parallel(*shape):
                counts[at] = 1

        for at in T.Parallel(*index_shape):
            index = indices[at]
            target = redirected(at, axis, index, shape[axis])
            update = updates if scalar else updates[at]
            if reduction == "none":
                Out[target] = update
            elif reduction == "mul":
                T.atomic_mul(Out[target], update)
            elif reduction == "min":
                T.atomic_min(Out[target], update, nan_propagate=True)
            elif reduction == "max":
                T.atomic_max(Out[target], update, nan_propagate=True)
            else:
                T.atomic_add(Out[target], update)
            if reduction == "mean":
                T.atomic_add(counts[target], 1)

        if reduction == "mean":
            for at in T.Parallel(*shape):
                if "float" in dtype:
                    Out[at] /= T.cast(counts[at], "float64" if dtype == "float64" else "float32")
                else:
                    Out[at] //= counts[at]

    return scatter


@tilewright.jit
def gather(shape, index_shape, axis, dtype, index_dtype="int64"):
    shape, index_shape = symbolic("data", shape), symbolic("index", index_shape)

    @T.prim_func
    def gather(
        data: T.Tensor(shape, dtype), indices: T.Tensor(index_shape, index_dtype), Out: T.Tensor(index_shape, dtype)
    ):
        for at in T.Parallel(*index_shape):
            index = indices[at]
            Out[at] = data[redirected(at, axis, index, shape[axis])]

    return gather
