"""Launches attention, its gradient and decoding."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from typing import Any

from tilewright.diagnostics import ArgumentError
from tilewright.kernel.replay import alignment_of, replayed
from tilewright.ops import _tiles
from tilewright.ops._arrays import (
    Array,
    contiguous,
    dtype_of,
    element_strides,
    empty,
    gpu_of,
    has_strides,
    is_contiguous,
    stridable,
)
from tilewright.ops._launch.kernels import kernel_of
from tilewright.ops.programs.attention import attention as attention_program
from tilewright.ops.programs.attention_backward import attention_backward as attention_backward_program
from tilewright.ops.programs.attention_decode import DecodeProblem
from tilewright.ops.programs.attention_decode import attention_decode as attention_decode_program
from tilewright.ops.programs.attention_problem import AttentionProblem, pitched
from tilewright.ops.programs.fp8_decode import fp8_decode
from tilewright.ops.programs.grid import LARGEST_SIDE


def _problem(q: Array, k: Array, layout: str, **options: Any) -> AttentionProblem:
    seq, head = (1, 2) if layout == "bshd" else (2, 1)
    sizes = (q.shape[0], q.shape[head], k.shape[head], q.shape[seq], k.shape[seq], q.shape[3])
    return AttentionProblem(*sizes, dtype_of(q), layout, **options)


def _loosened(problem: Any) -> AttentionProblem:
    """The problem itself, or, once many of its kind have been met, the one that leaves its sizes open."""
    if max(problem.batch, problem.heads) > LARGEST_SIDE:
        problem = replace(problem, flat_grid=True)
    family = replace(problem, batch=None, seq_q=None, seq_k=None)
    exact = _tiles.exact_or_dynamic(family, problem.batch, problem.seq_q, problem.seq_k)[0] is not None
    return problem if exact else family


def _longest(name: str, starts: Array, total: int) -> int:
    places = starts.tolist()
    lengths = [end - start for start, end in pairwise(places)]
    if places[0] != 0 or places[-1] != total or min(lengths, default=0) < 0:
        raise ArgumentError(f"attention_varlen: `{name}` must rise from 0 to {total}, but is {places}")
    return max(lengths, default=0)


def _attention_problem(q: Array, k: Array, q_starts: Array, k_starts: Array, *options: Any) -> AttentionProblem:
    layout, causal, window, scale, softcap, longest = options
    problem = _problem(q, k, layout, causal=causal, window=window, scale=scale, softcap=softcap)
    if q_starts is None:
        return problem
    if longest is None or gpu_of(q) is None:
        found = max(_longest("q_starts", q_starts, q.shape[1]), _longest("k_starts", k_starts, k.shape[1]))
        if longest is not None and longest < found:
            raise ArgumentError(f"attention_varlen: `longest` is {longest}, but a sequence has {found} rows")
        longest = found
    return replace(problem, batch=len(q_starts) - 1, longest=max(_tiles.power_of_two(longest), 64))


def _pitch(array: Array) -> int | None:
    """How far apart the rows of a "bshd" array start, if TMA can follow it."""
    pitch = element_strides(array)[1]
    is_aligned = pitch % 8 == 0 and alignment_of(array) == 16
    fits = pitch >= array.shape[2] * array.shape[3] and has_strides(array, pitched(array.shape, pitch))
    return pitch if is_aligned and fits else None


def _in_place(problem: AttentionProblem, *inputs: Array) -> tuple[AttentionProblem, list[Array]]:
    """Slices of one wider tensor, as a fused projection gives them, need no copy."""
    found = [_pitch(array) if problem.layout == "bshd" and not is_contiguous(array) else None for array in inputs]
    q, k, v = (pitch or array.shape[2] * array.shape[3] for array, pitch in zip(inputs, found))
    readable = [array if pitch else contiguous(array) for array, pitch in zip(inputs, found)]
    return replace(problem, pitches=(q, k, v)) if any(found) else problem, readable


@replayed
def attention(
    q: Array, k: Array, v: Array, q_starts: Array, k_starts: Array, keep_lse: bool, *options: Any
) -> tuple[Array, Array]:
    """`options` are layout, causal, window, scale, softcap and longest. The log-sum-exp is empty unless kept."""
    problem: Any = _attention_problem(q, k, q_starts, k_starts, *options)
    out, lse = empty(q), empty(q, problem.row_shape if keep_lse else (0,), "float32")
    if problem.batch == 0:
        return out, lse
    problem, inputs = _in_place(problem, q, k, v)
    tiles = _tiles.attention(_tiles.card_of(q), problem.longest_q, problem.dim)
    kernel = kernel_of(attention_program, _loosened(problem), keep_lse, **tiles)
    kernel(*inputs, *map(contiguous, (out, lse if keep_lse else None, q_starts, k_starts)))
    return out, lse


@replayed
def attention_backward(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    d_out: Array,
    lse: Array,
    q_starts: Array,
    k_starts: Array,
    deterministic: bool,
    *options: Any,
) -> tuple[Array, Array, Array]:
    problem = _attention_problem(q, k, q_starts, k_starts, *options)
    gradients = empty(q), empty(k), empty(v)
    if problem.batch == 0:
        return gradients
    problem, inputs = _in_place(problem, q, k, v)
    tiles = _tiles.attention_backward(_tiles.card_of(q), problem.dim, _loosened(problem).needs_mask(128))
    kernel = kernel_of(attention_backward_program, _loosened(problem), deterministic, **tiles)
    kernel(*inputs, *map(contiguous, (out, d_out, lse, *gradients, q_starts, k_starts)))
    return gradients


@replayed
def attention_decode(
    q: Array,
    k: Array,
    v: Array,
    lengths: Array,
    table: Array,
    v_dim: int | None,
    scale: float | None,
    softcap: float | None,
    k_scale: float,
    v_scale: float,
) -> Array:
    batch, tokens, heads, dim = q.shape
    out, (pages, kv_heads, page_size, _) = empty(q, (batch, tokens, heads, v_dim or dim)), k.shape
    if batch == 0:
        return out
    k, v = _cache(k), None if v is None else _cache(v)
    paged, has_lengths = table is not None, lengths is not None
    width, rows = table.shape[1] if paged else 1, tokens * heads // kv_heads
    card, sizes, converts = _tiles.card_of(q), (batch * kv_heads, rows, width * page_size, dim), k.dtype != q.dtype
    in_words = converts and v is not None and _is_in_words(k) and _is_in_words(v)
    tiles = _tiles.fp8_decode(card, *sizes, has_lengths) if in_words else None
    program = fp8_decode if tiles else attention_decode_program
    tiles = tiles or _tiles.attention_decode(card, *sizes, v_dim or dim, has_lengths, converts)
    flat_grid = max(batch, kv_heads * tiles["splits"]) > LARGEST_SIDE
    kind = (
        tokens,
        heads,
        kv_heads,
        dim,
        dtype_of(q),
        dtype_of(k),
        v_dim,
        has_lengths,
        paged,
        scale,
        softcap,
        flat_grid,
    )
    strides = (element_strides(cache)[:3] for cache in (k, k if v is None else v))
    problem = DecodeProblem(*kind, batch, pages, page_size, width, *strides)
    family = DecodeProblem(*kind, page_size=page_size if paged else None)
    is_exact = _tiles.exact_or_dynamic(family, problem)[0] is not None
    kernel = kernel_of(program, problem if is_exact else family, **tiles)
    kernel(contiguous(q), k, v, out, contiguous(lengths), contiguous(table), k_scale, v_scale)
    return out


def _cache(cache: Array) -> Array:
    """It is read in place, as long as each head's elements lie side by side."""
    return stridable(cache) if element_strides(cache)[3] == 1 else contiguous(cache)


def _is_in_words(cache: Array) -> bool:
    return alignment_of(cache) >= 4 and not any(stride % 4 for stride in element_strides(cache)[:3])
