"""Programs built from bundles and from separately compiled objects, run on the stand-in runtime and driver."""

import shutil

import pytest

import tilewright
from tests.aot import hosts, programs
from tests.aot.hosts import gcc, run
from tests.support.command import command
from tilewright.aot import objects
from tilewright.cuda import elf

VARIABLES = [("managed", "calls", 4, 0), ("variable", "gain", 4, 0), ("variable", "offsets", 16, 1)]
COLLECTED = ["-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"]


def registered(runtime):
    """Each fatbin's entries, once it is clear that each was ended and, at exit, unregistered."""
    fatbins = {}
    for call, fatbin, *rest in runtime.registrations:
        fatbins.setdefault(fatbin, []).append((call, *rest))
    assert all([calls[at][0] for at in (0, -2, -1)] == ["fatbin", "end", "unregister"] for calls in fatbins.values())
    return [sorted(calls[1:-2]) for calls in fatbins.values()]


def functions(entries):
    return {name.partition("_sm_")[0] for call, name, *_ in entries if call == "function"}


@pytest.fixture
def program(tmp_path, runtime, fake_driver):
    """Builds and runs a main() that returns the given expression, and gives the functions that were launched."""

    def build_and_run(expression, headers, *inputs, folders=()):
        includes = "".join(f'#include "{header}"\n' for header in headers)
        (tmp_path / "main.c").write_text(f"{includes}int main(void) {{ return {expression}; }}\n")
        gcc(tmp_path / "main.c", *inputs, *runtime.link_flags, "-ldl", "-lpthread", "-o", tmp_path / "main")
        done = runtime.run(tmp_path / "main", gpu := fake_driver(), *folders)
        assert done.returncode == 0, done.stderr
        return [launch.function.partition("_sm_")[0] for launch in gpu.launches]

    return build_and_run


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    def export(name, kernels, **options):
        return tilewright.export(kernels, tmp_path_factory.mktemp(name), name=name, mode="runtime", **options)

    (no_variables := tmp_path_factory.mktemp("source") / "empty.cu").write_text("__device__ int one() { return 1; }")
    return {
        "one": export("one", [programs.doubled, programs.boosted], link=programs.EFFECTS),
        "two": export("two", [programs.doubled]),
        "bare": export("bare", [], link=no_variables),
        "nothing": export("nothing", []),
    }


def use(bundles, *names, suffix="a"):
    return [bundles[n] / f"include/{n}.h" for n in names], *(bundles[n] / f"lib/lib{n}.{suffix}" for n in names)


CALL = "{}_doubled(NULL, (void *)4096, (void *)8192, 9)".format


@pytest.mark.parametrize("lto", [False, True], ids=["rdc", "lto"])
@pytest.mark.parametrize("form", ["driver", "runtime", "objects"])
def test_the_runtime_api_reaches_kernels_and_variables(tmp_path, runtime, fake_driver, form, lto):
    done = runtime.run(hosts.linked_program(tmp_path, form, lto=lto), gpu := fake_driver())
    assert done.returncode == 0 and done.stdout.endswith("calls: 0 in 4 bytes\n"), done.stdout + done.stderr
    assert [launch.function.split("_")[1] for launch in gpu.launches] == ["amplified", "amplified", "boosted"]
    assert gpu.calls.count("cuModuleLoadData") == 1
    variables = [[entry for entry in entries if entry[0] != "function"] for entries in registered(runtime)]
    assert variables == [VARIABLES] * (form != "driver")


@pytest.mark.parametrize(
    "flags",
    [[], COLLECTED, [*COLLECTED, "-Wl,-z,start-stop-gc"], [*COLLECTED, "-fuse-ld=gold"], ["-no-pie"]],
    ids=" ".join,
)
def test_two_bundles_from_static_archives_each_register_their_own(bundles, program, runtime, flags):
    if "-fuse-ld=gold" in flags and not shutil.which("ld.gold"):
        pytest.skip("needs gold")
    launched = program(f"{CALL('one')} || {CALL('two')}", *use(bundles, "one", "two"), *flags)
    assert launched == ["one_doubled", "two_doubled"]
    found = sorted(map(sorted, map(functions, registered(runtime))))
    assert found == [["one_boosted"], ["one_doubled"], ["two_doubled"]]


def test_shared_libraries_and_an_object_merged_by_ld(bundles, program, runtime, tmp_path):
    names, calls = list(bundles), f"{CALL('one')} || {CALL('two')} || bare_load() || nothing_load()"
    headers, *archives = use(bundles, *names)
    run("ld", "-r", "--whole-archive", *archives, "-o", tmp_path / "merged.o")
    for inputs in (use(bundles, *names, suffix="so")[1:], [tmp_path / "merged.o", *COLLECTED]):
        folders = [folder / "lib" for folder in bundles.values()]
        assert program(calls, headers, *inputs, folders=folders) == ["one_doubled", "two_doubled"]
        assert sorted(len(functions(entries)) for entries in registered(runtime)) == [0, 1, 1, 1]


def test_a_fatbin_with_no_entries_is_registered_all_the_same(bundles, program, runtime):
    assert program("bare_load()", *use(bundles, "bare"), *COLLECTED, "-Wl,-z,start-stop-gc") == []
    assert registered(runtime) == [[]]


