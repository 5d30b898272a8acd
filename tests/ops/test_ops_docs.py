"""Runs the examples of docs/ops.md."""

import os
import re
import subprocess
from pathlib import Path

import torch

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"


def examples(language):
    found = re.findall(rf"^```{language}\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    assert found
    return "".join(found)


def test_python_example(device):
    with torch.device(device):
        exec(examples("python"), {})


def test_cpp_example_builds_against_a_moved_install(build_dir, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    run("cmake", "--install", build_dir, "--component", "library", "--prefix", "installed")
    os.rename(tmp_path / "installed", tmp_path / "moved here")
    (tmp_path / "CMakeLists.txt").write_text(examples("cmake"))
    (tmp_path / "example.cc").write_text(examples("cpp"))
    run("cmake", "-G", "Ninja", "-B", "build", f"-DCMAKE_PREFIX_PATH={tmp_path / 'moved here'}")
    run("cmake", "--build", "build")
    assert run("build/example") == examples("text")
