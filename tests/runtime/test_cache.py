import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tilewright.cli import main
from tilewright.diagnostics import TilewrightWarning
from tilewright.runtime import cache, fingerprint

KEY = fingerprint.digest("one")
ENTRY = cache.Entry({"kind": "kernel", "name": "add", "for": "sm_90a"}, b"\n\0binary\n")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "deep" / "cache"))
    return cache.folder()


def test_an_entry_is_made_once_and_is_private(folder):
    assert cache.fetch(KEY, lambda: ENTRY) == cache.fetch(KEY, pytest.fail) == ENTRY
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))


@pytest.mark.parametrize("damage", [lambda data: data[:-3], lambda data: b"", lambda data: data[:-1] + b"!"])
def test_a_damaged_entry_is_made_again(folder, damage):
    cache.write(KEY, ENTRY)
    file = folder / f"{KEY}.entry"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.warns(TilewrightWarning, match="damaged"):
        assert cache.fetch(KEY, lambda: ENTRY) == ENTRY
    assert cache.read(KEY) == ENTRY


def test_a_folder_that_cannot_be_made_costs_a_warning(folder):
    folder.parent.write_text("a file is in the way")
    with pytest.warns(TilewrightWarning, match="cannot write to the cache"):
        assert cache.fetch(KEY, lambda: ENTRY) == ENTRY


def test_a_read_only_folder_still_serves_what_it_holds(folder, monkeypatch):
    def read_only(*args, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    cache.write(KEY, ENTRY)
    for name in ("open", "utime", "unlink"):  # permissions would not stop root
        monkeypatch.setattr(os, name, read_only)
    assert cache.fetch(KEY, pytest.fail) == ENTRY
    with pytest.warns(TilewrightWarning, match="Read-only file system"):
        assert cache.fetch(fingerprint.digest("another"), lambda: ENTRY) == ENTRY


def test_a_full_disk_costs_a_warning_and_leaves_nothing(folder, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", full)
    with pytest.warns(TilewrightWarning, match="No space left"):
        assert cache.fetch(KEY, lambda: ENTRY) == ENTRY
    assert {file.suffix for file in folder.iterdir()} <= {".lock"}


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_LIMIT", "3.5 KiB")
    keys = [fingerprint.digest(str(number)) for number in range(4)]
    for age, key in enumerate(keys[:3]):
        cache.write(key, cache.Entry({}, bytes(1000)))
        os.utime(folder / f"{key}.entry", (age, age))
    cache.read(keys[0])
    cache.write(keys[3], cache.Entry({}, bytes(1000)))
    assert [cache.read(key) is not None for key in keys] == [True, False, True, True]


WORKER = """
import os, sys, time
from tilewright.runtime import cache
def make():
    print("making", flush=True)
    time.sleep(float(sys.argv[2]))
    return cache.Entry({"maker": os.getpid()})
print(cache.fetch(sys.argv[1], make).header["maker"])
"""


def start(seconds, preamble=""):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-B", "-c", preamble + WORKER, KEY, str(seconds)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)


def test_sixteen_processes_make_one_entry_once_even_if_the_first_is_killed():
    with start(100) as doomed:
        assert doomed.stdout.readline() == "making\n"
        workers = [start(0.3) for _ in range(16)]
        time.sleep(0.5)
        doomed.kill()
    lines = [line for worker in workers for line in worker.communicate()[0].split()]
    assert len(lines) == 17 and lines.count("making") == 1 and len(set(lines)) == 2


def test_a_process_killed_while_writing_leaves_nothing_that_is_read_or_kept(folder):
    limited = "import resource as r, signal as s; r.setrlimit(r.RLIMIT_FSIZE, (70, 70)); s.signal(s.SIGXFSZ, s.SIG_DFL)"
    with start(0, f"{limited}; r.setrlimit(r.RLIMIT_CORE, (0, 0))") as doomed:
        assert doomed.wait() == -signal.SIGXFSZ
    (partial,) = folder.glob("*.partial")
    assert partial.stat().st_size == 70
    os.utime(partial, (0, 0))
    assert cache.fetch(KEY, lambda: ENTRY) == cache.read(KEY) == ENTRY and not partial.exists()


def test_a_header_changes_the_key_at_any_depth(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "outer.h").write_text('#include "inner.h"\n#include <cuda_fp16.h>')
    keys = set()
    for value in (1, 2):
        (tmp_path / "sub" / "inner.h").write_text(f'#define VALUE {value}\n#include "outer.h"')
        keys.add(fingerprint.of_headers(["#include <sub/outer.h>"], [f"-I{tmp_path}"]))
        keys.add(fingerprint.of_headers([], ["-include", str(tmp_path / "sub" / "inner.h")]))
    assert len(keys) == 4
    assert fingerprint.of_headers(["#include CHOSEN"], []) is None


def test_the_command_lists_and_clears_only_the_caches_own_files(folder, capsys):
    def command(*words):
        with pytest.raises(SystemExit, match="0"):
            main(["cache", *words])
        return capsys.readouterr().out

    assert "0 entries" in command()
    cache.write(KEY, ENTRY)
    (folder / "notes.entry").write_text("the user's")
    assert "sm_90a" in command("list")
    assert [entry["name"] for entry in json.loads(command("--json"))["entries"]] == ["add"]
    assert "removed 1 entry" in command("clear")
    assert [file.name for file in folder.iterdir()] == ["notes.entry"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("directive", ["#include", "/* a\n b */ #include", "\f# /* c */ include", "#inc\\\r\nlude"])
def test_an_include_is_seen_however_it_is_written(tmp_path, directive, encoding):
    (tmp_path / "outer.h").write_bytes(f'{directive} "inner.h"\r\n'.encode(encoding))
    keys = set()
    for value in "12":
        (tmp_path / "inner.h").write_text(value)
        keys.add(fingerprint.of_headers(["#include <outer.h>"], [f"-I{tmp_path}"]))
    assert len(keys) == 2


@pytest.mark.parametrize("words", [["--json", "list"], ["list", "--json"]])
def test_json_may_be_asked_for_on_either_side(words, capsys):
    with pytest.raises(SystemExit):
        main(["cache", *words])
    assert json.loads(capsys.readouterr().out)["entries"] == []
