"""`headrace plan` gives the server's own figures, and docs/parallel.md has those of the published models."""

import math
import re
import shutil
from pathlib import Path

import pytest

from server import Server, headrace_binary, run

ROWS = re.findall(
    r"^\| `\S+/(\S+) (.+)` \| (\d+) (H\d00) \| (.+) \|$",
    (Path(__file__).parents[2] / "docs/parallel.md").read_text(),
    re.MULTILINE,
)
USABLE_GIB = {"H100": 71, "H200": 126}


def plan(*words):
    result = run("plan", *words)
    assert result.returncode == 0, result.stderr
    return result.stdout


def gibibytes(text):
    return [float(number) / (1024 if unit == "M" else 1) for number, unit in re.findall(r"([\d.]+) ([MG])iB", text)]


@pytest.mark.mpi
def test_the_plan_is_what_the_server_then_takes(tiny_checkpoint):
    line = (tiny_checkpoint("qwen3_5_moe"), "--device", "cpu", "-tp", 2, "-ep", "--quantization", "fp8")
    line += ("-sc.method", "mtp", "--num-gpu-blocks-override", 300, "--host", "127.0.0.1")
    with Server(*line) as server:
        assert gibibytes(re.search("Memory on .*", server.log())[0]) == gibibytes(plan(*line))[:3]


def test_the_docs_have_each_large_model():
    assert {"Kimi-K3", "Kimi-K2.5", "Kimi-K2-Instruct", "Llama-4-Maverick-17B-128E-Instruct-FP8"} < {
        row[0] for row in ROWS
    }


@pytest.mark.parametrize(("model", "flags", "count", "gpu", "figures"), ROWS)
def test_the_docs_have_the_planners_figures(shared_dir, tmp_path, model, flags, count, gpu, figures):
    if not (Path(headrace_binary()).parents[1] / "lib/libheadrace_cuda.so").exists():
        pytest.skip("needs the CUDA back end, but no GPU")
    shutil.copy(shared_dir / "configs" / f"{model}.json", tmp_path / "config.json")
    text = plan(tmp_path, *flags.split())
    *memory, collectives, mebibytes = map(float, figures.split(" | "))
    *planned, traffic, _ = gibibytes(text)
    assert planned == pytest.approx(memory, abs=0.25)  # Scratch moves a little with the kernels.
    assert planned[-1] < USABLE_GIB[gpu]
    assert (f"needs {collectives:.0f} collectives" in text, traffic * 1024) == (True, mebibytes)
    sizes = [int(size) for size in re.findall(r"-[td]p (\d+)", flags)]
    assert math.prod(sizes) == int(count)
