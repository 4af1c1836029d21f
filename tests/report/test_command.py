"""`tilewright inspect`, on scripts as people write them."""

import pytest

from tests.support.command import command as tilewright

KERNELS = """\
import sys
import tilelang
import tilelang.language as T

@tilelang.jit
def make(n):
    @T.prim_func
    def double(x: T.Tensor((n,), "float32")):
        for i in T.Parallel(n):
            x[i] *= 2
    return double

@tilelang.jit
def negate(x):
    n = T.const("n")
    x: T.Tensor[[n], T.float32]
    for i in T.Parallel(n):
        x[i] = -x[i]

"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Inspects a script with this ending. Gives the exit code, the output and the messages."""
    monkeypatch.chdir(tmp_path)

    def command(ending, *options):
        (tmp_path / "script.py").write_text(KERNELS + ending)
        return tilewright("inspect", "script.py", *options), *capsys.readouterr()

    return command


def test_each_kernel_that_the_script_makes_is_shown_once(command, tmp_path):
    ending = "if __name__ == '__main__':\n    print('chatter'), make(8), make(int(sys.argv[2])), make(n=8)"
    code, out, err = command(ending, "--arch", "ampere", "--html", "page.html", "--", "--size", "96")
    assert code == 0 and "chatter" in err and "chatter" not in out
    assert [line for line in out.splitlines() if " for sm_" in line] == [
        "double(x: float32[8]) for sm_80",
        "double(x: float32[96]) for sm_80",
    ]
    assert (tmp_path / "page.html").read_text().count("<article>") == 2


def test_a_script_that_wants_a_gpu_still_shows_what_it_made(command):
    code, out, err = command("make(8)\nraise RuntimeError('Found no NVIDIA driver')")
    assert code == 0 and "double(x: float32[8])" in out
    assert "stopped at line 21 with RuntimeError: Found no NVIDIA driver" in err


def test_named_kernels_skip_the_main_block(command):
    ending = "if __name__ == '__main__':\n    make(1)"
    code, out, _ = command(ending, "--kernel", "make(4096)", "--kernel", "negate.compile(n=7)")
    assert code == 0 and "double(x: float32[4096])" in out and "negate(x: float32[7])" in out and "[1]" not in out


def test_a_program_that_is_only_defined_is_shown(command):
    code, out, _ = command("program = make.func(5)")
    assert code == 0 and "double(x: float32[5])" in out


@pytest.mark.parametrize(
    ("ending", "options", "message"),
    [
        ("", (), "the script made no kernel\nfix: name one with --kernel"),
        ("import absent", (), "stopped at line 20 with ModuleNotFoundError: No module named 'absent', before it made"),
        ("def (", (), "SyntaxError"),
        ("", ("--kernel", "mkae(4)"), "--kernel mkae(4) fails with NameError"),
        ("", ("--kernel", "4"), "gives a value of type int, not a kernel"),
        ("make(8)", ("--arch", "sm_09a"), "did you mean 'sm_90a'"),
        ("make(8)", ("--html", "./script.py"), "script.py, which is not a page"),
        ("make(8)", ("--html", "absent/page.html"), "absent/page.html: there is no folder"),
        ("make('many')", (), "script.py:8: "),
    ],
)
def test_mistakes_are_named(command, tmp_path, ending, options, message):
    code, _, err = command(ending, *options)
    assert code == 1 and message in err and "Traceback" not in err
    assert (tmp_path / "script.py").read_text() == KERNELS + ending


def test_a_page_replaces_a_page_and_no_other_file(command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "other.py").write_text("precious")
    assert [command("make(8)", "--html", name)[0] for name in ("~/page", "page", "other.py")] == [0, 0, 1]
    assert (tmp_path / "other.py").read_text() == "precious"
