import pytest

from tilewright import cuda


def read(text, release=None):
    return " ".join(map(str, cuda.parse_architectures(text, release)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("8.0;9.0a+PTX", "sm_80 sm_90a+PTX"),
        (' ;"9.0a + ptx" ,,\r\n8.0; ', "sm_80 sm_90a+PTX"),
        ("8.0\uff1b\u00a09.0a+PTX", "sm_80 sm_90a+PTX"),
        ("sm_90a, SM_80", "sm_80 sm_90a"),
        ("SM 80, sm90", "sm_80 sm_90"),
        ("80-real;90-virtual;100", "sm_80 compute_90 sm_100+PTX"),
        ("80-real 80-virtual sm_80", "sm_80+PTX"),
        ("12.0 8.9 10.0f", "sm_89 sm_100f sm_120"),
        ("['8.0', '8.6']", "sm_80 sm_86"),
        (["sm_80", 8.6, "9.0;9.0a"], "sm_80 sm_86 sm_90 sm_90a"),
        ("Hopper", "sm_90+PTX"),
        ("ampere Ampere+Tegra", "sm_80 sm_86+PTX sm_87 sm_88"),
        ("-gencode arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=[sm_90,compute_90]", "sm_80 sm_90+PTX"),
        ("-arch=sm_86", "sm_86"),
        ("Ada Lovelace", "sm_89+PTX"),
        ((8, 6), "sm_86"),
        ([(8, 0), (12, 0)], "sm_80 sm_120"),
        ((80, 90), "sm_80+PTX sm_90+PTX"),
    ],
)
def test_lists_as_people_type_them(text, expected):
    assert read(text) == read(expected) == expected


def test_names_follow_the_release():
    assert read("all-major", "13.0") == "sm_75 sm_80 sm_90 sm_100 sm_120+PTX"
    assert read("all-major", "11.8") == "sm_35 sm_50 sm_60 sm_70 sm_80 sm_90+PTX"
    assert read("Blackwell", "12.8") == "sm_100 sm_120+PTX"
    assert read("Blackwell") == "sm_100 sm_103 sm_120 sm_121+PTX"


def test_native_means_the_visible_gpus(fake_driver):
    fake_driver(devices=["sm_90", "sm_86", "sm_90"])
    assert read("native") == "sm_86 sm_90a"
    assert read("native+PTX", "11.8") == "sm_86 sm_90+PTX"
    fake_driver(devices=[])
    with pytest.raises(cuda.ConfigurationError, match=r"'native' means the visible GPUs, but .*NO_DEVICE"):
        read("native")


@pytest.mark.parametrize(
    ("text", "release", "words"),
    [(" ; ", None, "names no"), ("8,0", None, "'8'"), ("9.0a", "11.8", "needs 12.0"), ("Volta", "13.0", "too old")],
)
def test_a_list_that_cannot_be_used(text, release, words):
    with pytest.raises(cuda.ConfigurationError, match=words):
        read(text, release)


def test_flags_for_build_tools():
    text = "8.0 compute_86 9.0a+PTX"
    pairs = ["80,code=sm_80", "86,code=compute_86", "90a,code=sm_90a", "90a,code=compute_90a"]
    assert cuda.nvcc_flags(text) == [f"-gencode=arch=compute_{pair}" for pair in pairs]
    assert cuda.cmake_architectures(text) == "80-real;86-virtual;90a"
    assert cuda.torch_arch_list(text) == "8.0;8.6+PTX;9.0a+PTX"
    assert read(cuda.nvcc_flags(text)) == read(cuda.cmake_architectures(text)) == read(text)


@pytest.mark.parametrize(
    ("target", "gpus"),
    [
        ("sm_80", "8.0 8.6 8.9"),
        ("sm_86", "8.6 8.9"),
        ("sm_90a+PTX", "9.0"),
        ("sm_100a", "10.0"),
        ("sm_100f+PTX", "10.0 10.3"),
        ("compute_90", "9.0 10.0 10.3 12.0"),
    ],
)
def test_which_binary_runs_on_which_gpu(target, gpus):
    everything = ["7.5", "8.0", "8.6", "8.7", "8.9", "9.0", "10.0", "10.3", "12.0"]
    assert " ".join(gpu for gpu in everything if cuda.runs_on(target, gpu)) == gpus


def test_the_best_target_is_the_most_specific_cubin():
    built = "8.0 8.6+PTX 9.0 9.0a 10.0f 10.0a"
    best = [str(cuda.best_target(built, gpu)) for gpu in ("7.5", "8.9", "9.0", "10.0", "10.3", "12.0")]
    assert best == ["None", "sm_86", "sm_90a", "sm_100a", "sm_100f", "compute_86"]


def test_a_capability_may_be_the_pair_that_pytorch_gives():
    assert cuda.runs_on("8.0", (8, 6)) and cuda.capability((9, 0)).name == "Hopper"
    assert cuda.redistributable_system("12.8", "arm64", (8, 7)) == "linux-aarch64"
    assert cuda.supports_host_compiler("12.4", "gcc", (13, 2))


@pytest.mark.parametrize("card", ["H100", "A100", "rtx4090"])
def test_a_card_is_not_taken_for_the_architecture_with_its_number(card):
    with pytest.raises(cuda.ConfigurationError, match="a compute capability, not a card"):
        cuda.parse_architecture(card)
