import json

import pytest


@pytest.mark.parametrize("way", ["default", "url", "folder", "file url"])
def test_install_list_and_remove(command, mirror, tmp_path, way):
    mirror.add_placeholder_nvrtc()
    place = {"url": mirror.url + "/", "folder": mirror.folder, "file url": mirror.folder.as_uri()}.get(way)
    install = ["toolkit", "install", "12.9", *(["--mirror", place] if place else [])]
    status, output, progress = command(*install)
    assert (status, "is installed" in output, "cuda_nvrtc 12.9.1" in progress) == (0, True, True)
    assert (tmp_path / "toolkits/cuda-12.9/lib/libnvrtc.so.12").read_text() == "library"
    assert "already installed" in command(*install)[1]
    assert "cuda_nvrtc" in command("toolkit", "list")[1]
    assert command("toolkit", "remove", "12.9.1")[0] == 0
    assert json.loads(command("toolkit", "list", "--json")[1]) == []


def test_a_second_component_joins_the_first(command, mirror, tmp_path):
    mirror.add_placeholder_nvrtc()
    mirror.add("12.9", "cuda_nvcc", {"bin/nvcc": b""})
    assert "cuda_nvcc" in command("toolkit", "install", "12.9", "-c", "nvcc", "--dry-run")[1]
    assert not (tmp_path / "toolkits").exists()
    command("toolkit", "install", "12.9")
    report = json.loads(command("toolkit", "install", "12.9", "-c", "nvcc", "--json")[1])
    assert list(report["components"]) == ["cuda_nvcc", "cuda_nvrtc"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["install", "12.7"], "unknown CUDA release 12.7"),
        (["install", "13.0"], "no manifest for CUDA 13.0"),
        (["install", "12.9", "--mirror", "no/such/folder"], "neither a folder"),
        (["install", "12.9", "--arch", "3.5"], "too old"),
        (["remove", "12.9"], "not installed"),
    ],
)
def test_mistakes_are_named(command, mirror, arguments, words):
    status, _, errors = command("toolkit", *arguments)
    assert (status, words in errors) == (1, True), errors
