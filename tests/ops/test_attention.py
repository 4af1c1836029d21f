from functools import partial
from itertools import accumulate

import pytest
import torch

from tests.support.against_torch import compare, random
from tests.support.modes import AS_WRITTEN, ON_GPU, every_mode, modes
from tilewright import TilewrightError, ops
from tilewright.ops import _tiles
from tilewright.ops._launch import attending
from tilewright.ops._launch.kernels import kernel_of
from tilewright.ops.programs.attention import attention
from tilewright.ops.programs.attention_problem import AttentionProblem

plain_modes = modes(AS_WRITTEN, ON_GPU[0])


def reference(q, k, v, causal=False, window=None, scale=None, softcap=None):
    k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    behind = torch.arange(q.shape[-2])[:, None] + (k.shape[-2] - q.shape[-2]) - torch.arange(k.shape[-2])
    seen = (behind >= 0) & (behind < (window or 2**30)) if causal else torch.ones_like(behind, dtype=torch.bool)
    return (scores.masked_fill(~seen, -1e30).softmax(-1) * seen) @ v


def tensors(device, batch, heads, kv_heads, seq_q, seq_k, dim, dtype=torch.float16):
    q = random(device, dtype, batch, heads, seq_q, dim, seed=1)
    return q, *(random(device, dtype, batch, kv_heads, seq_k, dim, seed=seed) for seed in (2, 3))


def check(inputs, gradients=True, **options):
    return compare(partial(ops.attention, **options), partial(reference, **options), *inputs, gradients=gradients)


@every_mode
def test_causal_grouped_query_attention_and_its_gradients(device):
    check(tensors(device, 1, 2, 1, 150, 150, 64, torch.bfloat16), causal=True)


@plain_modes
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((2, 2, 2, 128, 256, 32), {}),
        ((1, 1, 1, 70, 141, 40), {"scale": 0.3}),
        ((1, 1, 1, 30, 290, 32), {"causal": True}),
        ((1, 1, 1, 290, 100, 32), {"causal": True}),
        ((1, 1, 1, 400, 400, 32), {"causal": True, "window": 50}),
        ((1, 1, 1, 140, 140, 32), {"causal": True, "softcap": 2.0}),
        ((1, 1, 1, 40, 40, 256), {}),
    ],
    ids=["whole tiles", "ragged", "more keys", "queries that see nothing", "window", "soft cap", "largest head"],
)
def test_options(device, sizes, options):
    check(tensors(device, *sizes), **options)


@plain_modes
def test_padding_does_not_count_when_all_scores_are_very_low(device):
    q, k, v = tensors(device, 1, 1, 1, 20, 20, 32)
    compare(ops.attention, reference, q / 8 + 5, k / 8 - 5, v, tolerance=5e-2)


@plain_modes
def test_heads_stored_last_stay_so(device):
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors(device, 2, 4, 2, 70, 70, 32)]
    assert check(inputs, causal=True).transpose(1, 2).is_contiguous()


@every_mode
@pytest.mark.parametrize(("before", "after", "in_place"), [(0, 0, True), (8, 16, True), (3, 5, False), (0, 3, False)])
@pytest.mark.parametrize("exact_sizes", [0, 4])
def test_slices_of_a_fused_projection(device, monkeypatch, before, after, in_place, exact_sizes):
    def sliced(attend, fused):
        heads = fused[..., before : before + 4 * 32].unflatten(-1, (4, 32)).transpose(1, 2)
        return attend(*heads.split((2, 1, 1), dim=1), causal=True)

    def noting(program, problem, *args, **tiles):
        pitches.append(problem.pitches)
        return kernel_of(program, problem, *args, **tiles)

    width, pitches = before + 4 * 32 + after, []
    monkeypatch.setattr(_tiles, "EXACT_SIZES", exact_sizes)
    monkeypatch.setattr(attending, "kernel_of", noting)
    compare(partial(sliced, ops.attention), partial(sliced, reference), random(device, torch.float16, 2, 70, width))
    assert set(pitches) == {(width,) * 3 if in_place else None}


