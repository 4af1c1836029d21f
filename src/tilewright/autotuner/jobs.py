"""Runs jobs on threads, and gives up on those that hang."""

from __future__ import annotations

import contextvars
import ctypes
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any


class _Abandoned(BaseException):
    """Raised inside a job that has run out of time."""


def run_all(jobs: Sequence[Callable[[], Any]], workers: int, timeout: float) -> Iterator[tuple[int, Any]]:
    """Each job's number with its result or exception, as they finish.

    A job times out when `timeout` seconds pass in which no job starts or finishes, so waiting behind others in an
    executor's queue does not count. The threads are daemons: one stuck in foreign code cannot keep the process alive.
    """
    finished: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
    waiting = list(enumerate(jobs))[::-1]
    running: dict[int, threading.Thread] = {}

    def work(number: int, job: Callable[[], Any]) -> None:
        try:
            try:
                finished.put((number, job()))
            except Exception as error:
                finished.put((number, error))
        except _Abandoned:
            pass

    deadline = 0.0
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                number, job = waiting.pop()
                thread = threading.Thread(target=contextvars.copy_context().run, args=(work, number, job), daemon=True)
                running[number], deadline = thread, time.monotonic() + timeout
                thread.start()
            try:
                number, outcome = finished.get(timeout=min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX))
            except queue.Empty:
                for number in list(running):
                    _abandon(running.pop(number))
                    yield number, TimeoutError(f"it did not finish in {timeout:g} s")
                continue
            if running.pop(number, None):
                yield number, outcome
                deadline = time.monotonic() + timeout
    finally:
        for thread in running.values():
            _abandon(thread)


def _abandon(thread: threading.Thread) -> None:
    if thread.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Abandoned))
