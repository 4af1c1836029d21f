"""Whatever calls came before, a call does what it would do as the first: the same launches, or the same refusal."""

import random

import pytest

import tilewright
import tilewright.language as T
from tilewright.diagnostics import ArgumentError
from tilewright.runtime import shortcut

ROWS, PITCH = T.dynamic("rows"), T.dynamic("pitch")


def doubling(source, target, **options):
    @T.prim_func
    def main(x: source, y: target):
        with T.Kernel(x.shape[0], threads=32) as row:
            for j in T.Parallel(8):
                y[row, j] = 2 * x[row, j]

    return tilewright.compile(main, **options)


def eager():
    @tilewright.jit
    def main(x, y):
        rows = T.const("rows")
        x: T.Tensor[[rows, 8], T.float32]
        y: T.Tensor[[rows, 8], T.float32]
        with T.Kernel(rows, threads=32) as row:
            for j in T.Parallel(8):
                y[row, j] = 2 * x[row, j]

    return main


def allocating():
    kernel = doubling(*[T.Tensor((ROWS, 8), "float32")] * 2, out_idx=[1])
    return lambda x, y: kernel(x)


KERNELS = {
    "fixed": lambda: doubling(*[T.Tensor((8, 8), "float32")] * 2),
    "tall": lambda: doubling(*[T.Tensor((ROWS, 8), "float32")] * 2),
    "strided": lambda: doubling(T.StridedTensor((ROWS, 8), (PITCH, 1), "float32"), T.Tensor((ROWS, 8), "float32")),
    "eager": eager,
    "allocating": allocating,
}


def change(draw, cuda, tensor, memory):
    """Gives the very same object other looks, or other memory."""

    def usually(first, *others):
        return first if draw.random() < 0.85 else draw.choice(others)

    flat = draw.choice(memory).view(usually(cuda.torch.float32, cuda.torch.int32))
    shape, strides = (usually(8, 4, 1, 0), usually(8, 4)), usually((8, 1), (16, 1), (9, 1), (1, 8), (0, 1))
    tensor.data = flat.as_strided(shape, strides, usually(0, 1, 64))


def outcome(cuda, kernel, tensors):
    cuda.gpu.clear()
    try:
        made = kernel(*tensors)
    except ArgumentError as error:
        return error.message
    names = {tensor.data_ptr(): name for name, tensor in zip("xyz", (*tensors, made)) if tensor is not None}

    def read(data):
        return int.from_bytes(data, "little") if len(data) < 8 else names.get(int.from_bytes(data, "little"), "copy")

    launches = cuda.gpu.launches
    issued = [(it.device, it.grid, it.stream, it.attributes, list(map(read, it.parameters))) for it in launches]
    return issued, made is not None and (made.shape, made.stride(), made.get_device())


@pytest.mark.parametrize("kind", KERNELS)
def test_a_call_does_not_depend_on_those_before_it(cuda, monkeypatch, kind):
    quick, plain, draw = KERNELS[kind](), KERNELS[kind](), random.Random(0)
    memory = [cuda.zeros(256) for _ in range(3)]
    tensors, launched = [cuda.zeros(8, 8), cuda.zeros(8, 8)], 0
    for _ in range(300):
        for _ in range(4):
            given = [tensors[0]] * 2 if draw.random() < 0.05 else tensors
            with monkeypatch.context() as patch:
                patch.setattr(shortcut, "checked_entry", lambda launcher, call, framework, otherwise: otherwise)
                want = outcome(cuda, plain, given)
            assert outcome(cuda, quick, given) == want
            launched += isinstance(want, tuple)
        cuda.use_stream(draw.choice([0, 0, 5, 6]))
        cuda.gpu.capture(draw.choice([5, None, None]))
        for tensor in draw.sample(tensors, draw.choice([1, 2])):
            change(draw, cuda, tensor, memory)
    assert launched > 200


def test_a_bound_call_keeps_the_memory_that_it_names(cuda):
    from torch.multiprocessing.reductions import StorageWeakRef

    x, y = cuda.zeros(8, 8), cuda.zeros(8, 8)
    y.data = cuda.zeros(8, 8)  # the stand-in's tensors are views, whose base would hold their first memory
    call, address, memory = KERNELS["fixed"]().bind(x, y), y.data_ptr(), StorageWeakRef(y.untyped_storage())
    y.data = cuda.zeros(8, 8)
    call()
    assert cuda.gpu.launches[-1].integer(1) == address and not memory.expired()
