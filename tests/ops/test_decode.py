"""Decoding over pages, of several tokens, from fp8 and with latent heads."""

from unittest import mock

import pytest
import torch

from tests.ops.test_attention import reference
from tests.support.against_torch import TOLERANCES, assert_near, random
from tests.support.modes import AS_WRITTEN, ON_GPU, every_mode, modes, on_hopper
from tilewright import TilewrightError, ops
from tilewright.ops import _launch, _tiles
from tilewright.ops.programs.attention_decode import DecodeProblem, attention_decode

plain_modes = modes(AS_WRITTEN, ON_GPU[0])


def check(device, lengths, page, tokens=1, heads=(4, 2), dim=32, dtype=torch.float16, cache=None, **options):
    """The pages are shuffled, and stored as (pages, 2, page, heads, dim). All that no sequence owns is NaN."""
    batch, width = len(lengths), -(-max(lengths) // page) + 1
    q = random("cpu", dtype, batch, tokens, heads[0], dim)
    dense = random("cpu", cache or dtype, 2, batch, width * page, heads[1], dim).double()
    table = torch.randperm(batch * width, generator=torch.Generator().manual_seed(0)).view(batch, width)
    pages = torch.empty(batch * width, 2, page, heads[1], dim, dtype=torch.float64)
    for b, length in enumerate(lengths):
        dense[:, b, length:] = torch.nan
        pages[table[b]] = dense[:, b].unflatten(1, (width, page)).transpose(0, 1)
        table[b, -(-length // page) :] = (-1, 2**31 - 1, table[0, 0])[b % 3]
    k, v = pages.to(cache or dtype).to(device).transpose(2, 3).unbind(1)
    v_dim, k_scale = options.get("v_dim"), options.get("k_scale", 1)
    counts, table = torch.tensor(lengths, dtype=torch.int32, device=device), table.int().to(device)
    got = ops.attention_decode(q.to(device), k, None if v_dim else v, counts, page_table=table, **options)

    keys = dense[0] * k_scale
    values = keys[..., :v_dim] if v_dim else dense[1] * options.get("v_scale", 1)
    shared = {"causal": True, "scale": options.get("scale"), "softcap": options.get("softcap")}
    for b, length in enumerate(lengths):
        inputs = (x.transpose(0, 1) for x in (q[b].double(), keys[b, :length], values[b, :length]))
        assert_near(got[b], reference(*inputs, **shared).transpose(0, 1), TOLERANCES[dtype], f"sequence {b}")


@every_mode
def test_pages_of_16(device):
    check(device, [1030, 17, 0, 64], 16, heads=(2, 1))


@every_mode
@pytest.mark.parametrize(("tokens", "heads", "page"), [(3, (6, 2), 48), (16, (8, 1), 128)])
def test_each_of_several_tokens_sees_no_later_one(device, tokens, heads, page, monkeypatch):
    monkeypatch.setattr(_tiles, "EXACT_SIZES", 0)
    check(device, [129, 2, 192], page, tokens, heads, dtype=torch.bfloat16)


@on_hopper
@pytest.mark.parametrize("is_exact", [False, True])
def test_the_longest_sequences_may_go_first(device, is_exact, monkeypatch):
    monkeypatch.setattr(_tiles, "EXACT_SIZES", int(is_exact))
    monkeypatch.setattr(_tiles, "attention_decode", lambda *_: {"splits": 1, "by_length": True})
    check(device, [5, 70, 0, 5, 33] * (1 if is_exact else 14), 16, heads=(2, 1))


@plain_modes
def test_lengths_outside_the_cache_each_get_a_place_in_the_order(device, monkeypatch):
    monkeypatch.setattr(_tiles, "attention_decode", lambda *_: {"splits": 1, "by_length": True})
    q, k = random(device, torch.float16, 4, 1, 32), random(device, torch.float16, 4, 1, 1, 32)
    lengths = torch.tensor([-1, 1, -(2**31), 2**31 - 1], dtype=torch.int32, device=device)
    assert torch.equal(ops.attention_decode(q, k, k, lengths), k[:, :, 0] * (lengths > 0)[:, None, None])


@every_mode
def test_an_fp8_cache(device):
    check(device, [70, 5], 16, 2, dim=64, dtype=torch.bfloat16, cache=torch.float8_e4m3fn, k_scale=0.7, v_scale=3.0)


@on_hopper
@pytest.mark.parametrize(
    "options",
    [
        {"dim": 128, "heads": (8, 1), "lengths": [1100, 0, 129]},
        {"dim": 192, "heads": (6, 2), "tokens": 7, "page": 24, "cache": torch.float8_e5m2, "softcap": 2.0},
        {"dim": 256, "heads": (9, 1), "page": 1, "dtype": torch.bfloat16, "scale": 0.3},
    ],
    ids=lambda options: str(options["dim"]),
)
def test_few_queries_of_an_fp8_cache(device, options, monkeypatch):
    monkeypatch.setattr(_tiles, "EXACT_SIZES", int(options["dim"] != 128))
    check(device, **{"lengths": [70, 5], "page": 16, "cache": torch.float8_e4m3fn} | options)


@on_hopper
@pytest.mark.parametrize(("size", "first"), [(1e20, 0), (1e-20, 4), (0, 0), (1, 1)])
def test_an_fp8_cache_takes_queries_of_any_size_and_starts_anywhere(device, size, first):
    q = (random(device, torch.bfloat16, 1, 2, 64).float() * size).bfloat16()
    k = random(device, torch.float8_e4m3fn, 1, 1, 40, 80)[..., first : first + 64]
    got = ops.attention_decode(q, k, k, k_scale=1 / (size or 1))
    keys = k[0].cpu().double()
    assert_near(got[0], reference(q[0, :, None].cpu().double(), keys / (size or 1), keys)[:, 0], 2e-2)


@every_mode
def test_latent_heads(device):
    check(device, [70, 3], 64, 2, (16, 1), 576, torch.bfloat16, v_dim=512, scale=192**-0.5)


@every_mode
def test_latent_scores_that_keep_rising(device):
    """By 1 to 16 bits for each 64 keys, so that some rows keep an old maximum for long, and others never."""
    q, k = torch.zeros(1, 16, 576).half(), random("cpu", torch.float16, 1, 1, 200, 576)
    q[0, :, -1], k[..., -1] = torch.arange(1, 17), torch.arange(200) / 64
    got = ops.attention_decode(q.to(device), k.to(device), v_dim=512, scale=0.7)
    want = reference(q[0, :, None].double(), k[0].double(), k[0, ..., :512].double(), scale=0.7)
    assert_near(got[0], want[:, 0], TOLERANCES[torch.float16])


@plain_modes
@pytest.mark.parametrize(
    "options",
    [
        {"page": 1},
        {"page": 24, "tokens": 5, "heads": (30, 1), "softcap": 2.0},
        {"page": 32, "cache": torch.float8_e5m2, "k_scale": 2.0, "softcap": 2.0},
        {"page": 16, "dim": 576, "v_dim": 512, "cache": torch.float8_e4m3fn, "k_scale": 0.5},
        {"page": 16, "dim": 320, "v_dim": 256},
    ],
    ids=lambda options: "-".join(options),
)
def test_other_forms(device, options):
    check(device, [100, 33], **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{}, {"tokens": 8}, {"cache": torch.float8_e4m3fn}, {"heads": (128, 1), "dim": 576, "v_dim": 512}],
    ids=["one token", "eight", "fp8", "latent"],
)
def test_sizes_of_models(options):
    check("cuda", [4096, 2049, 1, 777, 3000], 16, **{"heads": (32, 4), "dim": 128, "dtype": torch.bfloat16} | options)


@every_mode
def test_a_page_outside_the_cache_holds_zeros_and_a_length_ends_with_the_table(device):
    q, k, v = (random(device, torch.float16, *shape) for shape in ((2, 2, 32), (3, 1, 16, 32), (3, 1, 16, 32)))
    table = torch.tensor([[1, 3, -1, 2**31 - 1], [0, 1, 2, -(2**31)]], dtype=torch.int32, device=device)
    lengths = torch.tensor([2**31 - 1, -5], dtype=torch.int32, device=device)
    got = ops.attention_decode(q, k, v, lengths, page_table=table)
    keys, values = (torch.cat([x[1].cpu().double(), torch.zeros(1, 48, 32)], 1) for x in (k, v))
    assert_near(got[0], reference(q[0, :, None].cpu().double(), keys, values)[:, 0], 3e-3)
    assert not got[1].any()


@plain_modes
def test_a_growing_cache_is_read_in_place_by_one_kernel(device, monkeypatch):
    monkeypatch.setattr(_tiles, "EXACT_SIZES", 0)
    monkeypatch.setattr(_launch.attending, "kernel_of", spy := mock.Mock(wraps=_launch.attending.kernel_of))
    monkeypatch.setattr(torch.Tensor, "contiguous", lambda x: x if x.is_contiguous() else pytest.fail("a copy"))
    q, k = random(device, torch.float16, 2, 2, 4, 32), random(device, torch.float16, 2, 2, 90, 32)
    for length in (0, 5, 64, 70):
        cache = k[:, :, :length]
        want = reference(*(x.cpu().double() for x in (q.transpose(1, 2), cache, cache)), causal=True)
        assert_near(ops.attention_decode(q, cache, cache), want.transpose(1, 2), 3e-3)
    assert all(call == spy.call_args for call in spy.call_args_list)


def test_small_pages_load_by_tma_under_the_dense_schedule():
    problem = DecodeProblem(1, 64, 8, 128, has_lengths=True, paged=True, page_size=16)
    schedule, _ = attention_decode(problem, 4, stages=4).schedule("sm_90a")
    assert {(load.role, load.engine) for load in schedule.loads} == {("producer", "tma")}
    assert [mma.stage for mma in schedule.mmas] == [0, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": torch.ones(2, 17, 4, 8).half()}, "1 to 16 tokens"),
        ({"page_table": None}, r"`k` must have the shape \(2, any, any, 8\)"),
        ({"page_table": torch.zeros(3, 1).int()}, r"`page_table` must have the shape \(2, any\)"),
        ({"page_table": torch.zeros(2, 1).long()}, "`page_table` must be int32"),
        ({"v": torch.ones(5, 2, 16, 8).to(torch.float8_e5m2)}, "`v` must be float16"),
        ({"v": None}, "either `v`, or `v_dim`"),
        ({"v": None, "v_dim": 9}, "at most 8"),
        ({"k_scale": 0}, "`k_scale` must be above zero"),
    ],
)
def test_bad_arguments(changes, message):
    cache, table = torch.ones(5, 2, 16, 8).half(), torch.zeros(2, 1).int()
    with pytest.raises(TilewrightError, match=message):
        ops.attention_decode(**{"q": torch.ones(2, 4, 8).half(), "k": cache, "v": cache, "page_table": table} | changes)
