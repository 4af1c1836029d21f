"""Masks say which lanes are active: `True` for all, `False` for none, and otherwise an array of bools."""

from __future__ import annotations

from typing import Any

import numpy as np

Mask = Any


def settle(condition: Any) -> Mask:
    if not isinstance(condition, np.ndarray):
        return bool(condition)
    count = np.count_nonzero(condition)
    return False if count == 0 else True if count == condition.size else condition


def both(a: Mask, b: Mask) -> Mask:
    if a is True or b is False:
        return b
    return a if b is True or a is False else settle(a & b)


def either(a: Mask, b: Mask) -> Mask:
    if a is False or b is True:
        return b
    return a if b is False or a is True else settle(a | b)


def without(a: Mask, b: Mask) -> Mask:
    return both(a, not b if isinstance(b, bool) else ~b)


def compress(mask: Mask, *values: Any) -> list[Any]:
    """Each value as a flat array with an entry for each active lane, in order."""
    shape = np.broadcast(mask, *values).shape
    spread = (value if np.shape(value) == shape else _filled(shape, value) for value in values)
    if mask is True:
        return [np.ravel(value) for value in spread]
    chosen = _filled(shape, mask)
    return [np.asarray(value)[chosen] for value in spread]


def _filled(shape: tuple[int, ...], value: Any) -> Any:
    # For arrays of a block's size, this is several times quicker than `broadcast_to`.
    result = np.empty(shape, np.asarray(value).dtype)
    result[...] = value
    return result


def ranks(keys: Any) -> Any:
    """For each entry of a flat array, how many earlier ones equal it."""
    order = np.argsort(keys, kind="stable")
    ordered, places = keys[order], np.arange(len(keys))
    starts = np.ones(len(keys), bool)
    starts[1:] = ordered[1:] != ordered[:-1]
    result = np.empty_like(places)
    result[order] = places - np.maximum.accumulate(np.where(starts, places, 0))
    return result


def groups(labels: Any) -> list[Any]:
    """The places of each label's entries, by rising label."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def name_threads(threads: Any) -> str:
    """Such as "threads 0-31, 64"."""
    numbers = np.unique(threads)
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:4]] + ["..."] * (len(runs) > 4)
    return f"thread{'s' * (len(numbers) > 1)} {', '.join(texts)}"