@every_mode
def test_sizes_read_at_run_time(device, monkeypatch):
    monkeypatch.setattr(_tiles, "EXACT_SIZES", 0)
    check(tensors(device, 2, 1, 1, 40, 133, 32), causal=True)


@every_mode
def test_deterministic_gradients(device, deterministic):
    check(tensors(device, 1, 1, 1, 140, 170, 32), causal=True, window=90)


@pytest.mark.gpu
@pytest.mark.parametrize(("seq", "dim"), [(1000, 128), (2100, 64)])
@pytest.mark.parametrize("causal", [False, True])
def test_larger_sizes(seq, dim, causal):
    check(tensors("cuda", 2, 4, 2, seq, seq, dim, torch.bfloat16), causal=causal)


def packed(device, q_lengths, k_lengths, dim=32):
    """`q`, `k` and `v` of sequences that lie end to end, and their starts."""
    inputs = tensors(device, 1, 2, 1, sum(q_lengths), sum(k_lengths), dim)
    starts = [torch.tensor([0, *accumulate(x)], dtype=torch.int32, device=device) for x in (q_lengths, k_lengths)]
    return [x[0].transpose(0, 1).contiguous() for x in inputs], starts


def check_packed(device, q_lengths, k_lengths, dim=32, tolerance=None, **options):
    inputs, starts = packed(device, q_lengths, k_lengths, dim)

    def one_by_one(q, k, v):
        sequences = zip(q.split(q_lengths), k.split(k_lengths), v.split(k_lengths))
        return torch.cat([reference(*(x.transpose(0, 1) for x in s), **options).transpose(0, 1) for s in sequences])

    compare(lambda *inputs: ops.attention_varlen(*inputs, *starts, **options), one_by_one, *inputs, tolerance=tolerance)


@every_mode
def test_variable_length_of_a_fused_projection(device):
    lengths, starts = (5, 133, 20), torch.tensor([0, 5, 138, 158], dtype=torch.int32, device=device)

    def together(fused):
        return ops.attention_varlen(*fused.split((2, 1, 1), dim=1), starts, causal=True)

    def one_by_one(fused):
        sequences = (rows.transpose(0, 1).split((2, 1, 1)) for rows in fused.split(lengths))
        return torch.cat([reference(*inputs, causal=True).transpose(0, 1) for inputs in sequences])

    compare(together, one_by_one, random(device, torch.float16, 158, 4, 32))


@every_mode
def test_variable_length(device):
    check_packed(device, (5, 0, 133, 20, 3), (9, 4, 140, 20, 0), causal=True)


@plain_modes
@pytest.mark.parametrize("options", [{}, {"causal": True, "window": 70}, {"softcap": 2.0}], ids=str)
@pytest.mark.parametrize("repeatable", [False, True])
def test_variable_length_with_options(device, options, repeatable, request):
    if repeatable:
        request.getfixturevalue("deterministic")
    check_packed(device, (300, 1, 128, 70), (270, 130, 256, 30), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_long_packed_sequences(dim):
    # The first rows of dQ are differences of nearly equal terms.
    check_packed("cuda", (2100, 517, 1024, 1), (2100, 517, 1024, 1), dim, tolerance=1e-2, causal=True)


def check_that_neighbours_change_nothing(device, **options):
    """Of the middle sequence's result and gradients."""
    (q, k, v), starts = packed(device, (9, 70, 5), (3, 140, 11))
    d_out, queries, keys = random(device, q.dtype, *q.shape), slice(9, 79), slice(3, 143)

    def results():
        inputs = [x.clone().requires_grad_() for x in (q, k, v)]
        out = ops.attention_varlen(*inputs, *starts, **options)
        dq, dk, dv = torch.autograd.grad(out, inputs, d_out)
        return out[queries], dq[queries], dk[keys], dv[keys]

    want = results()
    for tensor, own in ((q, queries), (d_out, queries), (k, keys), (v, keys)):
        tensor[: own.start], tensor[own.stop :] = torch.inf, torch.nan
    torch.testing.assert_close(results(), want)


@every_mode
@pytest.mark.parametrize("causal", [False, True])
def test_a_packed_sequence_sees_nothing_of_its_neighbours(device, causal):
    check_that_neighbours_change_nothing(device, causal=causal)


@every_mode
def test_nor_do_its_deterministic_gradients(device, deterministic, monkeypatch):
    monkeypatch.setattr(_tiles, "EXACT_SIZES", 0)
    check_that_neighbours_change_nothing(device, causal=True, window=100, softcap=3.0)


@every_mode
def test_a_batch_entry_sees_nothing_of_its_neighbours(device):
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors(device, 3, 2, 1, 20, 27, 24)]

    def results():
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = ops.attention(*leaves)
        decoded = ops.attention_decode(inputs[0][:, :, 0], *inputs[1:])
        return [x[1] for x in (out, decoded, *torch.autograd.grad(out, leaves, inputs[0]))]

    want = results()
    for tensor in inputs:
        tensor[0], tensor[2] = torch.inf, torch.nan
    torch.testing.assert_close(results(), want)


