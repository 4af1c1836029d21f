"""Runs tasks in forked processes, so that one which raises, faults or hangs costs only itself.

The parent never starts CUDA, since a child could not use it after that.
"""

import multiprocessing
import os
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait

import torch

_FORK = multiprocessing.get_context("fork")


@dataclass
class Working:
    """Names what a task is about to do, which takes the blame if it fails, and how many seconds that may take."""

    on: object
    limit: float


@dataclass
class Failed:
    on: object
    reason: str
    detail: str = ""


def _serve(connection, work, quiet):
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    if quiet:  # compilers print their progress
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    while True:
        task, on = connection.recv(), None
        try:
            for message in work(task):
                on = message.on if isinstance(message, Working) else on
                connection.send(message)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]
            connection.send(Failed(on, reason, traceback.format_exc()[-4000:]))
            try:
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
            except RuntimeError:
                os._exit(1)  # after a fault, this process cannot use the GPU again
        connection.send(None)


class _Worker:
    def __init__(self, work, quiet):
        self.connection, theirs = _FORK.Pipe()
        self.process = _FORK.Process(target=_serve, args=(theirs, work, quiet))
        self.process.start()
        theirs.close()

    def begin(self, task, limit):
        self.task, self.failed = task, False
        self.expect(Working(None, limit))
        self.connection.send(task)

    def expect(self, working):
        self.working, self.deadline = working, time.monotonic() + working.limit

    def stop(self):
        self.process.kill()
        self.process.join(10)
        self.connection.close()


def run(queue, work, count, limit, *, reuse=True, quiet=True):
    """Yields (task, message) for what the generator `work(task)` yields, and a `Failed` if it does not finish.

    Tasks are taken from the front of the deque `queue`, which the caller may add to meanwhile.
    """
    idle, busy = [], []
    try:
        while queue or busy:
            while queue and len(busy) < count:
                busy.append(idle.pop() if idle else _Worker(work, quiet))
                busy[-1].begin(queue.popleft(), limit)
            wait([worker.connection for worker in busy], min(worker.deadline for worker in busy) - time.monotonic())
            for worker in list(busy):
                try:
                    if worker.connection.poll():
                        message = worker.connection.recv()
                    elif time.monotonic() > worker.deadline:
                        raise TimeoutError(f"no answer in {worker.working.limit:g} s")
                    else:
                        continue
                except (EOFError, OSError) as error:
                    busy.remove(worker)
                    worker.stop()
                    if not worker.failed:
                        yield worker.task, Failed(worker.working.on, str(error) or "the process died")
                    continue
                if message is None:
                    busy.remove(worker)
                    idle.append(worker) if reuse else worker.stop()
                elif isinstance(message, Working):
                    worker.expect(message)
                else:
                    worker.failed |= isinstance(message, Failed)
                    yield worker.task, message
    finally:
        for worker in idle + busy:
            worker.stop()
