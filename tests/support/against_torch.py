"""Compares an op, and its gradients, with the same thing written in PyTorch and run in float64."""

import torch

TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 2e-5}


def random(device, dtype, *shape, seed=None):
    generator = torch.Generator().manual_seed(sum(shape) if seed is None else seed)
    return torch.randn(shape, generator=generator).to(dtype).to(device)


def assert_near(got, want, tolerance, what="result"):
    """Every row is judged by its own size, or by the typical row's if it is smaller."""
    assert got.shape == want.shape, what
    if want.numel():
        sizes = want.norm(dim=-1)
        errors = (got.double().cpu() - want).norm(dim=-1) / torch.maximum(sizes, sizes.mean()).clamp(min=1e-30)
        assert errors.max() <= tolerance, f"{what}: the error is {errors.max():.2g} in row {errors.argmax()}"


def compare(op, reference, *inputs, gradients=True, tolerance=None):
    ours = [tensor.detach().requires_grad_(gradients) for tensor in inputs]
    theirs = [tensor.detach().cpu().double().requires_grad_(gradients) for tensor in inputs]
    got, want = op(*ours), reference(*theirs)
    tolerance = tolerance or TOLERANCES[inputs[0].dtype]
    assert_near(got.detach(), want.detach(), tolerance)
    if gradients:
        d_out = random(got.device, got.dtype, *got.shape, seed=7)
        got.backward(d_out)
        want.backward(d_out.cpu().double())
        for position, (mine, right) in enumerate(zip(ours, theirs)):
            assert mine.grad.dtype == mine.dtype
            assert_near(mine.grad, right.grad, tolerance, f"gradient {position}")
    return got
