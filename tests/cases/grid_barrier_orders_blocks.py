"""After T.sync_grid() every block sees what every other block wrote before it, on each trip
of a loop. The blocks can therefore not be run to completion one after another."""

import numpy as np

import tilewright
import tilewright.language as T


@tilewright.jit
def relay(blocks, width, rounds):
    @T.prim_func
    def main(state: T.Tensor((blocks, width), "int32"), mailbox: T.Tensor((blocks, width), "int32")):
        with T.Kernel(blocks, threads=128) as b:
            for r in T.serial(rounds):
                for i in T.Parallel(width):
                    mailbox[b, i] = (state[b, i] * 3 + b + r) & 1023
                T.sync_grid()
                for i in T.Parallel(width):
                    state[b, i] = mailbox[(b + 1) % blocks, width - 1 - i] + mailbox[blocks - 1 - b, i]
                T.sync_grid()

    return main


def case():
    blocks, width, rounds = 12, 256, 4
    start = np.random.default_rng(116).integers(0, 1024, (blocks, width), dtype=np.int32)
    state = start
    for r in range(rounds):
        mailbox = (state * 3 + np.arange(blocks, dtype=np.int32)[:, None] + r) & 1023
        state = np.roll(mailbox, -1, axis=0)[:, ::-1] + mailbox[::-1]
    return relay(blocks, width, rounds), [start, np.full_like(start, -7777)], {0: state, 1: mailbox}
