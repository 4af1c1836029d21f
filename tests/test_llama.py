"""examples/llama against transformers, on tiny random checkpoints and on a real one."""

import contextlib
import copy
import ctypes
import importlib
import json
import subprocess
import weakref
from functools import partial

import numpy as np
import pytest
import torch

from tests.aot import hosts, programs
from tests.support import remarks
from tests.support.fake_driver import fake_driver  # noqa: F401
from tests.support.modes import AS_WRITTEN, ON_GPU, SIMULATED, modes, to_numpy
from tilewright.aot import manifest
from tilewright.cuda import driver
from tilewright.ir.traverse import kernels as launches_of
from tilewright.runtime import plan

transformers = pytest.importorskip("transformers")
benchmark = importlib.import_module("benchmarks.llama")  # which puts the example on the path
checkpoint, export, generate = benchmark.checkpoint, benchmark.export, benchmark.generate
kernels = importlib.import_module("llama_kernels")

TINY = {"vocab_size": 67, "hidden_size": 64, "intermediate_size": 88, "num_hidden_layers": 2, "num_attention_heads": 4}
TINY |= {"max_position_embeddings": 32, "initializer_range": 0.15, "eos_token_id": None}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 30}
MODELS = {
    "grouped-tied": ("bfloat16", {"num_key_value_heads": 2, "tie_word_embeddings": True}),
    "llama3-sharded": (
        "float32",
        {"num_key_value_heads": 1, "head_dim": 24, "rope_theta": 100.0, "rope_scaling": LLAMA3},
    ),
    "wide": ("float16", {"hidden_size": 264, "num_attention_heads": 3, "head_dim": 8, "num_hidden_layers": 1}),
}
TOLERANCES = {"bfloat16": 2e-2, "float16": 6e-3, "float32": 1e-4}
PROMPT = [5, 66, 0, 31, 9]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For each name: a folder, and the same model in float32."""
    found = {}
    for name, (dtype, sizes) in MODELS.items():
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**copy.deepcopy(TINY | sizes)))
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.data.uniform_(0.5, 1.5)
        folder = tmp_path_factory.mktemp(name)
        model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="60KB" if "sharded" in name else "1GB")
        found[name] = folder, transformers.LlamaForCausalLM.from_pretrained(folder).float()
    assert len(list(found["llama3-sharded"][0].glob("*.safetensors"))) > 1
    return found


def decoder_of(folder, mode=AS_WRITTEN, context=None, **tiles):
    model, place = checkpoint.Checkpoint(folder, context), generate.to_torch if mode.gpu else np.asarray
    return generate.Decoder(model.shape, generate.placed(model.weights(), place), place, **tiles)


@torch.no_grad()
def check_decoding(decoder, reference, prompt, count, tolerance):
    """Gives the tokens. Each must be the first largest of logits that are near the reference's."""
    tokens, found = list(prompt), []
    for token in decoder.generate(prompt, count, burst=1):
        found.append(to_numpy(decoder.logits).copy())
        tokens.append(token)
        assert token == found[-1].argmax()
    want = reference(torch.tensor([tokens[:-1]])).logits[0, -count:].numpy()
    assert (np.linalg.norm(found - want, axis=1) <= tolerance * want.std(1) * want.shape[1] ** 0.5).all()
    return tokens[len(prompt) :]


@modes(AS_WRITTEN, *ON_GPU)
@pytest.mark.parametrize("name", MODELS)
def test_logits_are_those_of_transformers(saved, name, mode):
    """The tiles are so small that attention goes round its loop, and the last token fills the cache."""
    folder, reference = saved[name]
    with mode.active():
        decoder = decoder_of(folder, mode, context=7, splits=2, attended=32)
        check_decoding(decoder, reference, PROMPT, 3, TOLERANCES[MODELS[name][0]])


@pytest.mark.parametrize(
    ("name", "mode"), list(zip(MODELS, (SIMULATED[1], *SIMULATED))), ids=lambda value: getattr(value, "name", value)
)
def test_simulated(saved, name, mode):
    folder, reference = saved[name]
    with mode.active():
        check_decoding(decoder_of(folder, splits=2, attended=8), reference, PROMPT[:2], 2, TOLERANCES[MODELS[name][0]])


@modes(AS_WRITTEN, SIMULATED[1], ON_GPU[0])
def test_the_first_of_equal_logits_is_chosen_and_a_prompt_is_kept(mode):
    logits, tokens, position = np.full(9000, -3, "f4"), np.array([1, 2, -1], "i4"), np.zeros(1, "i4")
    logits[[8999, 4100, 4200, 8196]] = -2
    for _ in range(2):
        mode.run(kernels.make_choose(9000, 2), logits, tokens, position)
    assert (tokens.tolist(), position[0]) == ([1, 2, 4100], 2)


