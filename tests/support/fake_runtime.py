"""A stand-in libcudart for C programs, which records what they register. It needs the stand-in driver beneath it."""

import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

SONAME = "libcudart.so.13"


class Registration(NamedTuple):
    call: str
    """fatbin, function, variable, managed, end or unregister."""
    fatbin: int
    name: str
    size_bytes: int
    is_constant: int


class FakeRuntime:
    """`link_flags` link a program with it. It also takes the place of the real one of the same name."""

    def __init__(self, folder):
        self.folder, self._log = Path(folder), Path(folder, "log")
        flags = ["-shared", "-fPIC", "-Wall", f"-Wl,-Bsymbolic,--default-symver,-soname,{SONAME}"]
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["gcc", *flags, source, "-o", self.folder / SONAME, "-ldl"], check=True)
        (self.folder / "libcudart.so").symlink_to(SONAME)
        self.link_flags = [f"-L{self.folder}", "-lcudart"]

    def run(self, program, gpu, *folders):
        """Runs a program on a stand-in driver, with more folders of libraries."""
        self._log.write_text("")
        path = os.pathsep.join(map(str, (self.folder, gpu.path.parent, *folders)))
        settings = {"LD_LIBRARY_PATH": path, "FAKE_RUNTIME_LOG": str(self._log)}
        return subprocess.run([program], env=os.environ | settings, capture_output=True, text=True)

    @property
    def registrations(self):
        """Of the last run."""
        return [Registration(*json.loads(line)) for line in self._log.read_text().splitlines()]
