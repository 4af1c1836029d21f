"""Times examples/llama on random weights of Llama-3.2-1B's shape, in bfloat16, around 512 tokens of context.

    python -m benchmarks.llama

Every side's logits are first checked against plain PyTorch in float32. The weights are 50 times the size of L2, so
nothing is flushed. A ratio is the other side's time over Tilewright's.
"""

import argparse
import importlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.case import WrongAnswer
from benchmarks.programs import ROOT
from tilewright.cuda import driver

EXAMPLE = ROOT / "examples/llama"
sys.path.insert(0, str(EXAMPLE))
checkpoint, export, generate = map(importlib.import_module, ("checkpoint", "export", "generate"))

SHAPE = checkpoint.Shape(16, 2048, 8192, 128256, 32, 8, 64, 1e-5)
FIRST, STEPS, CONTEXT = 480, 64, 576
"""The timed positions have 512 in their middle. PyTorch attends over the whole cache, so that is kept short."""
TOLERANCE = 0.02
MEMORY_KILOHERTZ, MEMORY_BUS_BITS = 36, 37


def random_weights(shape, context, device):
    layers, width, hidden, vocabulary, heads, kv_heads, dim, _ = shape
    torch.manual_seed(0)

    def matrix(*sides):
        return torch.empty(sides, dtype=torch.bfloat16, device=device).normal_(0, sides[-1] ** -0.5)

    embedding, gains = matrix(vocabulary, width), 1 + matrix(2 * layers + 1, width)
    attention = matrix(layers, (heads + 2 * kv_heads) * dim, width), matrix(layers, width, heads * dim)
    mlp = matrix(layers, 2 * hidden, width), matrix(layers, width, hidden)
    turns = torch.from_numpy(checkpoint.turns_of(5e5 ** -(np.arange(0, dim, 2) / dim), context)).to(device)
    return checkpoint.Weights(embedding, gains, *attention, *mlp, embedding, turns)


def normed_product(x, gain, matrix, epsilon):
    return F.linear(F.rms_norm(x, x.shape[-1:], gain.to(x.dtype), epsilon), matrix.to(x.dtype))


def decoder_layer(shape, x, cache, positions, turns, gains, qkv, out, gate_up, down):
    dtype, heads, kv_heads = x.dtype, shape.heads, shape.kv_heads
    cos, sin = turns[positions].unbind(-1)
    visible = torch.arange(len(turns), device=x.device) <= positions[:, None]
    projected = normed_product(x, gains[0], qkv, shape.epsilon).unflatten(1, (-1, shape.head_dim)).transpose(0, 1)
    even, odd = projected[: heads + kv_heads, :, 0::2], projected[: heads + kv_heads, :, 1::2]
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).to(dtype)
    cache[:, positions] = torch.cat([turned[heads:], projected[heads + kv_heads :]])
    q, k, v = turned[None, :heads], cache[None, :kv_heads], cache[None, kv_heads:]
    attended = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)[0].transpose(0, 1).flatten(1)
    x = x + F.linear(attended, out.to(dtype))
    both = normed_product(x, gains[1], gate_up, shape.epsilon)
    return x + F.linear(F.silu(both[:, 0::2]) * both[:, 1::2], down.to(dtype))


def in_pytorch(shape, weights, caches, tokens, positions, layer=decoder_layer, score=normed_product):
    """The logits after the last of these tokens. It computes in the dtype of the layers' `caches`."""
    x = weights.embedding[tokens].to(caches[0].dtype)
    own = zip(weights.gains[:-1].split(2), weights.qkv, weights.out, weights.gate_up, weights.down)
    for cache, matrices in zip(caches, own):
        x = layer(shape, x, cache, positions, weights.turns, *matrices)
    return score(x[-1:], weights.gains[-1], weights.head, shape.epsilon)[0]


