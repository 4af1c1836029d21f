"""Launches the ops that work along rows."""

from __future__ import annotations

from tilewright.ir.dtypes import DTYPES
from tilewright.kernel.replay import replayed
from tilewright.ops import _tiles
from tilewright.ops._arrays import (
    Array,
    as_rows,
    contiguous,
    dtype_of,
    empty,
    optional_dtype,
)
from tilewright.ops._launch.kernels import kernel_of
from tilewright.ops.programs import cross_entropy as losses
from tilewright.ops.programs import softmax as softmaxes
from tilewright.ops.programs.layer_norm import layer_norm
from tilewright.ops.programs.norm_backward import norm_backward as norm_backward_program
from tilewright.ops.programs.odd_norm import odd_norm
from tilewright.ops.programs.rms_norm import rms_norm
from tilewright.ops.programs.staged_rows import staged_norm, staged_softmax


def _rows(array: Array) -> Array:
    return as_rows(contiguous(array))


@replayed
def norm(x: Array, weight: Array, bias: Array, eps: float, centre: bool) -> Array:
    y, cols, size = empty(x), x.shape[-1], DTYPES[dtype_of(x)].bytes
    widest = max(DTYPES[dtype_of(array)].bytes for array in (x, weight, bias) if array is not None)
    is_long = cols > _tiles.LONGEST_QUICK_ROW
    if tiles := _tiles.staged_rows(_tiles.card_of(x), cols, size) if is_long else _tiles.odd_rows(cols, widest):
        kernel = kernel_of(
            staged_norm if is_long else odd_norm,
            None,
            cols,
            *map(optional_dtype, (x, weight, bias)),
            eps,
            centre,
            **tiles,
        )
        kernel(_rows(x), contiguous(weight), contiguous(bias), as_rows(y))
    elif cols:
        affine = (weight, bias) if centre else (weight,)
        dtypes, tiles = map(optional_dtype, (x, *affine)), _tiles.held_rows(cols, size)
        kernel = kernel_of(layer_norm if centre else rms_norm, None, cols, *dtypes, eps, **tiles)
        kernel(_rows(x), *map(contiguous, affine), as_rows(y))
    return y


@replayed
def norm_backward(
    x: Array, weight: Array, bias: Array, dy: Array, eps: float, centre: bool
) -> tuple[Array, Array, Array]:
    """The gradient of an absent weight or bias is empty."""
    cols, dx = x.shape[-1], empty(x)
    d_weight, d_bias = (empty(x, (0,)) if vector is None else empty(vector) for vector in (weight, bias))
    if cols:
        tiles = _tiles.rows(cols, per_thread=16)
        blocks = _tiles.card_of(x).sm_count * max(512 // tiles["threads"], 1)
        kernel = kernel_of(
            norm_backward_program, None, cols, *map(optional_dtype, (x, weight, bias)), eps, centre, blocks, **tiles
        )
        wanted = (None if vector is None else gradient for vector, gradient in ((weight, d_weight), (bias, d_bias)))
        kernel(_rows(x), contiguous(weight), _rows(dy), as_rows(dx), *wanted)
    return dx, d_weight, d_bias


@replayed
def softmax(x: Array) -> Array:
    y, cols, size = empty(x), x.shape[-1], DTYPES[dtype_of(x)].bytes
    awkward = cols > _tiles.LONGEST_QUICK_ROW or (cols > 2048 and cols * size % 16)
    row = (_tiles.card_of(x), cols, size) if awkward else None
    if row and (tiles := _tiles.staged_rows(*row) or _tiles.clustered_rows(*row)):
        program = staged_softmax
    elif cols > _tiles.LONGEST_HELD_ROW:
        program, tiles = softmaxes.long_softmax, {}
    else:
        program, tiles = softmaxes.softmax, _tiles.held_rows(cols, size)
    if cols:
        kernel_of(program, None, cols, dtype_of(x), **tiles)(_rows(x), as_rows(y))
    return y


@replayed
def softmax_backward(y: Array, dy: Array) -> Array:
    dx, cols = empty(y), y.shape[-1]
    if cols:
        held = min(cols, _tiles.LONGEST_HELD_ROW // 2)
        kernel = kernel_of(softmaxes.softmax_backward, None, cols, dtype_of(y), block_cols=held, **_tiles.rows(held))
        kernel(_rows(y), _rows(dy), as_rows(dx))
    return dx


@replayed
def cross_entropy(
    x: Array, targets: Array, ignore_index: int, reduction: str, smoothing: float, out_dtype: str
) -> tuple[Array, Array, Array]:
    """The loss, with one dimension, and what the gradient needs."""
    rows, classes = x.shape
    loss = empty(x, (rows if reduction == "none" else 1,), out_dtype)
    stats, divisor = empty(x, (rows, 2), "float32"), empty(x, (1,), "float32")
    options = (dtype_of(x), dtype_of(targets), out_dtype, ignore_index, reduction, smoothing > 0)
    tiles = _tiles.streamed_rows(classes, DTYPES[dtype_of(x)].bytes)
    kernel = kernel_of(losses.cross_entropy, None, classes, *options, **tiles)
    kernel(contiguous(x), contiguous(targets), smoothing, loss, stats, divisor)
    return loss, stats, divisor


@replayed
def cross_entropy_backward(
    x: Array,
    targets: Array,
    stats: Array,
    divisor: Array,
    d_loss: Array,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Array:
    dx, classes = empty(x), x.shape[1]
    options = (*map(dtype_of, (x, targets, d_loss)), ignore_index, reduction)
    tiles = _tiles.streamed_rows(classes, DTYPES[dtype_of(x)].bytes)
    kernel = kernel_of(losses.cross_entropy_backward, None, classes, *options, **tiles)
    kernel(contiguous(x), contiguous(targets), smoothing, contiguous(d_loss), stats, divisor, dx)
    return dx