def test_packed_sequences_keep_the_dense_schedule():
    problem = AttentionProblem(None, 16, 16, None, None, 128, layout="bshd", causal=True, longest=4096)
    (schedule,) = attention(problem).schedule("sm_90a")
    assert ("v", "producer", "tma", 2) in [(e.name, e.role, e.engine, e.versions) for e in schedule.loads]
    assert [mma.stage for mma in schedule.mmas] == [0, 1]


@every_mode
def test_decode_ignores_what_lies_past_each_length(device):
    lengths = [1030, 64, 0]
    q, k, v = tensors(device, 3, 3, 1, 1, 1100, 32)
    for b, length in enumerate(lengths):
        k[b, :, length:] = v[b, :, length:] = torch.nan

    def one_by_one(q, k, v):
        return torch.stack([reference(q[b, :, None], k[b, :, :n], v[b, :, :n])[:, 0] for b, n in enumerate(lengths)])

    op = partial(ops.attention_decode, lengths=torch.tensor(lengths, dtype=torch.int32, device=device))
    compare(op, one_by_one, q[:, :, 0], k, v, gradients=False)


@plain_modes
def test_decode_with_more_heads_in_a_group_than_a_tile_has_rows(device):
    q, k, v = tensors(device, 1, 140, 2, 1, 100, 32)
    k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v))
    op = partial(ops.attention_decode, softcap=3.0)
    compare(op, lambda q, *kv: reference(q[:, :, None], *kv, softcap=3.0)[:, :, 0], q[:, :, 0], k, v, gradients=False)


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((1, 3, 2, 4, 4, 8), {}, "3 query heads cannot share 2"),
        ((1, 1, 1, 4, 4, 300), {}, "1 to 256 elements"),
        ((1, 1, 1, 4, 4, 8, torch.float32), {}, "`q` must be bfloat16 or float16"),
        ((1, 1, 1, 4, 4, 8), {"scale": 0.0}, "`scale` must be above zero"),
        ((1, 1, 1, 4, 4, 8), {"window": 2}, "needs `causal=True`"),
    ],
)
def test_bad_arguments(sizes, options, message):
    with pytest.raises(TilewrightError, match=message):
        ops.attention(*tensors("cpu", *sizes), **options)


@pytest.mark.parametrize(
    ("starts", "longest", "message"),
    [([0, 3, 9], None, "rise from 0 to 10"), ([0, 12, 10], None, "rise from 0"), ([0, 3, 10], 6, "has 7 rows")],
)
def test_bad_starts(starts, longest, message):
    x = torch.zeros(10, 1, 8, dtype=torch.float16)
    with pytest.raises(TilewrightError, match=message):
        ops.attention_varlen(x, x, x, torch.tensor(starts, dtype=torch.int32), longest=longest)
