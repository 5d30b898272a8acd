"""Four layers of Kimi-Linear-48B-A3B, one of each kind and at their published sizes, against transformers."""

import tempfile
from pathlib import Path

import pytest
from agreement import disagreements, random_prompts, serve, trace
from checkpoints import kimi_linear_config, write_model
from oracle import Oracle

CONFIG = kimi_linear_config(
    "KKKM",
    heads=32,
    vocab_size=163840,
    hidden_size=2304,
    intermediate_size=9216,
    moe_intermediate_size=1024,
    num_experts=256,
    num_experts_per_token=8,
)
PAGE_TOKENS = 1856  # With one attention layer, so many tokens match a layer's recurrent state in size.
DEVICE = "cuda"


def run_workloads(folder, precision):
    def prompts(lengths):
        return random_prompts(lengths, CONFIG["vocab_size"], seed=len(lengths))

    flags = ("--max-num-seqs", 32, "--max-num-batched-tokens", 1024, "--num-gpu-blocks-override", 128)
    with serve(folder, DEVICE, precision, *flags) as server:
        lone_prompts = prompts([1, 2, 3, 63, 64, 65, PAGE_TOKENS - 8])
        return {
            "alone": [one for prompt in lone_prompts for one in trace(server, [prompt], max_tokens=64)],
            "7 streams": trace(server, prompts(range(1, 190, 30)), max_tokens=64),
            "24 streams": trace(server, prompts(range(1, 190, 8)), max_tokens=32),
        }


@pytest.mark.cuda
def test_published_shape_matches_transformers():
    with tempfile.TemporaryDirectory() as temporary:  # 12 GB, which pytest's own folders would keep.
        folder = write_model(Path(temporary), CONFIG, DEVICE)
        results = {precision: run_workloads(folder, precision) for precision in ("bf16", "fp8")}
        oracle = Oracle(folder, DEVICE)
    failures = [
        line
        for precision, workloads in results.items()
        for line in disagreements(oracle, precision, workloads, f"full shape {precision}")
    ]
    assert not failures
