"""`headrace bench` runs, and reports what was asked for. Its arithmetic is tested in cli/bench_window_test.cc."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from server import headrace_binary


def bench(folder, *flags):
    command = [headrace_binary(), "bench", folder, "--device", "cpu", "--output-len", 256, *flags]
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=120, check=False)


def test_json_has_each_workload_and_the_experts_that_it_used(tiny_checkpoint):
    folder = tiny_checkpoint("kimi_linear")
    result = bench(folder, "--streams", "1,5", "--prompt-len", 40, "--first-token", "16,100", "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)

    one, five = report["decode"]
    assert [(row["streams"], row["prompt_tokens"]) for row in (one, five)] == [(1, 40), (5, 40)]
    per_token = json.loads((folder / "config.json").read_text())["num_experts_per_token"]
    assert one["distinct_experts"] == pytest.approx(per_token) == one["uniform_distinct_experts"]
    assert per_token < five["distinct_experts"] <= 5 * per_token
    assert 0 < one["limit_tokens_per_second"] < five["limit_tokens_per_second"]
    assert min(one["tokens_per_second"], five["tokens_per_second"]) > 0
    assert [row["prompt_tokens"] for row in report["first_token"] if row["seconds"] > 0] == [16, 100]


def test_table_of_streams_that_start_many_steps_apart(tiny_checkpoint):
    sampling = ["--temperature", 0.8, "--top-p", 0.9, "--logprobs", 3]
    sizes = ["--streams", 6, "--prompt-len", 200, "--max-num-batched-tokens", 16]
    result = bench(tiny_checkpoint("llama"), "--skip-tokenizer-init", *sizes, *sampling)
    assert result.returncode == 0, result.stderr
    _, _, row = result.stdout.splitlines()
    assert re.fullmatch(r"6 streams, prompt 200 +[\d.]+ tok/s +[\d.]+ tok/s +\d+%", row)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--streams", 5, "--max-num-seqs", 4], "--max-num-seqs"),
        (["--streams", "1,0"], "--streams"),
        (["--first-token", "1m"], "--max-model-len"),
        (["--streams", 200, "--max-model-len", 2048, "--num-gpu-blocks-override", 200], "pages"),
        (["--prompt-len", 8, "--temperature", -1], "temperature"),
    ],
)
def test_what_cannot_be_measured_is_refused(tiny_checkpoint, flags, advice):
    result = bench(tiny_checkpoint("llama"), *flags)
    assert result.returncode != 0
    assert advice in result.stderr.splitlines()[0 if result.returncode == 2 else -1]


def test_a_schema_constrains_the_streams_to_their_end(tiny_checkpoint, tmp_path):
    long = Path(__file__).parents[2] / "bench/text/orders.schema.json"
    assert bench(tiny_checkpoint("llama"), "--streams", 2, "--prompt-len", 8, "--json-schema", long).returncode == 0
    (tmp_path / "short.json").write_text('{"const": 1}')
    result = bench(
        tiny_checkpoint("llama"), "--streams", 2, "--prompt-len", 8, "--json-schema", tmp_path / "short.json"
    )
    assert "--json-schema whose values are longer" in result.stderr
