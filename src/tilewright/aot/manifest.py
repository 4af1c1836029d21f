"""manifest.json: a bundle's contents and files, under a format number and a checksum."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tilewright._version import __version__
from tilewright.aot.contents import BundleError, Contents

FORMAT = 1
FILE = "manifest.json"
REBUILD = "export the bundle again, or reinstall the package that holds it"


def fatbin_path(module: str) -> str:
    return f"fatbin/{module}.fatbin"


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum_of(record: Mapping[str, Any]) -> str:
    """Of the values, so that a change of indentation or of line endings does no harm."""
    return checksum(json.dumps({key: record[key] for key in record if key != "checksum"}, sort_keys=True).encode())


def sealed(values: Mapping[str, Any]) -> str:
    record = {"format": FORMAT, "tilewright": __version__, **values}
    return json.dumps(record | {"checksum": _checksum_of(record)}, separators=(",", ":")) + "\n"


def unsealed(data: bytes, origin: object, rebuild: str = REBUILD) -> dict[str, Any]:
    try:
        record = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{origin} is damaged: it is not JSON ({error})", fix=rebuild) from None
    if not isinstance(record, dict) or type(record.get("format")) is not int or "tilewright" not in record:
        raise BundleError(f"{origin} is damaged, or was not written by Tilewright", fix=rebuild)
    if record["format"] > FORMAT:
        raise BundleError(
            f"{origin} has format {record['format']}, from Tilewright {record['tilewright']}, "
            f"but Tilewright {__version__} reads formats up to {FORMAT}",
            fix="upgrade Tilewright",
        )
    if record.get("checksum") != _checksum_of(record):
        raise BundleError(f"{origin} is damaged: its checksum does not match", fix=rebuild)
    return record


def text(contents: Contents, fatbins: Mapping[str, bytes], files: Iterable[str]) -> str:
    sums = {module: checksum(fatbin) for module, fatbin in fatbins.items()}
    return sealed({**contents, "fatbin_checksums": sums, "files": sorted(files)})


def read_file(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise BundleError(f"cannot read {file}: {error.strerror}", fix=REBUILD) from None


def read(folder: Path) -> dict[str, Any]:
    return unsealed(read_file(folder / FILE), folder / FILE)
