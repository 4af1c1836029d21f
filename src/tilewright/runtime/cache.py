"""The disk cache, which many processes and machines may share.

An entry is one file: a checksum line, a line of JSON, then bytes. It appears by a rename, so a reader takes no lock and
sees all of it or none. Whatever goes wrong here costs a rebuild and a warning, never the call. Later releases must
read this form, since the autotuner's choices are kept in it.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.diagnostics import warn

DEFAULT_LIMIT_BYTES = 2 << 30
_PATIENCE_SECONDS = 600
"""How long to wait for another process to build the same entry, and after which a half-written file is abandoned."""
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.(entry|lock|[0-9a-f]+\.partial)")

_enabled = True


class Entry(NamedTuple):
    header: dict[str, Any]
    data: bytes = b""


def enable_cache() -> None:
    """Undoes `disable_cache`."""
    global _enabled
    _enabled = True


def disable_cache() -> None:
    """Stops this process from reading and writing the disk cache."""
    global _enabled
    _enabled = False


def is_cache_enabled() -> bool:
    """Whether this process reads and writes the disk cache."""
    return _enabled


def folder() -> Path:
    if chosen := os.environ.get("TILEWRIGHT_CACHE_DIR", "").strip():
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tilewright")


def limit_bytes() -> int:
    text = os.environ.get("TILEWRIGHT_CACHE_LIMIT", "").strip()
    if found := re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", text.lower()):
        return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))
    if text:
        warn(f"TILEWRIGHT_CACHE_LIMIT is {text!r}, which is no size, so the limit is 2G", fix="write it like 500M")
    return DEFAULT_LIMIT_BYTES


def read_file(file: Path) -> Entry | None:
    """None if it is damaged."""
    checksum, _, content = file.read_bytes().partition(b"\n")
    if hashlib.sha256(content).hexdigest().encode() != checksum:
        return None
    header, _, data = content.partition(b"\n")
    return Entry(json.loads(header), data)


def read(key: str) -> Entry | None:
    file = folder() / f"{key}.entry"
    if not _enabled:
        return None
    try:
        entry = read_file(file)
    except OSError:
        return None
    if entry is None:
        warn(f"the cache entry {file} is damaged, so it is made again")
    else:
        with suppress(OSError):
            os.utime(file)  # the least recently used entries go first
    return entry


def write(key: str, entry: Entry) -> None:
    if not _enabled:
        return
    content = json.dumps(entry.header).encode() + b"\n" + entry.data
    partial = folder() / f"{key}.{os.urandom(8).hex()}.partial"
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _file_mode()), "wb") as stream:
            stream.write(hashlib.sha256(content).hexdigest().encode() + b"\n" + content)
        partial.replace(folder() / f"{key}.entry")
        _trim()
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        fix = "set TILEWRIGHT_CACHE_DIR to a writable folder with room"
        warn(f"cannot write to the cache in {folder()} ({error.strerror}), so later runs will compile again", fix=fix)


def _file_mode() -> int:
    """Private, unless the folder has been set up for a group: writable by it, with its set-group-ID bit."""
    return 0o660 if folder().stat().st_mode & 0o2020 == 0o2020 else 0o600


def fetch(key: str, make: Callable[[], Entry]) -> Entry:
    """The entry, made by only one of all the processes that want it at once."""
    if entry := read(key):
        return entry
    with _only_maker(key):
        if not (entry := read(key)):
            write(key, entry := make())
    return entry


@contextmanager
def _only_maker(key: str) -> Iterator[None]:
    """The system frees the lock of a process that dies. Without a lock, the worst is that work is done twice."""
    with ExitStack() as stack:
        if _enabled:
            import filelock

            with suppress(OSError, NotImplementedError):
                folder().mkdir(mode=0o700, parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(folder() / f"{key}.lock", _PATIENCE_SECONDS, _file_mode()))
        yield


def files() -> dict[Path, os.stat_result]:
    """The cache's own files, least recently used first. Anything else in the folder is left alone."""
    found = {}
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder()) as items:
        for item in items:
            with suppress(FileNotFoundError):
                if _OWN_FILE.fullmatch(item.name):
                    found[Path(item.path)] = item.stat()
    return dict(sorted(found.items(), key=lambda pair: pair[1].st_mtime_ns))


def _trim() -> None:
    present, stale = files(), time.time() - _PATIENCE_SECONDS
    excess = sum(status.st_size for status in present.values()) - limit_bytes()
    for file, status in present.items():
        if excess > 0 if file.suffix == ".entry" else status.st_mtime < stale:
            with suppress(OSError):
                file.unlink()
                excess -= status.st_size


def clear_cache() -> None:
    """Removes every entry of the disk cache."""
    for file in files():
        file.unlink(missing_ok=True)
