"""Compiles on an executor, whose workers need Tilewright and NVRTC but no GPU and none of the user's code."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from typing import NamedTuple

from tilewright.cuda.binary import CompileError
from tilewright.diagnostics import ProgramError, warn
from tilewright.runtime import cache, portable
from tilewright.runtime.build import Builder
from tilewright.runtime.plan import Guards
from tilewright.runtime.targets import Target

_Built = tuple[str | None, cache.Entry] | None


class Order(NamedTuple):
    builder: Builder
    target: Target
    guards: Guards


def build(packed: bytes, target: Target, guards: Guards) -> _Built:
    """What a worker runs. The key says which compiler and which Tilewright it had. None blames the program."""
    builder = Builder(portable.unpack(packed))
    try:
        return builder.key(target, guards), builder.entry(target, guards)
    except (ProgramError, CompileError):
        return None


def build_all(
    executor: Executor, orders: Mapping[int, Order], timeout: float, advance: Callable[[], None]
) -> dict[int, cache.Entry]:
    """The entries that the workers made. It gives up on the rest when `timeout` seconds pass without any result."""
    pending: dict[Future[_Built], tuple[int, str]] = {}
    entries = {}
    try:
        for number, (builder, target, guards) in orders.items():
            if (key := builder.key(target, guards)) and not cache.read(key):
                pending[executor.submit(build, portable.pack(builder.program), target, guards)] = number, key
            else:
                advance()
    except RuntimeError as error:  # it is shut down or broken
        _warn(f"the executor refused work ({error})")
    try:
        while pending and (finished := wait(pending, min(timeout, 1e9), FIRST_COMPLETED).done):
            for future in finished:
                number, key = pending.pop(future)
                if entry := _accept(future, key):
                    cache.write(key, entry)
                    entries[number] = entry
                advance()
        if pending:
            _warn(f"the executor finished nothing in {timeout:g} s")
    finally:
        for future in pending:
            future.cancel()
    return entries


def _accept(future: Future[_Built], key: str) -> cache.Entry | None:
    try:
        built = future.result()
    except Exception as error:
        _warn(f"the executor failed with {type(error).__name__} ({str(error).partition(chr(10))[0]})")
        return None
    if built and built[0] != key:
        _warn("a worker has another compiler, header or Tilewright")
    return built[1] if built and built[0] == key else None


def _warn(trouble: str) -> None:
    warn(f"{trouble}, so this process compiles in its place")
