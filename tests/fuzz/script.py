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


def arguments():
    return [
{arguments}
    ]


if __name__ == "__main__":
    kernel = tilewright.compile(program, pass_configs=PASS_CONFIGS)
    kernel(*(expected := arguments()))
    for arch, timing in ("sm_80", "early"), ("sm_80", "late"), ("sm_90a", "early"), ("sm_90a", "late"):
        print(arch, timing)
        os.environ.update(TILEWRIGHT_SIMULATE=arch, TILEWRIGHT_SIMULATE_TIMING=timing)
        kernel(*(found := arguments()))
        for param, got, wanted in zip(kernel.params, found, expected):
            np.testing.assert_array_equal(np.float64(got), np.float64(wanted), param.name)
'''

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

    def __repr__(self):
        words = set(re.findall(r"\w+", " ".join(self.body)))
        params = [param for param in self.params if not words.isdisjoint((param.name, *param.sizes))]
        return _TEXT.format(
            sizes="".join(f'{size} = T.dynamic("{size}")\n' for param in params for size in param.sizes),
            configs=dict.fromkeys(self.configs, True),
            params="\n".join(f"    {param.name}: {param.annotation}," for param in params),
            body="\n".join(f"    {line}" for line in self.body),
            arguments="\n".join(f"        {param.argument}," for param in params),
        )

    def load(self):
        """Runs the text as a module, and returns its names."""
        text, file = repr(self), f"<fuzz-{next(_numbers)}>"
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
        names = {"__name__": "fuzzed"}
        exec(compile(text, file, "exec"), names)
        return names
