"""Shards of the large models at their published widths, whose heads and experts come in sizes that no tiny one has.

Two layers of dummy weights answer as on one rank, which test_full_shape.py holds to transformers.
"""

import json
import statistics

import pytest
from agreement import random_prompts, serve, trace

pytestmark = [pytest.mark.cuda, pytest.mark.mpi]

VOCABULARY = 16_000  # Each rank has the whole embedding, and they may share a GPU.
LIMITS = ("--load-format", "dummy", "--max-num-batched-tokens", 512, "--num-gpu-blocks-override", 256)
LIMITS += ("--max-model-len", 1024, "--kv-offloading-size", 0)

# Logits have a deviation of 3. A median is blind to the nearly tied experts that rounding swaps.
LARGEST_MEDIAN_ERROR = 0.05


def hybrid(heads):
    layers = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": heads}
    return {"linear_attn_config": layers, "num_attention_heads": heads, "num_key_value_heads": heads}


CASES = {
    "kimi_linear_ep": ("Kimi-Linear-48B-A3B-Instruct", "--enable-expert-parallel -tp 8", hybrid(32)),
    "kimi_linear_dp": ("Kimi-Linear-48B-A3B-Instruct", "-tp 4 -dp 2", hybrid(32)),
    "k3_heads_of_tp_16": ("Kimi-K3", "-tp 2 -ep", hybrid(12) | {"num_experts": 64}),
    "k3_heads_of_tp_32": ("Kimi-K3", "-tp 2 -dp 2", hybrid(6) | {"num_experts": 64}),
    "k25": ("Kimi-K2.5", "-tp 8", {"n_routed_experts": 48}),
    "maverick": ("Llama-4-Maverick-17B-128E-Instruct-FP8", "-tp 8", {"num_local_experts": 8, "nope_layer_interval": 2}),
    "qwen3_next": ("Qwen3-Next-80B-A3B-Instruct", "-tp 4", {"full_attention_interval": 2}),
}


def write_config(shared_dir, folder, model, changes):
    config = json.loads((shared_dir / "configs" / f"{model}.json").read_text())
    text = config.get("text_config", config)
    for key, value in (changes | {"num_hidden_layers": 2, "vocab_size": VOCABULARY}).items():
        text[key] = text[key] | value if isinstance(value, dict) else value
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(("model", "layout", "changes"), CASES.values(), ids=CASES)
def test_published_widths_answer_as_on_one_rank(shared_dir, tmp_path, monkeypatch, model, layout, changes):
    monkeypatch.setenv("HEADRACE_SHARE_GPUS", "1")
    write_config(shared_dir, tmp_path, model, changes)
    with serve(tmp_path, "cuda", "bf16", *LIMITS, *layout.split()) as server:
        few = trace(server, random_prompts([3, 4], VOCABULARY, seed=1), max_tokens=5)
        crowd = trace(server, random_prompts([1, 2, 5, 13] * 6 + [150], VOCABULARY, seed=2), max_tokens=3)
    errors = {}
    with serve(tmp_path, "cuda", "bf16", *LIMITS) as server:
        for name, traces in {"few": few, "crowd": crowd}.items():
            for ours, theirs in zip(traces, trace(server, [one.tokens for one in traces], max_tokens=1), strict=True):
                for place in ours.logprobs.keys() & theirs.logprobs.keys():
                    error = abs(ours.logprobs[place] - theirs.logprobs[place])
                    errors.setdefault(f"{name} {ours.phase(place[0])}", []).append(error)
    medians = {name: statistics.median(values) for name, values in errors.items()}
    print(model, layout, medians)
    assert len(medians) == 4
    assert max(medians.values()) < LARGEST_MEDIAN_ERROR