def test_each_kernel_loads_its_weights_before_it_waits():
    forward = kernels.make_forward(benchmark.SHAPE, "bfloat16", 1024)
    early = [[tensor.name for tensor in launch.read_early] for launch in launches_of(remarks.lowered(forward))[1:]]
    assert early == [
        ["gains", "qkv", "position"],
        ["position"],
        ["out"],
        ["gains", "gate_up"],
        ["down"],
        ["gains", "head"],
    ]
    assert not remarks.missed(forward) & {"dependent_launch", "vectors", "fragment_in_registers"}


def edited(folder, target, **changes):
    for file in folder.glob("*.safetensors*"):
        (target / file.name).symlink_to(file)
    config = json.loads((folder / "config.json").read_text()) | changes
    (target / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value != "absent"}))
    return target


def test_an_older_configuration_means_the_same(saved, tmp_path):
    folder = saved["llama3-sharded"][0]
    older = edited(folder, tmp_path, rope_parameters="absent", rope_theta=100, rope_scaling=LLAMA3)
    assert (checkpoint.Checkpoint(older).weights().turns == checkpoint.Checkpoint(folder).weights().turns).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen2"}, "model_type='qwen2' is not supported"),
        ({"attention_bias": True}, "attention_bias=True is not supported"),
        ({"hidden_act": "gelu"}, "need 'silu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn.* is not supported"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "linear.* is not supported"),
        ({"num_key_value_heads": 3}, "4 heads of size 16 on 3 key heads"),
        ({"hidden_size": "absent"}, "lacks 'hidden_size'"),
        ({"intermediate_size": 90}, r"gate_proj.weight is BF16 \[88, 64\], but must be \[90, 64\]"),
        ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
    ],
)
def test_what_is_not_supported_is_refused(saved, tmp_path, changes, message):
    with pytest.raises(SystemExit, match=message):
        export.main([str(edited(saved["grouped-tied"][0], tmp_path, **changes)), str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


@pytest.fixture
def with_words(saved, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{number}": number for number in range(70)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return partial(edited, saved["grouped-tied"][0], tmp_path)


@modes(AS_WRITTEN, ON_GPU[0])
def test_the_command_prints_text_and_ends_at_a_stop_token(saved, with_words, capsys, mode):
    want = saved["grouped-tied"][1].generate(torch.tensor([[5, 9]]), max_new_tokens=3, do_sample=False)[0].tolist()
    folder = with_words(eos_token_id=[69, want[-1]])
    generate.main([str(folder), "--prompt", "w5 w9", "--tokens", "20", *["--cpu"] * (not mode.gpu)])
    assert capsys.readouterr().out.split() == [f"w{token}" for token in want[:-1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", "w1 " * 30, "--tokens", "4"], "30 tokens and 4 more are too long for the cache of 32"),
        (["--prompt", "w1", "--context", "33"], "from 1 to the model's 32 tokens"),
        (["--prompt", ""], "must be a prompt"),
        (["--prompt", "w68"], "the token 68, but the model knows only 67"),
    ],
)
def test_a_bad_request_is_refused(with_words, arguments, message):
    with pytest.raises(SystemExit, match=message):
        generate.main([str(with_words()), "--cpu", *arguments])


@pytest.mark.network
def test_smollm2_gives_the_logits_of_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompt = transformers.AutoTokenizer.from_pretrained(name)("Once upon").input_ids
    decoder = decoder_of(name, context=8, elements=generate.INTERPRETED_ELEMENTS, splits=1)
    reference = transformers.LlamaForCausalLM.from_pretrained(name, dtype="float32")
    assert check_decoding(decoder, reference, prompt, 1, 2e-2) == [253]  # " a"


def test_a_thread_holds_only_its_own_columns_of_the_vector_that_all_rows_share():
    """With the rows spread over the warps, it holds eight times as many, and a token takes 40% longer."""
    forward = kernels.make_forward(benchmark.SHAPE, "bfloat16", benchmark.CONTEXT)
    assert max(used.registers for used in forward.resources("sm_90a")) <= 80


def test_the_benchmark_has_a_true_reference():
    work = benchmark.Work(checkpoint.Shape(2, 64, 96, 50, 4, 2, 16, 1e-5), 8, 3, "cpu")
    decoder = generate.Decoder(work.shape, work.weights, partial(generate.to_torch, device="cpu"), splits=1)
    list(decoder.generate(work.prompt, 1))
    assert work.check(decoder.logits) < 0.01
    with pytest.raises(benchmark.WrongAnswer):
        work.check(decoder.logits.roll(1))


# The C program


@pytest.fixture(scope="module")
def exported(saved, tmp_path_factory):
    arch = driver.Device(0).architecture.name if driver.available() and driver.device_count() else "sm_90a"
    export.main([str(saved["grouped-tied"][0]), str(folder := tmp_path_factory.mktemp("out")), "--arch", arch])
    return folder


def build(folder, output, *flags):
    inputs = benchmark.EXAMPLE / "main.c", f"-I{folder}/include", folder / "lib/libllama.a"
    hosts.gcc("-std=c99", *inputs, *flags, "-ldl", "-lpthread", "-o", output)
    return output


@pytest.fixture
def program(exported, fake_driver, tmp_path, monkeypatch):  # noqa: F811
    """The stand-in driver, and the C program, which will find it."""
    gpu = fake_driver()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(gpu.path.parent))
    return gpu, build(exported, tmp_path / "llama")


def interpreting(folder, model):
    """The stand-in runs no kernel. So at each token's last launch the interpreter runs on the launches' memory."""
    shape, addresses = model.shape, {}
    calls = {"forward": kernels.make_forward(shape, "bfloat16", model.context)}
    calls["choose"] = kernels.make_choose(shape.vocabulary, model.context)
    steps = {
        step["function"]: (name, step["arguments"])
        for name, kernel in manifest.read(folder)["kernels"].items()
        for variant in kernel["variants"]["sm_90a"]
        for step in plan.launches(variant["plan"]["steps"])
    }

    def array(param, address):
        dtype = np.dtype(str(param.dtype))
        memory = (ctypes.c_char * int(np.prod(param.shape) * dtype.itemsize)).from_address(address)
        return np.ndarray(param.shape, dtype, memory)

    def play(launch):
        name, arguments = steps[launch.function]
        addresses.update({(name, found["symbol"]): launch.integer(at) for at, found in enumerate(arguments)})
        for called, kernel in calls.items() if name == "choose" else ():
            kernel(*(array(param, addresses[called, f"p{at}"]) for at, param in enumerate(kernel.params)))

    return play


def test_the_c_program_makes_the_same_tokens_on_the_stand_in(saved, exported, program, tmp_path, capfd):
    (gpu, path), folder = program, saved["grouped-tied"][0]
    words = [path, exported / "weights.bin", 3, *PROMPT[:2]]
    hosts.run(*words)
    assert [6 in launch.attributes for launch in gpu.launches] == [False, *[True] * (5 * 2 + 2)] * 4

    flags = "-shared", "-fPIC", "-Dmain=run", programs.SOURCES / "redirect.c", "-Wl,--wrap=dlopen"
    library = ctypes.CDLL(build(exported, tmp_path / "llama.so", *flags))
    gpu.on_launch(interpreting(exported, checkpoint.Checkpoint(folder)))
    assert library.run(len(words), (ctypes.c_char_p * len(words))(*(str(word).encode() for word in words))) == 0
    library.fflush(None)
    assert capfd.readouterr().out.split() == list(map(str, decoder_of(folder).generate(PROMPT[:2], 3)))


def test_the_c_program_refuses_bad_input(exported, program):
    (gpu, path), weights = program, exported / "weights.bin"
    for arguments, message in [
        ([weights, 3], "usage"),
        ([weights, 32, 1, 2], "too long for the cache of 32"),
        ([weights, 1, 67], "a token must be from 0 to 66, not '67'"),
        ([weights, "x", 1], "the count must be"),
        ([exported / "absent", 1, 1], "cannot open"),
        ([exported / "manifest.json", 1, 1], "does not have the"),
    ]:
        done = subprocess.run(list(map(str, (path, *arguments))), capture_output=True, text=True)
        assert done.returncode == 1 and message in done.stderr and not done.stdout
    assert not gpu.launches


@pytest.mark.gpu
def test_the_c_program_and_a_graph_make_the_same_tokens(saved, exported, tmp_path):
    folder, reference = saved["grouped-tied"]
    want = check_decoding(decoder := decoder_of(folder, ON_GPU[0]), reference, PROMPT, 28, TOLERANCES["bfloat16"])
    path = build(exported, tmp_path / "llama")
    assert hosts.run(path, exported / "weights.bin", 28, *PROMPT).split() == list(map(str, want))
    decoder.step = benchmark.captured(decoder.step)
    assert list(decoder.generate(PROMPT, 28)) == want


def test_the_benchmarks_graph_keeps_the_tensors_of_its_step(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("Graph", (), {"replay": lambda graph: None}))
    monkeypatch.setattr(torch.cuda, "graph", contextlib.nullcontext)
    alive = weakref.ref(token := torch.ones(1))
    replay = benchmark.captured(token.zero_)
    del token
    assert alive() is not None
    del replay
    assert alive() is None
