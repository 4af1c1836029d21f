"""Repeats a function of PyTorch's GPU tensors without running it, once it has met the same kind of arguments often.

A ready op spends most of its time on the host checking shapes and choosing a kernel, and decides the same each time.
So one call is recorded, and later ones with tensors of the same looks only allocate and launch.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from math import gcd
from typing import TYPE_CHECKING, Any, TypeVar, cast

from tilewright.diagnostics import ArgumentError
from tilewright.kernel.eager import MISS
from tilewright.kernel.torch_op import imported
from tilewright.runtime import arrays
from tilewright.runtime.torch_names import has_dispatch_mode

if TYPE_CHECKING:
    from tilewright.kernel.compiled import JITKernel
    from tilewright.kernel.recorder import Recorder

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Value = TypeVar("_Value")

CALLS_BEFORE_RECORDING = 8
"""A recording takes about as long as this many calls, so a shape that never comes again wastes at most as much."""
_LONGEST_PATIENCE = 4096
_REPLAYS_KEPT = 8
_SITES_KEPT = 8192


class _Thread(threading.local):
    recorder: Recorder | None = None


class _Site:
    """The calls of one function with the same shapes and options. Their dtypes, strides and settings may differ."""

    def __init__(self) -> None:
        self.replays: tuple[Callable[[Sequence[Any]], Any], ...] = ()
        self._patience = self._left = CALLS_BEFORE_RECORDING

    def is_due(self) -> bool:
        """Counts a call that no replay served. Recording costs several calls, so it gets rarer if it does not help."""
        self._left -= 1
        if self._left >= 0:
            return False
        self._patience = self._left = min(2 * self._patience, _LONGEST_PATIENCE)
        return True


_thread = _Thread()
_sites: dict[Hashable, _Site] = {}
_tensor_types: set[type] = set()
"""A subclass may do anything, so it is not among these."""
_option_types: set[type] = {type(None), bool, int, float, str}


def replayed(function: _Function) -> _Function:
    """For a function that launches through `launch`, and calls autograd through `whole`.

    What it does may depend only on its options, on the looks of its tensors, on autocast and autograd's mode, and on
    what it reads through `setting`. A call that does more with a tensor than the recorder knows is never replayed.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        torch = imported("torch")
        if torch is None or torch.compiler.is_dynamo_compiling() or _thread.recorder:
            return function(*args, **kwargs)
        values, names = ((*args, *kwargs.values()), tuple(kwargs)) if kwargs else (args, ())
        try:
            key = (function, names, *[value.shape if type(value) in _tensor_types else value for value in values])
            site = _sites.get(key)
        except (TypeError, RuntimeError):  # another library's array, or a tensor with no shape
            key, site = (), None
        if site:
            for replay in site.replays:
                if (result := replay(values)) is not MISS:
                    return result
        elif key and _can_record(torch, values):
            site = _new_site(key)
        if site and site.is_due() and _can_record(torch, values):
            return _record(site, values, functools.partial(function, *args, **kwargs))
        return function(*args, **kwargs)

    # torch.compile limits how often it compiles a code object, so each function has its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(_Function, functools.wraps(function)(call))


def launch(kernel: JITKernel, *args: Any) -> None:
    """Calls a kernel that allocates no outputs."""
    recorder = _thread.recorder
    _unrecorded(kernel, args)
    if recorder:
        _unrecorded(recorder.note_launch, (kernel._dispatcher, args))


def whole(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function that every replay must call too, because autograd has to see it."""
    result = _unrecorded(function, args)
    if recorder := _thread.recorder:
        _unrecorded(recorder.note_call, (function, args, {}, result))
    return result


def setting(read: Callable[[], _Value]) -> _Value:
    """Reads something global, which must be the same again for a replay."""
    value = read()
    if recorder := _thread.recorder:
        recorder.note_setting(read, value)
    return value


def alignment_of(array: Any) -> int:
    """Of its address, in bytes and up to 16, which every replay tests."""
    return gcd(_unrecorded(arrays.describe, (array,)).address, 16)


def forget() -> None:
    """For those who change what a function reads in some other way, as a test does."""
    _sites.clear()


def _unrecorded(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    if (recorder := _thread.recorder) is None:
        return function(*args)
    _thread.recorder = None
    try:
        return function(*args)
    finally:
        _thread.recorder = recorder


def _can_record(torch: Any, values: Sequence[Any]) -> bool:
    if not _tensor_types:
        _option_types.add(torch.dtype)
        _tensor_types.update((torch.Tensor, torch.nn.Parameter))
        return False  # the key holds the tensors themselves
    has_tensor = False
    for value in values:
        if type(value) in _tensor_types and value.is_cuda:
            has_tensor = True
        elif type(value) not in _option_types and not _is_numbers(value):
            return False
    return has_tensor and not (has_dispatch_mode(torch) or torch.compiler.is_compiling())


def _is_numbers(value: Any) -> bool:
    return isinstance(value, tuple) and all(type(entry) in (int, bool) for entry in value)


def _new_site(key: Hashable) -> _Site:
    if len(_sites) >= _SITES_KEPT:
        _sites.clear()
    return _sites.setdefault(key, _Site())


def _record(site: _Site, values: Sequence[Any], run: Callable[[], Any]) -> Any:
    from tilewright.kernel.recorder import Recorder

    try:
        for value in values:
            arrays.describe(value)
    except ArgumentError:  # the function has better words for it
        return run()
    _thread.recorder = recorder = Recorder(values, lambda: _thread.recorder)
    try:
        with recorder:
            result = run()
    finally:
        _thread.recorder = None
    if replay := recorder.finish(result):
        site.replays = (replay, *site.replays[: _REPLAYS_KEPT - 1])
    return result
