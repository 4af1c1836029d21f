"""`tilewright cache`: lists and clears the disk cache."""

import time
from contextlib import suppress
from typing import Any

import typer

from tilewright.cli.output import JsonFlag, print_json, print_table
from tilewright.diagnostics import TilewrightError

app = typer.Typer(help="List or clear the cache of compiled kernels and tuning results.")


def _size(count: float) -> str:
    unit = next(unit for unit in range(5) if count < 1024 ** (unit + 1) or unit == 4)
    return f"{count / 1024**unit:.1f} {' KMGT'[unit]}iB" if unit else f"{count:.0f} B"


@app.callback(invoke_without_command=True)
def default(context: typer.Context, json: JsonFlag = False) -> None:
    if context.invoked_subcommand is None:
        show(context, json)


@app.command("list")
def show(context: typer.Context, json: JsonFlag = False) -> None:
    """List the entries, most recently used first."""
    from tilewright.runtime import cache

    entries: list[dict[str, Any]] = []
    try:
        for file, status in reversed(cache.files().items()):
            with suppress(FileNotFoundError):  # another process may have removed it
                if file.suffix == ".entry":
                    header = entry.header if (entry := cache.read_file(file)) else {"kind": "damaged"}
                    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(status.st_mtime))
                    labels = {name: header.get(name) for name in ("name", "kind", "for")}
                    entries.append(labels | {"bytes": status.st_size, "used": used, "key": file.stem})
    except OSError as error:
        raise TilewrightError(f"cannot read {error.filename}: {error.strerror}") from None
    total = sum(entry["bytes"] for entry in entries)
    if json or (context.parent and context.parent.params.get("json")):
        print_json({"folder": cache.folder(), "bytes": total, "limit_bytes": cache.limit_bytes(), "entries": entries})
        return
    if entries:
        rows = [(e["name"], e["kind"], e["for"], _size(e["bytes"]), e["used"]) for e in entries]
        print_table(("name", "kind", "for", "size", "last used"), rows)
    count = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}"
    print(f"{cache.folder()}: {count}, {_size(total)} of {_size(cache.limit_bytes())}")


@app.command()
def clear() -> None:
    """Remove every entry. Other files in the folder stay."""
    from tilewright.runtime import cache

    try:
        count = sum(file.suffix == ".entry" for file in cache.files())
        cache.clear_cache()
    except OSError as error:
        raise TilewrightError(f"cannot remove {error.filename}: {error.strerror}") from None
    print(f"{cache.folder()}: removed {count} {'entry' if count == 1 else 'entries'}")