class Work:
    """The weights, a prompt that ends in the middle of the timed positions, and the logits that follow it."""

    def __init__(self, shape=SHAPE, context=CONTEXT, length=FIRST + STEPS // 2, device="cuda"):
        self.shape, self.weights = shape, random_weights(shape, context, device)
        self.tokens, self.positions = (
            torch.randint(shape.vocabulary, (length,)).to(device),
            torch.arange(length).to(device),
        )
        self.prompt = self.tokens.tolist()
        self.want = in_pytorch(shape, self.weights, self.caches(torch.float32), self.tokens, self.positions)

    def caches(self, dtype):
        sides = 2 * self.shape.kv_heads, len(self.weights.turns), self.shape.head_dim
        return [torch.zeros(sides, dtype=dtype, device=self.tokens.device) for _ in range(self.shape.layers)]

    def check(self, logits, tolerance=TOLERANCE):
        if not (error := ((logits.float() - self.want).norm() / self.want.norm()).item()) <= tolerance:
            raise WrongAnswer(f"the error is {error:.2g}, and at most {tolerance:g} is allowed")
        return error

    def share_of_peak(self, seconds):
        attribute = driver.current_device().attribute
        peak = 2 * attribute(MEMORY_KILOHERTZ) * 1e3 * attribute(MEMORY_BUS_BITS) / 8
        return sum(array.nbytes for array in self.weights[1:-1]) / seconds / peak


def captured(step):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    graph.step = step  # a graph has only the addresses of the tensors that the step holds
    return graph.replay


def seconds_a_token(step, position, rounds):
    samples = []
    for _ in range(rounds):
        position.fill_(FIRST - 1)
        step()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in "se")
        start.record()
        for _ in range(STEPS):
            step()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1e3 / STEPS)
    return statistics.median(samples)


def compiled_pytorch(work, is_tuned):
    """A step in a graph, and the position that it advances. Tuning also turns cuBLAS's products into fused reductions.

    The layers share one compiled function, which keeps compiling short. Each ends on a product and starts on a norm of
    that, so there is nothing to fuse between them.
    """
    shape, weights, caches = work.shape, work.weights, work.caches(torch.bfloat16)
    in_pytorch(shape, weights, caches, work.tokens, work.positions)
    token, position = work.tokens[-1:].clone(), work.positions[-1:].clone()

    def choose(logits):
        token.copy_(logits.argmax())
        position.add_(1)

    torch.compiler.reset()
    options = {"fullgraph": True, "dynamic": False, "options": {"coordinate_descent_tuning": is_tuned}}
    layer, score, advance = (torch.compile(part, **options) for part in (decoder_layer, normed_product, choose))

    def step():
        advance(logits := in_pytorch(shape, weights, caches, token, position, layer, score))
        return logits

    work.check(step(), 5 * TOLERANCE)  # it rounds every intermediate to bfloat16
    return captured(step), position


def race_c_program(work, decoder, folder):
    """Against the library in `folder`. Both sides' times cover the prompt too."""
    arrays = generate.placed(work.weights, lambda tensor: tensor.view(torch.int16).cpu().numpy())
    export.export_weights(work.shape, arrays, folder)
    inputs = [EXAMPLE / "main.c", f"-I{folder}/include", folder / "lib/libllama.a", "-ldl", "-lpthread"]
    subprocess.run(["gcc", "-O2", *inputs, "-o", folder / "llama"], check=True)
    command = [folder / "llama", folder / "weights.bin", *map(str, (STEPS, *work.prompt))]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout)
    timing, ids = done.stdout.splitlines()
    began = time.perf_counter()
    made = list(decoder.generate(work.prompt, STEPS))
    in_python, in_c = (time.perf_counter() - began) / (len(work.prompt) + STEPS - 1) * 1e6, float(timing.split()[0])
    if ids.split() != list(map(str, made)):
        raise WrongAnswer(f"the C program makes {ids}, and Python {made}")
    print(f"the C program: the same tokens, {in_c:.0f} us each, {in_python / in_c:.3f} times the speed of generate.py")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.llama", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help=f"runs of {STEPS} tokens, of which the median counts")
    parser.add_argument("--no-compile", action="store_true", help="leave out compiled PyTorch, which takes a minute")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    work = Work()
    decoder = generate.Decoder(SHAPE, work.weights, generate.to_torch)
    list(decoder.generate(work.prompt, 1))
    print(f"on the {torch.cuda.get_device_name()}: right (error {work.check(decoder.logits):.1g})")
    for title, step in (("in calls", decoder.step), ("in a graph", captured(decoder.step))):
        ours = seconds_a_token(step, decoder.position, options.rounds)
        print(f"{title}: {ours * 1e6:.0f} us a token, {work.share_of_peak(ours):.3f} of peak bandwidth", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        export.export_kernels(SHAPE, "bfloat16", CONTEXT, folder, [driver.current_device().architecture.name])
        race_c_program(work, decoder, Path(folder))
    for title, is_tuned in () if options.no_compile else (("compiled", False), ("compiled and tuned", True)):
        theirs = seconds_a_token(*compiled_pytorch(work, is_tuned), options.rounds)
        print(f"PyTorch, {title}, in a graph: {theirs * 1e6:.0f} us a token, ratio {theirs / ours:.3f}", flush=True)


if __name__ == "__main__":
    main()
