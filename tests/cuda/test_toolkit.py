import os
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tilewright import TilewrightError, cuda
from tilewright.cuda import toolkit

SOURCE_FOLDER = Path(cuda.__file__).parents[2]


def resolve(mirror, components="nvrtc", release="12.9", **options):
    return toolkit.resolve(cuda.configure(release), toolkit.fetch_manifest(release, mirror.url), components, **options)


def contents(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.name != ".lock")


def test_a_repacked_nvrtc_is_installed_found_and_compiles(mirror, tmp_path):
    nvrtc = cuda.find_compiler("sm_80")
    release, library = "{}.{}".format(*nvrtc.version), Path(nvrtc.path)
    builtins = library.with_name(f"libnvrtc-builtins.so.{release}")
    members = {f"lib/{library.name}.1": library, f"lib/{builtins.name}.1": builtins}
    archive = mirror.add(release, "cuda_nvrtc", members, compression="")
    counts = []
    installation = toolkit.install(
        resolve(mirror, release=release), mirror=mirror.url, progress=lambda _, n: counts.append(n)
    )
    assert (counts[0], counts[-1]) == (0, archive.stat().st_size)
    program = """from tilewright import cuda
nvrtc = cuda.find_compiler("sm_80")
print(nvrtc.path, *nvrtc.compile('extern "C" __global__ void k() {}', cuda.parse_architecture("sm_80")).resources)"""
    variables = os.environ | {"TILEWRIGHT_NVRTC": "", "PYTHONPATH": ""}
    path, name = subprocess.check_output(
        [sys.executable, "-S", "-c", program], cwd=SOURCE_FOLDER, env=variables, text=True
    ).split()
    assert (Path(path).parent.parent, name) == (installation.folder.resolve(), "k")
    archive.unlink()
    toolkit.remove(release)
    assert contents(tmp_path / "toolkits") == []


def test_components_bring_their_needs_and_fixups(mirror, monkeypatch):
    monkeypatch.setattr(
        toolkit.fixups, "_fixups", {name: list(given) for name, given in toolkit.fixups._fixups.items()}
    )
    mirror.add_placeholder_nvrtc()
    mirror.add("12.9", "cuda_nvcc", {"bin/nvcc": Path("/bin/true"), "LICENSE": b"b"})
    mirror.add("12.9", "cuda_cudart", {"lib/stubs/libcuda.so": b"stub", "include/cuda.h": b""})
    toolkit.add_fixup("cuda_nvcc", lambda folder, chosen: (folder / "bin/made").write_text(str(chosen.release)))
    resolved = resolve(
        mirror, "NVCC, nvrtc", fixups={"nvcc": lambda folder, _: (folder / "bin/made").rename(folder / "last")}
    )
    folder = toolkit.install(resolved).folder
    assert list(resolved.packages) == ["cuda_cudart", "cuda_nvcc", "cuda_nvrtc"]
    expected = {
        "lib64/libnvrtc.so.12": "library",
        "lib/stubs/libcuda.so.1": "stub",
        "last": "12.9",
        "share/doc/cuda_nvcc/LICENSE": "b",
    }
    assert {name: (folder / name).read_text() for name in expected} == expected
    assert os.access(folder / "bin/nvcc", os.X_OK)


