"""Fetches manifests and archives from NVIDIA's server, or from a mirror: a URL or a folder laid out the same way."""

from __future__ import annotations

import hashlib
import http.client
import json
import os
import re
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

from tilewright.cuda import queries
from tilewright.cuda.records import VersionLike, dotted
from tilewright.cuda.toolkit.packages import Manifest, Package
from tilewright.diagnostics import ToolchainError

Mirror = str | os.PathLike[str] | None
Progress = Callable[[Package, int], None]


class _NotThere(ToolchainError):
    pass


def _locate(mirror: Mirror, product: str, relative_path: str) -> str | Path:
    base = queries.archive_url("", product) if mirror is None else os.fspath(mirror).strip()
    if re.match(r"https?://", base, re.IGNORECASE):
        return f"{base.rstrip('/')}/{urllib.parse.quote(relative_path)}"
    if base.lower().startswith("file:"):
        base = urllib.request.url2pathname(urllib.parse.urlsplit(base).path)
    if not os.path.isdir(folder := os.path.expanduser(base)):
        raise ToolchainError(
            f"the mirror {base!r} is neither a folder nor an address that starts with http:// or https://"
        )
    return Path(folder, relative_path)


def _chunks(source: str | Path) -> Iterator[bytes]:
    try:
        with source.open("rb") if isinstance(source, Path) else urllib.request.urlopen(source, timeout=60) as stream:
            while chunk := stream.read(1 << 18):
                yield chunk
    except (OSError, ValueError, http.client.HTTPException) as error:
        absent = isinstance(error, FileNotFoundError) or getattr(error, "code", None) == 404
        if isinstance(error, urllib.error.HTTPError):
            error.close()
        fix = "check the address and the network, or name a copy of the files with --mirror"
        raise (_NotThere if absent else ToolchainError)(f"cannot fetch {source}: {error}", fix=fix) from None


def fetch_manifest(release: VersionLike, mirror: Mirror = None) -> Manifest:
    """The manifest of "12.9.1" exactly; for "12.9", that of the database's update of it, or else of another."""
    entry = queries.release(release)
    if exact := re.search(r"\d+\.\d+\.\d+", dotted(release) if isinstance(release, tuple) else str(release)):
        labels = [exact[0]]
    else:
        labels = list(dict.fromkeys([entry.label or f"{entry}.0", *(f"{entry}.{update}" for update in (3, 2, 1, 0))]))
    for label in labels:
        source = _locate(mirror, "cuda", f"redistrib_{label}.json")
        try:
            manifest = json.loads(b"".join(_chunks(source)))
        except _NotThere:
            continue
        except ValueError as error:
            raise ToolchainError(f"{source} is not a redistrib manifest: {error}") from None
        if not isinstance(manifest, dict):
            raise ToolchainError(f"{source} is not a redistrib manifest: it is not a JSON object")
        return manifest
    raise ToolchainError(
        f"{_locate(mirror, 'cuda', '')} has no manifest for CUDA {entry}: tried {', '.join(labels)}",
        fix=f"a mirror holds redistrib_{labels[0]}.json at its top, and each archive at its relative_path",
    )


def download(package: Package, mirror: Mirror, file: Path, progress: Progress) -> None:
    """Writes the archive to `file`, and raises unless its bytes are the manifest's."""
    source, digest, count = _locate(mirror, package.product, package.relative_path), hashlib.sha256(), 0
    progress(package, 0)
    with file.open("wb") as output:
        for chunk in _chunks(source):
            digest.update(chunk)
            count += output.write(chunk)
            progress(package, count)
    if digest.hexdigest() != package.sha256:
        sizes = f" ({count} bytes came, of {package.size_bytes})" if package.size_bytes not in (None, count) else ""
        raise ToolchainError(
            f"{source} has sha256 {digest.hexdigest()}, and the manifest says {package.sha256}{sizes}",
            fix="try again; if it stays wrong, the mirror's copy is damaged or has been changed",
        )
