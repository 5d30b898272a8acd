"""Ranks that exchange through real NCCL, inside graphs.

They share GPUs if there are too few. Each hop of a collective then waits for a time slice, so the models have few
layers, and the workloads have few steps with many rows. tests/backend/cuda/ranks has the other families and drafters.
"""

import json
import os
import signal

import pytest
from agreement import disagreements, random_prompts, serve, trace
from checkpoints import random_values, write_model
from configs import LARGE_FAMILIES, MXFP4, TOKENIZER_SIZE, kimi_k3_config, kimi_linear_config
from drafters import DRAFTERS, agreeable_values, write_drafter
from formats import format_of
from jobs import error_after, open_addresses
from oracle import Oracle

from server import Server, failure, run

pytestmark = [pytest.mark.cuda, pytest.mark.mpi]

HEADS = {"num_attention_heads": 8, "num_key_value_heads": 8}
LIMITS = ("--max-model-len", 64, "--max-num-seqs", 96, "--max-num-batched-tokens", 384)


def changed(config, **settings):
    return config | {"text_config": config["text_config"] | settings}


def two_layers_of_k3():
    config = kimi_k3_config(quantization_config=MXFP4)
    linear = config["text_config"]["linear_attn_config"] | {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 8}
    return changed(config, num_hidden_layers=2, linear_attn_config=linear, **HEADS)


MODELS = {
    "kimi_linear": kimi_linear_config(
        "KM",
        heads=8,
        hidden_size=256,
        intermediate_size=448,
        moe_intermediate_size=128,
        num_experts=16,
        num_experts_per_token=4,
    ),
    "maverick_fp8": changed(
        LARGE_FAMILIES["maverick_fp8"], num_hidden_layers=2, num_attention_heads=16, no_rope_layers=[1, 0]
    ),
    "kimi_k3_mxfp4": two_layers_of_k3(),
    "kimi_k25_int4_eagle3": changed(LARGE_FAMILIES["kimi_k25_int4"], **HEADS),
}


@pytest.fixture(autouse=True)
def share_gpus(monkeypatch):
    monkeypatch.setenv("HEADRACE_SHARE_GPUS", "1")


@pytest.mark.parametrize("layout", ["-tp 8 --enable-expert-parallel", "-tp 4 -dp 2"])
@pytest.mark.parametrize("name", MODELS)
def test_ranks_match_the_oracle(tmp_path, name, layout):
    """One prompt takes the narrow kernels, beside an idle group. A crowd prefills and decodes, in part at once."""
    drafts = name.endswith("eagle3")
    folder = write_model(tmp_path / "target", MODELS[name], values_of=agreeable_values if drafts else random_values)
    flags = [*LIMITS, *layout.split()]
    if drafts:
        eagle = DRAFTERS["eagle3_mla"]
        drafter = write_drafter(tmp_path / "drafter", eagle._replace(config=eagle.config | HEADS), agreeable_values)
        config = {"model": str(drafter), "num_speculative_tokens": 2, "enable_adaptive_verification": False}
        flags += ["--speculative-config", json.dumps(config)]

    with serve(folder, "cuda", "bf16", *flags) as server:
        traces = trace(server, random_prompts([9], TOKENIZER_SIZE, seed=1), max_tokens=3)
        traces += trace(server, random_prompts([1, 2, 5, 13, 22] * 19, TOKENIZER_SIZE, seed=2), max_tokens=4)
        if drafts:
            assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 10
    assert server.process.returncode == 0
    stored = format_of(MODELS[name])
    bound = "fp8" if stored and stored.has_fp8_inputs else "bf16"
    assert not disagreements(Oracle(folder, "cpu"), bound, {"all": traces}, f"{name} {layout}")


def test_a_graph_exchanges_no_more_than_the_layout_needs(tmp_path):
    flags = [
        "-tp",
        2,
        "-dp",
        2,
        "--streams",
        2,
        "--prompt-len",
        4,
        "--output-len",
        6,
        "--json",
        "--skip-tokenizer-init",
    ]
    result = run("bench", write_model(tmp_path, MODELS["kimi_linear"]), "--device", "cuda", *flags)
    assert result.returncode == 0, result.stderr
    traffic = json.loads(result.stdout)["decode"][0]["traffic"]
    assert traffic["collectives"] == traffic["needed_collectives"] == 7
    assert 0 < traffic["bytes"] <= traffic["needed_bytes"]


def test_nccl_keeps_to_loopback_and_a_lost_rank_ends_the_server(tiny_checkpoint, job):
    """With one row and no drafts or cache, every request rounds alike."""
    flags = ["--max-model-len", 64, "--max-num-seqs", 1, "-sc.method", "none", "--no-enable-prefix-caching", "-tp", 2]
    with Server(tiny_checkpoint("llama"), "--device", "cuda", *flags, env=job.env) as server, job.leaving_nothing():
        addresses = set(open_addresses(job))
        error_after(lambda: os.kill(job.rank(1), signal.SIGKILL), server)
        assert server.process.wait(20) == 1
    assert addresses - {"00000000000000000000000001000000"} == {"0100007F"}


def test_more_ranks_than_gpus_are_refused(tiny_checkpoint):
    env = {"HEADRACE_SHARE_GPUS": "", "CUDA_VISIBLE_DEVICES": "0"}
    log = failure(tiny_checkpoint("llama"), "--device", "cuda", "--port", 0, "-tp", 2, env=env)
    assert "take 2 GPUs, and the ranks find 1" in log


def test_only_several_ranks_need_nccl(tiny_checkpoint, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_NCCL_SO_PATH", str(tmp_path / "libnccl.so.2"))
    assert "nvidia-nccl-cu13" in failure(tiny_checkpoint("llama"), "--device", "cuda", "--port", 0, "-tp", 2)
    with serve(tiny_checkpoint("llama"), "cuda", "bf16", *LIMITS) as server:
        assert server.complete([5], max_tokens=1)["usage"]["completion_tokens"] == 1
