"""Random numbers: Philox 4x32-10, with a stream for each thread."""

from __future__ import annotations

import math

from tilewright.ir.arithmetic import ZERO, apply, cast, equal, select
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.dtypes import UINT32, UINT64
from tilewright.ir.expr import Expr
from tilewright.ir.statements import Store
from tilewright.language.builder import Builder, error, inside_kernel
from tilewright.language.values.functions import cos, log, sqrt
from tilewright.language.values.scalars import Integer, Scalar, convert

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10
_GENERATORS = ("curandStatePhilox4_32_10_t", "curandStateXORWOW_t", "curandStateMRG32k3a_t")


def rng_init(
    seed: Integer, seq: Integer | None = None, off: Integer = 0, generator: str = "curandStatePhilox4_32_10_t"
) -> None:
    """Starts each thread at number `off` of stream `seq`. By default every thread of the grid has its own stream.

    Philox serves for each of cuRAND's generators.
    """
    builder = inside_kernel("T.rng_init")
    kernel = builder.in_kernel("T.rng_init")
    if generator not in _GENERATORS:
        raise error(f"the generator must be one of {', '.join(_GENERATORS)}, not {generator!r}")
    block: Expr = ZERO
    for index, extent in reversed(list(zip(kernel.block_indices, kernel.grid))):
        block = block * extent + index
    stream = cast(block * kernel.threads + kernel.thread, UINT64) if seq is None else convert(seq, UINT64)
    kernel.random_state = kernel.random_state or Buffer.of("random", [3], UINT64, Scope.LOCAL, builder.at)
    for slot, value in enumerate((convert(seed, UINT64), stream, convert(off, UINT64))):
        builder.emit(Store(kernel.random_state.load(slot), value, at=builder.at))


def _halves(value: Expr) -> list[Expr]:
    return [cast(value, UINT32), cast(apply("shr", value, 32), UINT32)]


def _philox(builder: Builder, counter: list[Expr], key: list[Expr]) -> list[Expr]:
    for step in range(_ROUNDS):
        (low_0, high_0), (low_1, high_1) = (
            _halves(builder.let("product", cast(counter[word], UINT64) * multiplier))
            for word, multiplier in zip((0, 2), _MULTIPLIERS)
        )
        key_0, key_1 = (word + step * stride for word, stride in zip(key, _KEY_STEPS))
        counter = [high_1 ^ counter[1] ^ key_0, low_1, high_0 ^ counter[3] ^ key_1, low_0]
    return counter


def rng_rand() -> Scalar:
    """The thread's next random uint32."""
    builder = inside_kernel("T.rng_rand")
    if (state := builder.in_kernel("T.rng_rand").random_state) is None:
        raise error("random numbers need a seed", "call T.rng_init(seed) first")
    name = builder.take_name("random_bits")
    seed, stream, position = (builder.let(part, state.load(slot)) for slot, part in enumerate(("seed", "stream", "at")))
    builder.emit(Store(state.load(2), position + 1, at=builder.at))
    words = _philox(builder, [*_halves(apply("shr", position, 2)), *_halves(stream)], _halves(seed))
    chosen = words[3]
    for word in (2, 1, 0):
        chosen = select(equal(apply("and", position, 3), word), words[word], chosen)
    return Scalar(builder.let(name, chosen))


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Scalar:
    """The thread's next random float32, or float64 for `bit=64`: "uniform" above 0 and up to 1, or "normal"."""
    if bit not in (32, 64) or dist not in ("uniform", "normal"):
        raise error(f'bit must be 32 or 64 and dist "uniform" or "normal", not {bit!r} and {dist!r}')
    if dist == "normal":
        return sqrt(-2 * log(rng_rand_float(bit))) * cos(2 * math.pi * rng_rand_float(bit))
    if bit == 32:
        return rng_rand().astype("float32") * 2.0**-32 + 2.0**-33
    bits = rng_rand().astype("uint64") ^ rng_rand().astype("uint64") << 21
    return bits.astype("float64") * 2.0**-53 + 2.0**-54
