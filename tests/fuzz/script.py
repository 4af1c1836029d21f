"""A generated program as the text of a script that needs only Tilewright and NumPy."""

import itertools
import linecache
import re
from dataclasses import dataclass

_TEXT = '''\
import os

import ml_dtypes
import numpy as np

import tilewright
import tilewright.language as T

{sizes}PASS_CONFIGS = {configs}
PARTS = {parts}


@T.prim_func
def program(
{params}
):
{body}


def array(seed, shape, dtype, pad=0, offset=0):
    """Integers from -3 to 3. Rows are `pad` elements apart, and the first lies `offset` past an aligned address."""
    dtype, padded = np.dtype(getattr(ml_dtypes, dtype, dtype)), (*shape[:-1], shape[-1] + pad)
    memory = np.zeros(int(np.prod(padded)) + offset + 64, dtype)
    first = -memory.ctypes.data % 64 // dtype.itemsize + offset
    result = memory[first : first + int(np.prod(padded))].reshape(padded)[..., : shape[-1]]
    result[...] = np.random.default_rng(seed).integers(-3, 4, shape).astype("f4")
    return result


{edges}def arguments():
    return [
{arguments}
    ]


if __name__ == "__main__":
    if PARTS:
        from tilewright.passes.place import split_k

        split_k._best_parts = lambda kernel, loop, results: max(min(PARTS, loop.extent.high), 1)
    kernel = tilewright.compile(program, pass_configs=PASS_CONFIGS)
    kernel(*(expected := arguments()))
    for arch, timing in ("sm_80", "early"), ("sm_80", "late"), ("sm_90a", "early"), ("sm_90a", "late"):
        print(arch, timing)
        os.environ.update(TILEWRIGHT_SIMULATE=arch, TILEWRIGHT_SIMULATE_TIMING=timing)
        kernel(*(found := arguments()))
        for param, got, wanted in zip(kernel.params, found, expected):
            exact = np.asarray if "int" in np.asarray(got).dtype.name else np.float64
            np.testing.assert_array_equal(exact(got), exact(wanted), param.name)
'''

_EDGES = '''\
def edges(seed, shape, dtype):
    """Values near powers of two, near the ends of the dtype's range, and just beside ties of narrower floats."""
    rng, result = np.random.default_rng(seed), array(0, shape, dtype)
    width, nudge = 8 * result.itemsize, rng.integers(-2, 3, shape)
    if "int" in dtype:
        powers = np.uint64(1) << rng.integers(0, width, shape, "u8")
        ties = powers + (powers >> rng.choice(np.uint64([8, 11, 24]), shape))
        anything = rng.integers(0, 2**64, shape, "u8") >> rng.integers(0, 64, shape, "u8")
        kinds = powers, -powers, ties, anything, 0 * powers, powers << np.uint64(width) >> np.uint64(1)
        result[...] = (np.choose(rng.integers(0, 6, shape), kinds) + nudge.astype("u8")).astype(dtype)
        return result
    ties = 1 + (2 * rng.integers(0, 4, shape) + 1) * 2.0 ** -rng.choice([3, 4, 8, 11, 24], shape)
    near = ties + nudge * 2.0 ** -(40 if width == 64 else 23)
    scaled = near * 2.0 ** rng.choice([0, 0, 1, 3, 6, 8, 15, 16, 31, 63, 127, -3, -7, -14, -24, -130], shape)
    special = rng.choice([0, 448, 464, 57344, 61440, 65504, 65520, np.inf, np.nan], shape)
    with np.errstate(all="ignore"):
        result[...] = np.where(rng.random(shape) < 0.85, scaled, special) * rng.choice([1, -1], shape)
    return result


def finite_edges(seed, shape, dtype):
    result = edges(seed, shape, dtype)
    result[~np.isfinite(result.astype("f8"))] = 1
    return result


'''

TWIN = "_twin"
"""An output whose name ends so must equal the one without that ending."""

_numbers = itertools.count()


@dataclass(frozen=True)
class Param:
    name: str
    annotation: str
    argument: str
    sizes: tuple[str, ...] = ()
    """The dynamic sizes that it binds."""


@dataclass(frozen=True, repr=False)
class Script:
    params: tuple[Param, ...]
    body: tuple[str, ...]
    configs: tuple[str, ...] = ()
    """The pass configs that are switched on."""
    is_scalar: bool = False
    """Whether its threads never meet, so that they can run one after another."""
    parts: int = 0
    """Among how many blocks a loop of MMAs is shared out where that is legal. With 0, the compiler chooses."""

    def __repr__(self):
        words = set(re.findall(r"\w+", " ".join(self.body)))
        params = [param for param in self.params if not words.isdisjoint((param.name, *param.sizes))]
        return _TEXT.format(
            sizes="".join(f'{size} = T.dynamic("{size}")\n' for param in params for size in param.sizes),
            parts=self.parts,
            edges=_EDGES * self.is_scalar,
            configs=dict.fromkeys(self.configs, True),
            params="\n".join(f"    {param.name}: {param.annotation}," for param in params),
            body="\n".join(f"    {line}" for line in self.body),
            arguments="\n".join(f"        {param.argument}," for param in params),
        )

    def load(self, package="tilewright"):
        """Runs the text as a module, and returns its names."""
        text, file = repr(self).replace("tilewright", package), f"<fuzz-{next(_numbers)}>"
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
        names = {"__name__": "fuzzed"}
        exec(compile(text, file, "exec"), names)
        return names
