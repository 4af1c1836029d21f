"""A redistrib mirror in a temporary folder, served on the loopback address."""

import functools
import hashlib
import http.server
import io
import json
import tarfile
import threading
from pathlib import Path

import pytest

from tilewright import cuda
from tilewright.cuda import database


class Mirror:
    def __init__(self, folder, url):
        self.folder, self.url, self.manifests = folder, url, {}

    def add(self, release, name, members, *, compression="xz"):
        """`members` maps a path to bytes, to a file to copy, to a link's target (a str), or to a TarInfo as it is."""
        system = cuda.redistributable_system(release)
        top = f"{name}-{system}-{release}.1-archive"
        file = self.folder / name / system / f"{top}.tar.{compression}".rstrip(".")
        file.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(file, f"w:{compression}", dereference=True) as archive:
            for path, content in members.items():
                member = tarfile.TarInfo(path if path.startswith("/") else f"{top}/{path}")
                if isinstance(content, Path):
                    archive.add(content, member.name)
                elif isinstance(content, bytes):
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
                elif isinstance(content, str):
                    member.type, member.linkname = tarfile.SYMTYPE, content
                    archive.addfile(member)
                else:
                    content.name = member.name
                    archive.addfile(content)
        entry = {"relative_path": str(file.relative_to(self.folder)), "size": str(file.stat().st_size)}
        entry["sha256"] = hashlib.sha256(file.read_bytes()).hexdigest()
        manifest = self.manifests.setdefault(release, {"release_label": f"{release}.0"})
        manifest[name] = {"name": name, "license": "Test", "version": f"{release}.1", system: entry}
        (self.folder / f"redistrib_{release}.0.json").write_text(json.dumps(manifest))
        return file

    def add_placeholder_nvrtc(self, members=()):
        files = {
            "lib/libnvrtc.so.12.9.86": b"library",
            "lib/libnvrtc-builtins.so.12.9.86": b"builtins",
            "LICENSE": b"a",
        }
        return self.add("12.9", "cuda_nvrtc", files | dict(members))


class _QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Also stands in for the default server, and sends installations to tmp_path / "toolkits"."""
    (folder := tmp_path / "the mirror").mkdir()
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(_QuietHandler, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("TILEWRIGHT_TOOLKIT_DIR", str(tmp_path / "toolkits"))
        monkeypatch.setattr(database, "_extensions", ())
        cuda.extend({"products": {name: {"url": url} for name in database.database().products}})
        yield Mirror(folder, url)
        server.shutdown()