def special(kind, linkname=""):
    member = tarfile.TarInfo()
    member.type, member.linkname = kind, linkname
    return member


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"../../escaped": b""}, "escapes"),
        ({"{tmp}/escaped": b""}, "escapes"),
        ({"lib/link": "../../x"}, "escapes"),
        ({"lib/link": "{tmp}"}, "escapes"),
        ({"here": ".", "out": "here/.."}, "escapes"),
        ({"link": "{tmp}", "link/escaped": b""}, "both a link"),
        ({"hard": special(tarfile.LNKTYPE, "../archive")}, "escapes"),
        ({"pipe": special(tarfile.FIFOTYPE)}, "not a file"),
    ],
)
def test_an_archive_that_escapes_is_refused(mirror, tmp_path, members, words):
    def fill(text):
        return text.format(tmp=tmp_path) if isinstance(text, str) else text

    mirror.add_placeholder_nvrtc({fill(name): fill(content) for name, content in members.items()})
    with pytest.raises(TilewrightError, match=f"cuda_nvrtc: .*{words}"):
        toolkit.install(resolve(mirror))
    assert contents(tmp_path / "toolkits") == []
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize("mishap", ["changed", "absent", "clash", "interrupt", "kill"])
def test_a_failed_installation_leaves_the_earlier_one(mirror, tmp_path, mishap):
    mirror.add_placeholder_nvrtc()
    earlier = toolkit.install(resolve(mirror))
    before = contents(tmp_path / "toolkits")
    archive = mirror.add("12.9", "libextra", {"lib/libnvrtc.so.12.9.86": b"other"})

    def interrupt(package, count):
        if mishap == "interrupt" and package.name == "libextra":
            raise KeyboardInterrupt

    if mishap == "kill":
        program = f"""import os; from tilewright import cuda; from tilewright.cuda import toolkit as t
die = lambda *_: os.kill(os.getpid(), 9)
chosen = t.resolve(cuda.configure(12.9), {mirror.manifests["12.9"]}, "all", fixups=dict(extra=die))
t.install(chosen, mirror={mirror.url!r})"""
        assert subprocess.run([sys.executable, "-c", program], cwd=SOURCE_FOLDER).returncode == -signal.SIGKILL
        assert toolkit.installed() == [earlier]
        toolkit.install(resolve(mirror))
    else:
        if mishap == "changed":
            archive.write_bytes(archive.read_bytes()[:-1])
        elif mishap == "absent":
            archive.unlink()
        words = {"changed": "has sha256.*bytes came", "absent": "404", "clash": "differs", "interrupt": None}[mishap]
        with pytest.raises(TilewrightError if words else KeyboardInterrupt, match=words):
            toolkit.install(resolve(mirror, "all"), progress=interrupt)
    assert (toolkit.installed(), contents(tmp_path / "toolkits")) == ([earlier], before)


def test_a_manifests_faults_come_together():
    archive = {"relative_path": "../up.tar.xz", "sha256": "12"}
    manifest = {
        "release_label": "12.8.1",
        "cuda_nvrtc": {"linux-x86_64": archive},
        "libcudla": {"linux-aarch64": archive},
    }
    with pytest.raises(cuda.ConfigurationError) as caught:
        toolkit.resolve(cuda.configure("12.9", host="x86_64"), manifest, "nvrtc cudla nvrtcc")
    expected = ["12.8.1, not 12.9", "did you mean 'nvrtc'", "inside the mirror", "cannot be verified", "no archive for"]
    assert [words in fault for words, fault in zip(expected, caught.value.faults, strict=True)] == [True] * 5


def test_other_products_pick_their_cuda_variant_or_a_portable_archive():
    def archive(path):
        return {"relative_path": path, "sha256": "0" * 64, "size": "7"}

    cudnn = {
        "release_product": "cudnn",
        "release_label": "9.1",
        "cudnn": {"linux-sbsa": {"cuda12": archive("a"), "cuda13": archive("b")}},
    }
    packages = toolkit.resolve(
        cuda.configure("13.0", host="arm64"), [cudnn, {"docs": {"linux-all": archive("c")}}], "all"
    ).packages
    assert [(it.product, it.relative_path, it.size_bytes) for it in packages.values()] == [
        ("cudnn", "b", 7),
        ("cuda", "c", 7),
    ]


@pytest.mark.parametrize("label", ["11.8.0", "12.9.1", "13.0.0"])
def test_nvidias_own_manifests_resolve(label):
    folder = Path(os.environ.get("TILEWRIGHT_TEST_MANIFESTS", ""))
    if not (folder / f"redistrib_{label}.json").exists():
        pytest.skip("needs NVIDIA's manifests, in the folder that TILEWRIGHT_TEST_MANIFESTS names")
    manifest = toolkit.fetch_manifest(label.rpartition(".")[0], folder)
    needed = {"cuda_nvcc", "cuda_cudart", "cuda_cccl"} | ({"cuda_crt", "libnvvm"} if label == "13.0.0" else set())
    orin = "linux-sbsa" if label == "13.0.0" else "linux-aarch64"
    for host, gpus, system in [
        ("x86_64", "8.0", "linux-x86_64"),
        ("arm64", "9.0", "linux-sbsa"),
        ("arm64", "8.7", orin),
    ]:
        configuration = cuda.configure(label, gpus, host=host)
        assert set(toolkit.resolve(configuration, manifest, "nvcc").packages) == needed
        everything = toolkit.resolve(configuration, manifest, "all").packages
        assert len(everything) > 20
        assert everything["cuda_nvrtc"].relative_path.startswith(f"cuda_nvrtc/{system}/")
