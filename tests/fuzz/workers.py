"""Runs jobs in processes that can be replaced: a kernel that faults spoils its process, and one that hangs keeps it."""

import multiprocessing
import time
from multiprocessing.connection import wait

_doing = _started = None
"""In a worker: where it says what it is doing and since when, for its parent to read if it never answers."""


class _Worker:
    def __init__(self, function):
        context = multiprocessing.get_context("spawn")
        self.pipe, other_end = context.Pipe()
        self.doing = context.RawArray("c", 64)
        self.started = context.RawValue("d")
        self.process = context.Process(target=_serve, args=(function, other_end, self.doing, self.started), daemon=True)
        self.process.start()
        other_end.close()

    def begin(self, job):
        self.job, self.started.value = job, float("inf")  # the time that a process takes to start does not count
        self.pipe.send(job)

    def failure(self, what):
        return ChildProcessError(f"{what}, at: {self.doing.value.decode()}")

    def end(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def report(text):
    """Names a step, which has the whole time limit to itself: so the step that is blamed is the one that was slow."""
    if _doing is not None:
        _doing.value, _started.value = text.encode()[:63], time.monotonic()


def _serve(function, pipe, doing, started):
    global _doing, _started
    _doing, _started = doing, started
    while True:
        job, started.value = pipe.recv(), time.monotonic()
        pipe.send(function(job))


def results(function, jobs, processes, seconds_each, spoils):
    """Each job with its result, or with a `ChildProcessError`. A process ends after a result that `spoils` it."""
    jobs, busy, idle = iter(jobs), [], []
    try:
        while True:
            while len(busy) < processes and (job := next(jobs, None)) is not None:
                busy.append(idle.pop() if idle else _Worker(function))
                busy[-1].begin(job)
            if not busy:
                return
            ready = wait([worker.pipe for worker in busy], timeout=0.5)
            for worker in [w for w in busy if w.pipe in ready or time.monotonic() - w.started.value > seconds_each]:
                result = _receive(worker) if worker.pipe in ready else worker.failure(f"ran over {seconds_each} s")
                busy.remove(worker)
                if isinstance(result, ChildProcessError) or spoils(result):
                    worker.end()
                else:
                    idle.append(worker)
                yield worker.job, result
    finally:
        for worker in busy + idle:
            worker.end()


def _receive(worker):
    try:
        return worker.pipe.recv()
    except (EOFError, ConnectionError):
        return worker.failure("its process died")
