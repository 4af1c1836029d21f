"""An atomic whose previous value is given a name runs once, however often the name is then
used in conditions, indices and stored values."""

import numpy as np

import tilewright
import tilewright.language as T


@tilewright.jit
def take_seats(count, seats):
    @T.prim_func
    def main(
        wanted: T.Tensor((count,), "int32"),
        issued: T.Tensor((1,), "int32"),
        plan: T.Tensor((seats,), "int32"),
        turned_away: T.Tensor((1,), "int32"),
    ):
        with T.Kernel(count // 128, threads=128) as b:
            for i in T.Parallel(128):
                if wanted[b * 128 + i] != 0:
                    ticket = T.atomic_add(issued[0], 1, return_prev=True)
                    if ticket < seats:
                        plan[ticket] = ticket * ticket + 3
                    else:
                        T.atomic_add(turned_away[0], ticket)

    return main


def case():
    count, seats = 768, 300
    wanted = (np.random.default_rng(112).random(count) < 0.6).astype(np.int32)
    tickets = np.arange(wanted.sum(), dtype=np.int32)
    inputs = [wanted, np.zeros(1, np.int32), np.full(seats, -7777, np.int32), np.zeros(1, np.int32)]
    want = {
        1: np.array([tickets.size], np.int32),
        2: tickets[:seats] ** 2 + 3,
        3: np.array([tickets[seats:].sum()], np.int32),
    }
    return take_seats(count, seats), inputs, want
