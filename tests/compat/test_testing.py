import numpy as np
import pytest

from tilewright import TilewrightError, testing
from tilewright.cuda import driver


def skips(marker):
    return marker.args[0]


def test_markers_skip_what_cannot_run():
    assert skips(testing.requires_cuda()) == (not driver.available())
    assert skips(testing.requires_cuda_compute_version_ge(99)) and skips(testing.requires_cuda_compute_version_lt(1))
    assert not skips(testing.requires_package("numpy")) and skips(testing.requires_package("numpy", "no_such_package"))
    with pytest.raises(TilewrightError, match="mode is 'above'"):
        testing.requires_cuda_compute_version(9, mode="above")


def test_the_seed_repeats_draws():
    draws = [(testing.set_random_seed(seed), np.random.rand())[1] for seed in (1, 2, 1)]
    assert draws[0] == draws[2] != draws[1]


def regression_of_two_sizes():
    for size in (2, 4):
        testing.process_func(lambda size: size / 8, f"size {size}", size=size)


def test_regression_prints_what_the_files_functions_recorded(capsys):
    testing.regression()
    assert capsys.readouterr().out == "size 2: 0.25 ms\nsize 4: 0.5 ms\n"
