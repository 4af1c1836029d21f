"""Calls of the program's own CUDA."""

import pytest

import tilewright.language as T
from tests.language.arrays import count, floats, halves, same, zeros
from tests.support.modes import ON_GPU, modes
from tilewright import jit

PRELUDE = """
#include <cstdint>
template <class Number> __device__ float sum(const Number* values, uint32_t count) {
    float total = 0;
    for (uint i = 0; i < count; ++i) total += (float)values[i];
    return total;
}
TL_DEVICE half_t square(half_t x) { return x * x; }
"""


@jit
def kernel(x: halves(32, 4), y: floats(32, 4)):
    with T.Kernel(1, threads=32, prelude=PRELUDE):
        T.import_source("__device__ void bump(bfloat16_t* place, int by) { *place += by; }")
        t, mine = T.get_thread_binding(), T.alloc_local(2, "bfloat16")
        y[t, 0] = T.call_extern("float32", "sum", T.access_ptr(x[t, 1], "r"), 3)  # here
        y[t, 1] = T.call_extern("float16", "square", x[t % 4, 1])
        mine[1] = 5
        T.call_extern("handle", "bump", T.tvm_access_ptr(T.type_annotation("bfloat16"), mine.data, 1, 1, 3), t)
        y[t, 2] = mine[1]
        y[t, 3] = T.popcount(T.call_extern("uint32", "__match_any_sync", 0xFFFFFFFF, t // 12))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_a_prelude_may_use_the_usual_names_of_types(arch):
    assert kernel.compile().cubin(arch).startswith(b"\x7fELF")


@modes(*ON_GPU)
def test_narrow_floats_arrive_as_numbers(mode):
    mode.run(kernel, x := count(32, 4, dtype="float16"), y := zeros(32, 4))
    t = count(32)
    same(y.T, [x[:, 1:].sum(1), x[t % 4, 1] ** 2, t + 5, [12] * 24 + [8] * 8])


def test_the_interpreter_refuses_it_by_name(refused):
    with refused("cannot call the CUDA function 'sum'"):
        kernel(count(32, 4, dtype="float16"), zeros(32, 4))
