"""Four layers of the large models, one of each kind and at their published sizes, against transformers."""

import gc
import tempfile
from pathlib import Path

import pytest
import torch
from agreement import disagreements, page_tokens, random_prompts, serve, trace
from checkpoints import write_model
from configs import kimi_linear_config, qwen_hybrid_config
from layout import text_config
from oracle import Oracle

CONFIGS = {
    "Kimi-Linear-48B-A3B": kimi_linear_config(
        "KKKM",
        heads=32,
        model_max_length=4096,
        vocab_size=163840,
        hidden_size=2304,
        intermediate_size=9216,
        moe_intermediate_size=1024,
        num_experts=256,
        num_experts_per_token=8,
    ),
    "Qwen3.5-35B-A3B": qwen_hybrid_config(
        "qwen3_5_moe",
        layers=4,
        key_heads=16,
        value_heads=32,
        max_position_embeddings=4096,
        mtp_num_hidden_layers=0,
        vocab_size=248320,
        hidden_size=2048,
        num_attention_heads=16,
        num_key_value_heads=2,
        moe_intermediate_size=512,
        num_experts=256,
        num_experts_per_tok=8,
    ),
}
DEVICE = "cuda"


def run_workloads(folder, vocabulary, precision):
    def prompts(lengths):
        return random_prompts(lengths, vocabulary, seed=len(lengths))

    flags = ("--max-num-seqs", 32, "--max-num-batched-tokens", 1024, "--num-gpu-blocks-override", 128)
    with serve(folder, DEVICE, precision, *flags) as server:
        lone_prompts = prompts([1, 2, 3, 63, 64, 65, page_tokens(server) - 8])
        return {
            "alone": [one for prompt in lone_prompts for one in trace(server, [prompt], max_tokens=64)],
            "7 streams": trace(server, prompts(range(1, 190, 30)), max_tokens=64),
            "24 streams": trace(server, prompts(range(1, 190, 8)), max_tokens=32),
        }


@pytest.mark.cuda
@pytest.mark.parametrize("name", CONFIGS)
def test_published_shape_matches_transformers(name):
    vocabulary = text_config(CONFIGS[name])["vocab_size"]
    gc.collect()
    torch.cuda.empty_cache()  # The last oracle leaves the server no room otherwise.
    with tempfile.TemporaryDirectory() as temporary:  # Up to 12 GB, which pytest's own folders would keep.
        folder = write_model(Path(temporary), CONFIGS[name], DEVICE)
        results = {precision: run_workloads(folder, vocabulary, precision) for precision in ("bf16", "fp8")}
        oracle = Oracle(folder, DEVICE)
    failures = [
        line
        for precision, workloads in results.items()
        for line in disagreements(oracle, precision, workloads, f"{name} {precision}")
    ]
    assert not failures