def test_entries_have_llvms_layout_and_other_kinds_are_skipped(bundles, program, runtime, tmp_path):
    """Beside an OpenMP object and one of nvcc's."""
    nvcc = hosts.toolkit() / "bin/nvcc"
    (tmp_path / "theirs.cu").write_text('extern "C" __global__ void theirs_sm_() {}')
    run(nvcc, "-arch=sm_90", "-c", tmp_path / "theirs.cu", "-o", tmp_path / "theirs.o")
    (tmp_path / "openmp.c").write_text("""
        static char keys[2];
        __attribute__((used, aligned(8), section("tilewright_entries_two_doubled")))
        static const void *entries[2][7] = {
            {0, (void *)0x10001, &keys[0], "of_openmp", 0, 0, 0},
            {0, (void *)0x20001, &keys[1], "by_hand_sm_", 0, 0, 0}};
        int offloaded(void) {
            int ran = 0;
            #pragma omp target map(tofrom: ran)
            ran = 1;
            return ran;
        }""")
    (tmp_path / "openmp.h").write_text("int offloaded(void);")
    headers, archive = use(bundles, "two")
    inputs = ["-fopenmp", "-foffload=disable", tmp_path / "openmp.c", tmp_path / "theirs.o", archive, "-lstdc++"]
    assert program(f"{CALL('two')} || !offloaded()", [*headers, "openmp.h"], *inputs) == ["two_doubled"]
    assert sorted(map(sorted, map(functions, registered(runtime)))) == [["by_hand", "two_doubled"], ["theirs"]]


@pytest.mark.parametrize("static", [False, True])
def test_with_the_real_runtime_a_program_starts_and_exits(bundles, tmp_path, static):
    (tmp_path / "main.c").write_text('#include "one.h"\nint main(void) { return one_variable("none", 0, 0) != 1; }')
    inputs = [f"-I{bundles['one']}/include", bundles["one"] / "lib/libone.a", *hosts.real_runtime(static)]
    gcc(tmp_path / "main.c", *inputs, "-o", tmp_path / "main")
    assert run(tmp_path / "main") == ""


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """`first` and `second` both call a function of effects.cu; the `_whole` ones bring that file along."""
    folder = tmp_path_factory.mktemp("objects")
    first, second = (f"{programs.__file__}:{name}" for name in ("amplified", "boosted"))
    (folder / "rival.cu").write_text("__device__ float gain = 7;")
    for name, arguments in {
        "first": [first],
        "second": [second],
        "effects": [programs.EFFECTS, "--arch", "sm_80;sm_89;sm_90a"],
        "first_whole": [first, programs.EFFECTS],
        "second_whole": [second, programs.EFFECTS],
        "rival": [folder / "rival.cu", "--arch", "sm_80;sm_90a"],
        "narrow": [second, "--arch", "sm_80"],
    }.items():
        assert command("build", "-c", *arguments, "--name", name, "-o", folder / f"{name}.o") == 0
    return folder


@pytest.mark.parametrize("packing", ["objects", "archive", "thin archive", "ld -r", "whole"])
def test_objects_that_share_a_device_function_are_linked_and_registered_once(
    compiled, program, runtime, tmp_path, packing
):
    first, second = (name + "_whole" * (packing == "whole") for name in ("first", "second"))
    inputs = [compiled / f"{name}.o" for name in (first, second, *["effects"] * (packing != "whole"))]
    (tmp_path / "a_plain_c_file_with_a_long_name.c").write_text("int plain;")
    gcc("-c", "a_plain_c_file_with_a_long_name.c", cwd=tmp_path)
    inputs.insert(0, tmp_path / "a_plain_c_file_with_a_long_name.o")
    if "archive" in packing:
        run("ar", "rcs" + "T" * ("thin" in packing), tmp_path / "all.a", *inputs)
        inputs = [tmp_path / "all.a"]
    elif packing == "ld -r":
        run("ld", "-r", *inputs, "-o", tmp_path / "all.o")
        inputs = [tmp_path / "all.o"]
    assert command("link", *inputs, "-o", tmp_path / "device.o") == 0
    run("ar", "rcs", tmp_path / "device.a", tmp_path / "device.o")

    calls = f"{first}_amplified(NULL, (void *)4096, 9) || {second}_boosted(NULL, (void *)4096)"
    headers = [compiled / f"{name}.h" for name in (first, second)]
    launched = program(calls, headers, *inputs, tmp_path / "device.a", *COLLECTED)
    assert launched == [f"{first}_amplified", f"{second}_boosted"]
    assert [functions(entries) for entries in registered(runtime)] == [set(launched)]
    assert not elf.section((tmp_path / "main").read_bytes(), objects.SECTION)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["first.o"], "first.o uses 'gain'"),
        (["first.o", "rival.o"], "first.o uses 'amplify(float, int)', which no device code defines"),
        (["first.o", "effects.o", "rival.o"], "'gain' is defined in both effects.cu of"),
        (["first.o", "narrow.o", "effects.o"], "first.o was compiled for sm_90a, but"),
        (["first.h"], "is neither an object file nor an archive"),
        (["absent.o"], "No such file"),
    ],
)
def test_a_link_that_cannot_work_says_why(compiled, tmp_path, capsys, names, message):
    assert command("link", *(compiled / name for name in names), "-o", tmp_path / "device.o") == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_damaged_objects_and_outputs_in_the_way(compiled, tmp_path, capsys):
    data = (compiled / "effects.o").read_bytes()
    at = data.index(elf.MAGIC, 1) + 200
    for damaged in (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], data[:at]):
        (tmp_path / "bad.o").write_bytes(damaged)
        assert command("link", tmp_path / "bad.o", "-o", tmp_path / "device.o") == 1
        assert "is damaged" in capsys.readouterr().err
    (tmp_path / "mine.h").write_text("int mine;")
    assert command("build", "-c", programs.EFFECTS, "-o", tmp_path / "mine.o") == 1
    assert command("link", compiled / "effects.o", "-o", tmp_path / "mine.h") == 1
    assert capsys.readouterr().err.count("is in the way") == 2 and (tmp_path / "mine.h").read_text() == "int mine;"
