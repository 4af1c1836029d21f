"""Builds the wheel once, and installs it in new environments outside the checkout. This needs a package index."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import filelock
import pytest

ROOT = Path(__file__).parents[2]


def run(*command, folder=None, **variables):
    """The command's output. It sees no setting that could lead it back to the checkout or to another NVRTC."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "TILEWRIGHT_"))}
    done = subprocess.run(list(map(str, command)), cwd=folder, env=clean | variables, capture_output=True, text=True)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    """The folder of the sdist, and of the wheel that was built from it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "dist"
    with filelock.FileLock(f"{folder}.lock"):
        if not any(folder.glob("*.whl")):
            run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return folder


@pytest.fixture
def wheel(dist):
    (file,) = dist.glob("*.whl")
    return file


@dataclass
class Environment:
    folder: Path

    def install(self, *requirements):
        python = self.folder / "bin/python"
        run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *requirements)

    def run(self, program, *arguments, **variables):
        cache = {"TILEWRIGHT_CACHE_DIR": str(self.folder / "cache")}
        return run(self.folder / "bin" / program, *arguments, folder=self.folder, **cache | variables)

    def clone(self):
        """The last commit."""
        if not (ROOT / ".git").exists():
            pytest.skip("needs a git checkout")
        run("git", "clone", ROOT, self.folder / "clone")
        return self.folder / "clone"


def _interpreter(version):
    if version in (None, "{}.{}".format(*sys.version_info)):
        return sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for found in (shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")):
        if found and subprocess.run([found, "-V"], capture_output=True).returncode == 0:  # a shim may lead nowhere
            return found
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs python{version}")


@pytest.fixture
def environment(tmp_path):
    """Makes an empty virtual environment of a Python version, by default this one."""

    def make(version=None):
        run(_interpreter(version), "-m", "venv", "--without-pip", tmp_path / "environment")
        return Environment(tmp_path / "environment")

    yield make
    shutil.rmtree(tmp_path / "environment", ignore_errors=True)
