"""Attention: over whole batches, over sequences that lie end to end, and for new tokens over a cache."""

from __future__ import annotations

from typing import Any

from tilewright.diagnostics import ArgumentError
from tilewright.kernel.replay import replayed
from tilewright.ops._arrays import (
    FP8S,
    HALVES,
    Array,
    contiguous,
    dtype_of,
    element_strides,
    refuse_gradient,
    require,
    require_alike,
    strides_of,
    wants_gradient,
)
from tilewright.ops._options import integer, positive
from tilewright.ops._route import run
from tilewright.ops._settings import narrowed

_LARGEST_DIM = 256
_LARGEST_LATENT_DIM, _LARGEST_LATENT_VALUE = 576, 512
_MOST_TOKENS = 16


@replayed
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
) -> Array:
    """`softmax(scale * q @ k.T) @ v` for arrays of shape (batch, heads, sequence, dim), in bfloat16 or float16.

    `k` and `v` may have fewer heads, each shared by a group of query heads. With `causal`, the last query stands at the
    last key and each query sees no later key; with a `window`, only that many keys, its own included. A query that sees
    no key gives zeros. `scale` is dim ** -0.5 by default, and `softcap` bounds scores as `softcap * tanh(s / softcap)`.
    """
    q, k, v = narrowed(q, k, v)
    require("attention", "q", q, HALVES, (None,) * 4)
    _require_keys("attention", q, k, v, (q.shape[0], None, None, q.shape[3]))
    layout = _layout(k)
    options = (layout, *_checked_options("attention", causal, window, scale, softcap), None)
    q, k, v = (_with_whole_rows(_ordered(array, layout), layout) for array in (q, k, v))
    return _ordered(run("attention", q, k, v, None, None, wants_gradient(q, k, v), *options)[0], layout)


@replayed
def attention_varlen(
    q: Array,
    k: Array,
    v: Array,
    q_starts: Array,
    k_starts: Array | None = None,
    *,
    longest: int | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
) -> Array:
    """`attention` within each of several sequences that lie end to end, in arrays of shape (rows, heads, dim).

    Sequence `i` has the rows from `starts[i]` up to `starts[i + 1]`. The starts are int32 and rise from 0 to the number
    of rows; those of the keys are by default those of the queries. `longest` is no less than any sequence's length.
    Without it the starts are read and checked on the host, which waits for the GPU.
    """
    op, k_starts = "attention_varlen", q_starts if k_starts is None else k_starts
    q, k, v = narrowed(q, k, v)
    require(op, "q", q, HALVES, (None,) * 3)
    _require_keys(op, q, k, v, (None, None, q.shape[2]))
    require(op, "q_starts", q_starts, ("int32",), (None,))
    require(op, "k_starts", k_starts, ("int32",), q_starts.shape)
    if q_starts.shape[0] == 0:
        raise ArgumentError(f"{op}: `q_starts` needs one entry more than there are sequences, but is empty")
    require_alike(op, q, q_starts=q_starts, k_starts=k_starts)
    longest = None if longest is None else integer(op, "longest", longest, least=0)
    options = ("bshd", *_checked_options(op, causal, window, scale, softcap), longest)
    return run("attention", q[None], k[None], v[None], q_starts, k_starts, wants_gradient(q, k, v), *options)[0][0]


