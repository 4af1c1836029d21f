"""Hugging Face's GPT-2 with its attention, norms, linear layers and loss swapped for tilewright.ops.

It needs `transformers`. Without a GPU it downloads distilgpt2 and compares logits. With one it compares the gradients
of a training step, on seeded random weights, and times that step beside stock PyTorch.
"""

import copy
import statistics
import sys

import torch
import transformers
from harness import on_gpu, place
from torch import nn
from transformers.masking_utils import sdpa_mask
from transformers.pytorch_utils import Conv1D

from tilewright import ops
from tilewright.profiler import do_bench

ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu": "gelu", "relu": "relu", "silu": "silu"}


class Linear(nn.Module):
    """Takes over the parameters of an nn.Linear, or of GPT-2's Conv1D, which stores its weight transposed."""

    def __init__(self, stock):
        super().__init__()
        self.weight, self.bias, self.transposed = stock.weight, stock.bias, isinstance(stock, nn.Linear)
        self.activation = None

    def forward(self, x):
        return ops.matmul(x, self.weight.T if self.transposed else self.weight, self.bias, activation=self.activation)


class LayerNorm(nn.Module):
    def __init__(self, stock):
        super().__init__()
        self.weight, self.bias, self.eps = stock.weight, stock.bias, stock.eps

    def forward(self, x):
        return ops.layer_norm(x, self.weight, self.bias, eps=self.eps)


def attend(module, q, k, v, mask, scaling=None, dropout=0.0, **_):
    """There is no mask when attention is plainly causal."""
    if mask is not None or dropout:
        raise NotImplementedError("this attention takes no padding, no other mask and no dropout")
    if 1 < (queries := q.shape[2]) < k.shape[2]:  # the rest of a static cache is still empty
        k, v = k[:, :, :queries], v[:, :, :queries]
    return ops.attention(q, k, v, causal=module.is_causal, scale=scaling).transpose(1, 2), None


def next_token_loss(logits, labels, vocab_size, num_items_in_batch=None, ignore_index=-100, shift_labels=None, **_):
    """The op sums in float32, so the logits need no wider copy."""
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    rows, targets = logits.reshape(-1, vocab_size), shift_labels.reshape(-1)
    if num_items_in_batch is None:
        return ops.cross_entropy(rows, targets, ignore_index=ignore_index)
    return (
        ops.cross_entropy(rows, targets, ignore_index=ignore_index, reduction="none").float().sum() / num_items_in_batch
    )


transformers.AttentionInterface.register("tilewright", attend)
transformers.AttentionMaskInterface.register("tilewright", sdpa_mask)


def swap(model):
    """Changes a float16 or bfloat16 model in place. Its parameters and their names stay."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.LayerNorm | nn.Linear | Conv1D):
                setattr(parent, name, LayerNorm(child) if isinstance(child, nn.LayerNorm) else Linear(child))
    if activation := ACTIVATIONS.get(model.config.activation_function):
        for block in model.transformer.h:
            block.mlp.c_fc.activation, block.mlp.act = activation, nn.Identity()
    model.set_attn_implementation("tilewright")
    model.loss_function = next_token_loss
    return model


def stock_and_swapped(model, dtype):
    return copy.deepcopy(model).to(dtype), swap(copy.deepcopy(model).to(dtype))


def check(title, want, stock, ours):
    """Each is a dictionary of tensors. Ours may stray from float32 at most twice as far as PyTorch's own halves do."""

    def error(found, name):
        return ((found[name].float() - want[name]).norm() / want[name].norm()).item()

    for name in want:
        if not error(ours, name) <= 2 * error(stock, name) + 1e-3:
            errors = f"{error(ours, name):.2g} against PyTorch's {error(stock, name):.2g}"
            sys.exit(f"{title}, {place()}: WRONG, the error of {name} is {errors}")
    worst = [max(error(found, name) for name in want) for found in (ours, stock)]
    print(f"{title}, {place()}: right (error {worst[0]:.1g}; PyTorch in the same dtype {worst[1]:.1g})")


@torch.no_grad()
def compare_logits(name="distilbert/distilgpt2", prompt="The quick brown fox jumps over the lazy"):
    model = transformers.GPT2LMHeadModel.from_pretrained(name, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt").input_ids
    logits = [each(tokens).logits.float() for each in (model, *stock_and_swapped(model, torch.float16))]
    # A row's mean is far larger than its differences, and means nothing.
    check(f"logits of {name}", *({"logits": each - each.mean(-1, keepdim=True)} for each in logits))


def training_step(model, tokens):
    """Gives each parameter's gradient."""
    names, parameters = zip(*model.named_parameters())
    return dict(zip(names, torch.autograd.grad(model(tokens, labels=tokens, use_cache=False).loss, parameters)))


def compare_gradients(device, batch, **sizes):
    """Gives a step of the stock model and a step of the swapped one."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0, **sizes)
    with torch.device(device):
        model = transformers.GPT2LMHeadModel(config)
        tokens = torch.randint(config.vocab_size, (batch, config.n_positions))
    stock, ours = stock_and_swapped(model, torch.bfloat16)
    check("gradients of a training step", *(training_step(each, tokens) for each in (model, stock, ours)))
    return lambda: training_step(stock, tokens), lambda: training_step(ours, tokens)


def take_turns(steps, what, backend, turns):
    """A host's speed changes within a second, so the sides take short turns, and each turn gives a ratio."""
    options = {"_n_warmup": 1, "_n_repeat": 3, "backend": backend, "return_mode": "median"}
    times = [[do_bench(step, **options) for step in steps] for _ in range(turns)]
    stock, ours = map(statistics.median, zip(*times))
    ratio = statistics.median(theirs / own for theirs, own in times)
    print(f"{what} {ours:.1f} ms, and {stock:.1f} ms in stock PyTorch: {ratio:.2f} times its speed")


def race(steps):
    """A slow host may not keep the GPU busy, so the kernels' own time is given too."""
    take_turns(steps, "a step takes", "event", turns=11)
    take_turns(steps, "its kernels take", "cupti", turns=1)


if __name__ == "__main__":
    if on_gpu():
        # GPT-2 small. Its vocabulary is padded to a multiple of 64, as is usual in training: both sides gain from that.
        for batch in (16, 1):  # with one sequence, the host is the limit
            print(f"a batch of {batch}:")
            race(compare_gradients("cuda", batch, vocab_size=50304))
    else:
        compare_logits()
