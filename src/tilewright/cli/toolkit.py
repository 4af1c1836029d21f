"""`tilewright toolkit`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tilewright import cuda
from tilewright.cli.output import JsonFlag, console, print_json, print_table
from tilewright.cuda import discovery, driver
from tilewright.cuda.records import dotted

app = typer.Typer(no_args_is_help=True, help="Install CUDA compilers from NVIDIA's archives, with no root.")
Release = Annotated[str, typer.Argument(help="A CUDA release, such as 12.9 or 12.9.1.")]


@app.command()
def install(
    release: Release,
    component: Annotated[
        list[str] | None,
        typer.Option("--component", "-c", help="Such as nvcc; may be repeated. NVRTC if none is named."),
    ] = None,
    mirror: Annotated[str | None, typer.Option(help="A URL or a folder to use in place of NVIDIA's server.")] = None,
    manifest: Annotated[Path | None, typer.Option(help="A redistrib manifest to use in place of the mirror's.")] = None,
    arch: Annotated[
        str, typer.Option(help="Architectures that it must build. A Jetson's picks its archives.")
    ] = "default",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the archives, and install nothing.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Install again what is already there.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Download, verify and install a release's components. Those already installed for it are kept."""
    from rich import progress

    from tilewright.cuda import toolkit

    configuration = cuda.configure(release, arch)
    kept = [name for old in toolkit.installed() if old.release == str(configuration.release) for name in old.components]
    source = manifest or toolkit.fetch_manifest(release, mirror)
    resolved = toolkit.resolve(configuration, source, [*(component or ["cuda_nvrtc"]), *kept])
    packages = resolved.packages.values()
    if dry_run:
        rows = [{name: value for name, value in vars(package).items() if name != "fixups"} for package in packages]
        if as_json:
            print_json({"release": str(configuration.release), "packages": rows})
        else:
            columns = ["name", "version", "size_bytes", "license", "relative_path"]
            print_table(columns, ([row[column] for column in columns] for row in rows))
        return

    label = progress.TextColumn("{task.description}", markup=False)
    meters = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    with progress.Progress(label, *meters, console=console(stderr=True)) as bars:
        tasks: dict[str, progress.TaskID] = {}

        def advance(package: toolkit.Package, count: int) -> None:
            if package.name not in tasks:
                tasks[package.name] = bars.add_task(f"{package.name} {package.version}", total=package.size_bytes)
            bars.update(tasks[package.name], completed=count)

        installation = toolkit.install(resolved, mirror=mirror, progress=advance, force=force)
    if as_json:
        print_json(asdict(installation))
    else:
        state = "installed" if tasks else "already installed"
        print(f"CUDA {installation.release} ({', '.join(installation.components)}) is {state} in {installation.folder}")
    if driver.installed() and driver.version()[0] < configuration.release.version[0]:
        need = (
            f"it needs driver {cuda.driver_floor(release)} or later, and this one runs CUDA {dotted(driver.version())}"
        )
        console(stderr=True).print(f"note: this toolkit will be passed over: {need}")


@app.command("list")
def list_installed(as_json: JsonFlag = False) -> None:
    """List the installed toolkits."""
    from tilewright.cuda import toolkit

    found = toolkit.installed()
    if as_json:
        print_json([asdict(installation) for installation in found])
    elif found:
        print_table(
            ["CUDA", "components", "folder"], ([it.release, " ".join(it.components), it.folder] for it in found)
        )
    else:
        print(f"no toolkits in {discovery.toolkit_home()}")


@app.command()
def remove(release: Release) -> None:
    """Delete an installed toolkit."""
    from tilewright.cuda import toolkit

    print(f"removed {toolkit.remove(release)}")
