"""Each rule of the language is an error at the line that breaks it. The commonest are in tests/diagnostics."""

import runpy

import pytest

import tilewright
import tilewright.language as T
from tests.language.arrays import count, ints

HEAD = """
import tilewright.language as T
n = T.dynamic("n")
@T.prim_func
def kernel(x: T.Tensor((64,), "float32"), k: T.Tensor((n,), "int32"), m: T.Tensor((32, 32), "float16")):
    with T.Kernel(1) as block:
        tile, held = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float32")
"""

# The message, and the lines of a kernel, of which the one marked, or else the last, is at fault.
MISTAKES = {
    "`y` was assigned on line 9, inside a run-time branch that has ended": "if k[0]:\n  y = x[0]\nx[1] = y",
    "`i` was assigned on line 8, inside a run-time loop": "for i in range(4):\n  pass\nx[i] = 0",
    "`i` is known only at run time.*to index a Python list": "for i in range(2):\n  x[i] = [1, 2][i]",
    "cannot be used as a Python truth value": "x[0] = sorted([x[1], x[2]])[0]",
    "`z` is not defined": "x[0] = z",
    "the loop would never end": "while 1 < 2:  # here\n  x[0] = 1",
    "cannot have an `else`": "for i in range(2):  # here\n  pass\nelse:\n  pass",
    "`break` under a run-time condition cannot leave a loop that is expanded": "for i in (0, 1):\n if k[i]:\n  break",
    "a run-time loop must be a `for` statement": "list(T.Parallel(4))",
    "a loop's step cannot be zero": "for i in range(0, 4, 0):  # here\n  pass",
    "can only choose between numbers": "T.clear(tile if k[0] else held)",
    "`//` needs integers, not float32": "x[0] = x[1] // 2",
    "`&` needs integers, not float32.*T.reinterpret": "k[0] = x[0] & 1",
    "an index must be an integer.*divide with //": "x[k[0] / 2] = 0",
    "float32 has 32 bits and int16 has 16": 'k[0] = T.reinterpret(x[0], "int16")',
    "operators work on single elements": "held = held * 2",
    "`tile` is a tile, where one number is needed": "x[0] = tile",
    "negative bound -4": "T.clear(x[-4:])",
    "a slice cannot have a step": "T.clear(x[::2])",
    "there is no broadcasting": "T.copy(x[0:32], held)",
    "the source is larger": "T.copy(m[:, :], held[0:8, :])",
    "must be a buffer, a slice or an element, not the value.*in place": "v = x[0]\nT.atomic_add(v, 1)",
    "the shape of `big` must be known at compile time": 'big = T.alloc_fragment((n,), "int32")',
    "the number of bits differs": "T.reshape(tile, (30, 32))",
    "cannot be inside T.Parallel": "for i in T.Parallel(4):\n  T.gemm(tile, tile, held)",
    "product of float16 accumulates in float32 or float16": 'T.gemm(tile, tile, T.alloc_fragment((32, 32), "int32"))',
    "accumulates in a fragment": "T.gemm(tile, tile, tile)",
    "must be a matrix": "T.gemm(tile[0, :], x, held)",
    "has no dimension 2": "T.cumsum(held, dim=2)",
    "must start from zero": 'r = T.alloc_reducer(4, "float32")\nT.fill(r, 1)',
    "atomics work on global and shared memory": "T.atomic_add(held[0, 0], 1)",
    "memory_order must be one of": 'T.atomic_add(x[0], 1, "strong")',
    "cannot be launched inside another kernel": "with T.Kernel(1):  # here\n  pass",
    "does not name warp groups of a block of 128 threads": "with T.ws(1):  # here\n  pass",
    "a barrier counts whole warps": "T.sync_threads(1, 48)",
    "`tile` is not an mbarrier": "T.barrier_arrive(tile)",
    "T.tma_copy needs a barrier to load": "T.tma_copy(m, tile)",
    "T.const belongs in eager functions": 'T.const("c")',
    "the size `other` is in no parameter's shape": 'k[0] = T.dynamic("other")',
    "the layout has shape .4, 4., unlike `held`": "T.annotate_layout({held: T.Fragment((4, 4), lambda i, j: (i, j))})",
    "is not the name of a CUDA function": 'T.call_extern("handle", "f(); g")',
    "T.ldg64 works on global memory, but `tile` is shared": "T.ldg64(tile[0, 0])",
    "T.shuffle_elect chooses among whole warps": "T.shuffle_elect(48)",
    "`mbar` is for instructions newer than Hopper": "T.gemm(tile, tile, held, mbar=tile)",
    "works on TVM's wmma scopes": "T.tvm_mma_sync()",
    "works on TVM's numbered barriers": "T.ptx_wait_barrier(0)",
    "T.kernel is one of TileLang's modules": "T.kernel(1)",
    "the generator must be one of": 'T.rng_init(0, generator="mersenne")',
    "needs a T.ptr or a 64-bit integer": "T.make_tensor(k[0], (4,))",
    "the attribute 'custom' of a program is not supported": 'T.func_attr({"custom": 1})',
    "`class` cannot be used in a kernel": "class Inner: pass",
    "ZeroDivisionError": "x[0] = 1 // 0",
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_at_its_line(refused, tmp_path, message):
    lines = MISTAKES[message] + "  # here" * ("# here" not in MISTAKES[message])
    (file := tmp_path / "mistake.py").write_text(HEAD + "".join(f"        {line}\n" for line in lines.split("\n")))
    with refused(message):
        runpy.run_path(str(file))


def test_a_tile_outside_a_kernel(refused):
    with refused("shared storage is only allowed inside a kernel"):

        @T.prim_func
        def kernel():
            T.alloc_shared(4, "int32")  # here


def test_a_result_that_is_not_returned(refused):
    @tilewright.jit
    def kernel(x: ints(4)):
        y = T.empty((4,), "int32")  # here
        with T.Kernel(1):
            T.copy(x, y)

    with refused("`y` is made by T.empty but not returned"):
        kernel(count(4))