@replayed
def attention_decode(
    q: Array,
    k: Array,
    v: Array | None = None,
    lengths: Array | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    page_table: Array | None = None,
    v_dim: int | None = None,
    k_scale: float = 1.0,
    v_scale: float | None = None,
) -> Array:
    """`attention` of `q`, of shape (batch, heads, dim), over caches of shape (batch, kv_heads, capacity, dim).

    `lengths` is int32 and says how much of each cache is filled; the rest may hold anything. `q` may also be
    (batch, tokens, heads, dim): its tokens are then the cache's last, and each sees no later one. With a `page_table`,
    int32 and (batch, any), the caches are (pages, kv_heads, page_size, dim). With `v_dim` in place of `v`, the values
    are the first so many elements of the keys. The caches may be fp8, and stand for themselves times `k_scale` and
    `v_scale`. It has no gradient.
    """
    op = "attention_decode"
    q, k, v = narrowed(q, k, v)
    require(op, "q", q, HALVES, (None,) * (4 if getattr(q, "ndim", 0) == 4 else 3))
    if q.ndim == 4 and not 0 < q.shape[1] <= _MOST_TOKENS:
        raise ArgumentError(f"{op}: `q` is (batch, tokens, heads, dim) with 1 to 16 tokens, but has {q.shape[1]}")
    batch, heads, dim = q.shape[0], q.shape[-2], q.shape[-1]
    require(op, "k", k, (dtype_of(q), *FP8S), (batch if page_table is None else None, None, None, dim))
    if (v is None) == (v_dim is None):
        raise ArgumentError(f"{op}: give either `v`, or `v_dim` if the values are the first elements of the keys")
    if v is not None:
        require(op, "v", v, (dtype_of(k),), k.shape)
    elif (v_dim := integer(op, "v_dim", v_dim, least=1)) > (most := min(dim, _LARGEST_LATENT_VALUE)):
        raise ArgumentError(f"{op}: `v_dim` must be at most {most}, but is {v_dim}")
    _require_heads(op, heads, k.shape[1], dim, _LARGEST_LATENT_DIM if v is None else _LARGEST_DIM)
    if page_table is not None:
        require(op, "page_table", page_table, ("int32",), (batch, None))
        if k.shape[2] == 0:
            raise ArgumentError(f"{op}: a page must hold at least one key, but `k` has the shape {tuple(k.shape)}")
    if lengths is not None:
        require(op, "lengths", lengths, ("int32",), (batch,))
    require_alike(op, q, k=k, v=v, lengths=lengths, page_table=page_table)
    refuse_gradient(op, q, k, v)
    v_scale = v_scale if v_scale is not None else k_scale if v is None else 1.0
    scales = positive(op, "k_scale", k_scale), positive(op, "v_scale", v_scale)
    options = (v_dim, *_checked_options(op, False, None, scale, softcap)[2:], *scales)
    out = run(op, q if q.ndim == 4 else q[:, None], k, v, lengths, page_table, *options)
    return out if q.ndim == 4 else out[:, 0]


def _layout(k: Array) -> str:
    """The order in which the keys are stored, so that they need no copy."""
    return "bshd" if strides_of(k)[1] < strides_of(k)[2] else "bhsd"


def _ordered(array: Array, layout: str) -> Array:
    return array.swapaxes(1, 2) if layout == "bshd" else array


def _with_whole_rows(array: Array, layout: str) -> Array:
    """A copy that is sure to be needed is made here, so that autograd saves it and the gradient needs no other."""
    return array if layout == "bshd" and element_strides(array)[2:] == (array.shape[3], 1) else contiguous(array)


def _require_keys(op: str, q: Array, k: Array, v: Array, shape: tuple[int | None, ...]) -> None:
    require(op, "k", k, (dtype_of(q),), shape)
    require(op, "v", v, (dtype_of(q),), k.shape)
    require_alike(op, q, k=k, v=v)
    _require_heads(op, q.shape[1], k.shape[1], q.shape[-1], _LARGEST_DIM)


def _require_heads(op: str, heads: int, kv_heads: int, dim: int, largest_dim: int) -> None:
    if not 0 < kv_heads <= heads or heads % kv_heads:
        raise ArgumentError(f"{op}: {heads} query heads cannot share {kv_heads} key heads evenly")
    if not 0 < dim <= largest_dim:
        raise ArgumentError(f"{op}: a head must have 1 to {largest_dim} elements, but has {dim}")


def _checked_options(op: str, causal: bool, window: Any, scale: Any, softcap: Any) -> tuple[Any, ...]:
    if not isinstance(causal, bool) and getattr(causal, "ndim", 0):
        raise ArgumentError(f"{op}: `causal` must be True or False, and cannot be a mask")
    if window is not None and not causal:
        raise ArgumentError(f"{op}: a `window` needs `causal=True`")
    return (
        bool(causal),
        None if window is None else integer(op, "window", window, least=1),
        None if scale is None else positive(op, "scale", scale),
        None if softcap is None else positive(op, "softcap", softcap),
    )
