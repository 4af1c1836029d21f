import shutil
from pathlib import Path

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tilewright.profiler import Profiler
from tilewright.runtime import fingerprint

FACTORS = {16: 2.0, 32: 2.0, 64: 2.0}


# The stored sample knows this function by its text, so it must stay as it is.
def doubler(n, tile):
    factor = FACTORS[tile]

    @T.prim_func
    def double(src: T.Tensor((n,), "float32"), dst: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, tile), threads=32) as block:
            for i in T.Parallel(tile):
                dst[block * tile + i] = src[block * tile + i] * factor

    return double


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """Gives the tile that is chosen where `fastest` is the fastest, and the tiles that were timed."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))

    def tune(fastest, n=128):
        timed = []

        def do_bench(profiler, function, *args, **options):
            tile = n // profiler.func.prim_func.body[-1].grid[0].high
            timed.extend([tile] * (function is None))
            return 1.0 if tile == fastest else 2.0

        monkeypatch.setattr(Profiler, "do_bench", do_bench)
        options = {"ref_prog": lambda x: x * 2, "supply_prog": lambda _: [np.arange(n, dtype=np.float32)]}
        tuned = tilewright.autotune([{"tile": tile} for tile in FACTORS], **options)
        return tuned(tilewright.jit(doubler, out_idx=[1]))(n).config["tile"], timed

    return tune


def upgrade(monkeypatch):
    monkeypatch.setattr(fingerprint, "_code", lambda _: "a later release")


def test_a_choice_in_format_1_is_still_used(tune, tmp_path):
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path, dirs_exist_ok=True)
    assert tune(fastest=64) == (32, [32])
    assert tune(fastest=64) == (32, [])
    assert tune(fastest=64, n=256) == (64, [16, 32, 64])


def test_an_inherited_choice_that_fails_its_check_is_made_again(tune, monkeypatch):
    assert tune(fastest=32)[0] == 32
    upgrade(monkeypatch)
    monkeypatch.setitem(FACTORS, 32, 3.0)
    assert tune(fastest=64) == (64, [16, 64])


def test_after_an_upgrade_an_edit_outside_the_function_is_tuned_again(tune, monkeypatch):
    assert tune(fastest=32)[0] == 32
    upgrade(monkeypatch)
    assert tune(fastest=64) == (32, [32])
    monkeypatch.setitem(FACTORS, 16, 2.001)
    assert tune(fastest=64) == (64, [16, 32, 64])
