"""Several CPU ranks answer as one does. What happens when one is lost is tested in test_lost_ranks.py."""

import itertools
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from agreement import disagreements, random_prompts, serve, trace
from api import COMPLETIONS, FLAGS, PROMPT, refusal, wait_until_idle
from checkpoints import SPECIAL_TOKENS, write_model
from configs import TINY, TOKENIZER_SIZE, kimi_linear_config
from disaggregation import Proxy, failures, offered_at, role, wait_until_released
from drafters import DRAFTERS, write_pair
from oracle import Oracle

from server import Server, failure, headrace_binary, run

pytestmark = pytest.mark.mpi

MARGIN = 17  # The most that a repeated prompt recomputes.
LIMITS = ("--max-model-len", 256, "--max-num-seqs", 4, "--max-num-batched-tokens", 40)

# Each has another drafter, or else a target that drafts from repeated text.
LAYOUTS = {
    "-tp 2": "maverick_fp8",
    "-tp 2 -ep": "mtp_deepseek_v3_fp8",
    "-tp 4": "eagle3_mla",
    "-tp 4 -ep": "dspark_mla",
    "-dp 2": "kimi_k25_int4",
    "-dp 2 -ep": "dflash",
    "-tp 2 -dp 2": "mtp_qwen3_next",
    "-tp 2 -dp 2 -ep": "kimi_linear",
}


def plain_prompts(lengths, seed):
    """Without control tokens, at which the cache would put its checkpoints."""
    first = len(SPECIAL_TOKENS)
    return [[first + token for token in prompt] for prompt in random_prompts(lengths, TOKENIZER_SIZE - first, seed)]


def cached(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def play(server):
    """Of two groups, one idles at first. In the batch, one decodes and ends while the other prefills."""
    sampling = {"echo": False, "logit_bias": {"3": 12, "4": 10}}
    alone = trace(server, plain_prompts([45], seed=1), 24, **sampling | {"echo": True})
    batch = trace(server, plain_prompts([150, 1, 2, 70], seed=2), 16, **sampling)
    turns = [trace(server, [one.tokens[: one.prompt_length] + [9] * 3], 8, **sampling)[0] for one in batch[::3]]
    assert all(one.cached_tokens >= one.prompt_length - 3 - MARGIN for one in turns)
    wait_until_idle(server)
    return {"alone": alone, "batch": batch, "cached": turns}


def tokens_of(workloads):
    return [one.tokens for workload in workloads.values() for one in workload]


@pytest.mark.parametrize(("layout", "case"), LAYOUTS.items())
def test_ranks_match_the_oracle_and_sample_as_one_rank_without_drafts(tiny_checkpoint, oracles, tmp_path, layout, case):
    if case in DRAFTERS:
        folder, config = write_pair(tmp_path, case, agreeable=True)
        config["prompt_lookup_min"] = 12
        oracle = Oracle(folder, "cpu")
    else:
        folder, config, oracle = tiny_checkpoint(case), {"method": "suffix"}, oracles(case, "cpu")
    drafts = json.dumps(config | {"enable_adaptive_verification": False})
    with serve(folder, "cpu", "fp32", *LIMITS, *layout.split(), "-sc", drafts) as server:
        workloads = play(server)
        accepted, verified = (
            server.metric(f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("accepted", "draft")
        )
        assert 5 < accepted < verified
    assert server.process.returncode == 0
    assert not disagreements(oracle, "fp32", workloads, f"{case} {layout}")
    with serve(folder, "cpu", "fp32", *LIMITS, "-sc.method", "none") as server:
        assert tokens_of(play(server)) == tokens_of(workloads)


def test_the_command_lines_for_eight_gpus(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128}
    write_model(tmp_path, kimi_linear_config("KM", heads=8, num_experts=8, num_experts_per_token=2, **sizes))
    workloads = {}
    for line in ("--enable-expert-parallel -tp 8 --trust-remote-code", "-tp 4 -dp 2"):
        with serve(tmp_path, "cpu", "fp32", *line.split()) as server:
            workloads[line] = trace(server, plain_prompts([20, 3, 1], seed=3), 5)
    assert not disagreements(Oracle(tmp_path, "cpu"), "fp32", workloads, "eight ranks")


@pytest.fixture(scope="module")
def groups(tiny_checkpoint):
    """trtllm-serve's way to say -dp 2 --enable-expert-parallel."""
    line = "--tp_size 2 --ep_size 2 --enable_attention_dp"
    with Server(tiny_checkpoint("kimi_linear"), *FLAGS, *line.split()) as server:
        assert "-tp 1 -dp 2 --enable-expert-parallel" in server.log()
        yield server


def test_a_request_goes_to_its_prefix_unless_a_router_names_the_group(groups):
    def send(prompt, group=None):
        headers = {} if group is None else {"X-data-parallel-rank": str(group)}
        return groups.client.post(COMPLETIONS, json={"prompt": prompt, "max_tokens": 1}, headers=headers)

    for group, prompt in enumerate(plain_prompts([60, 60], seed=4)):
        assert cached(send(prompt, group)) == 0
        assert cached(send(prompt)) >= len(prompt) - MARGIN
        assert cached(send(prompt, 1 - group)) == 0
    for group in (2, -1, "first"):
        assert "from 0 to 1" in refusal(send([5], group))["message"]


def test_every_group_follows_its_own_constraints(tiny_checkpoint, groups):
    request = {"prompt": [PROMPT, "The wheel", PROMPT * 20], "n": 2, "seed": 1, "max_tokens": 20}
    request["structured_outputs"] = {"regex": "(mill|race| )+[0-9]{3}"}
    with Server(tiny_checkpoint("kimi_linear"), *FLAGS) as server:
        assert groups.complete(**request)["choices"] == server.complete(**request)["choices"]


def mixed_requests(count):
    generator = random.Random(1)
    stems = plain_prompts([150] * 3, seed=5)
    features = [
        {"structured_outputs": {"regex": "(mill|race| )+[0-9]{3}"}},
        {"logit_bias": {"3": 12, "4": 10}, "ignore_eos": True},
        {"echo": True, "logprobs": 2},
        {"cache_salt": "tenant"},
        {"priority": -1},
        {"n": 3},
    ]
    for seed in range(count):
        request = {"prompt": generator.choice(stems)[: generator.randint(1, 150)], "max_tokens": 30, "seed": seed}
        for feature in [features[seed % 2], *generator.sample(features[2:], 2)]:
            request |= feature
        yield request | {"temperature": 1, "return_token_ids": True}


@pytest.mark.ucx
def test_features_combine_in_crowded_groups_that_import(tiny_checkpoint):
    """Groups differ in their masks, drafts, copies and transfers, and an arena holds two long sequences."""

    def tokens(server, request):
        return [choice["token_ids"] for choice in server.complete(**request)["choices"]]

    model, requests = tiny_checkpoint("kimi_linear"), list(mixed_requests(18))
    small = *LIMITS, "--num-gpu-blocks-override", 16, "--kv-offloading-size", 0.05
    small += "-sc", json.dumps({"method": "suffix", "enable_adaptive_verification": False})
    with Server(model, *FLAGS, *role("kv_producer")) as prefill, ThreadPoolExecutor(9) as pool:
        consumer = role("kv_consumer", peers=[offered_at(prefill)])
        with Server(model, *FLAGS, *small, "-tp", 2, "-dp", 2, *consumer, env={"HEADRACE_POISON": "nan"}) as decode:
            proxy = Proxy(prefill, decode)
            answers = list(pool.map(tokens, itertools.cycle([decode, proxy, proxy]), requests))
            assert decode.metric("vllm:external_prefix_cache_hits_total") > failures(decode) == 0
            wait_until_released(prefill, decode)
        assert answers == list(pool.map(tokens, itertools.repeat(prefill), requests))


@pytest.mark.parametrize(("tensor", "data", "streams"), [(2, 2, 4), (1, 2, 1)])
def test_a_step_exchanges_no_more_than_the_layout_needs(tiny_checkpoint, tensor, data, streams):
    """A block ends with a sum over the group, and the logits are gathered. Experts also reach the other groups."""
    config = TINY["kimi_linear"]
    layers, hidden, rows = config["num_hidden_layers"], config["hidden_size"], -(-streams // data)
    widths = [hidden] * 2 * layers + [config["vocab_size"]] if tensor > 1 else []
    if data > 1:
        widths += [data * (hidden + 2 * config["num_experts_per_token"]), data * hidden] * (layers - 1)
    flags = ["-tp", tensor, "-dp", data, "--streams", streams, "--prompt-len", 8, "--output-len", 48, "--json"]
    result = run("bench", tiny_checkpoint("kimi_linear"), "--device", "cpu", *flags)
    assert result.returncode == 0, result.stderr
    traffic = json.loads(result.stdout)["decode"][0]["traffic"]
    assert (traffic["needed_collectives"], traffic["needed_bytes"]) == (len(widths), 4 * rows * sum(widths))
    for count in ("collectives", "bytes"):  # A group whose streams end first needs less.
        assert traffic[f"needed_{count}"] / 2 < traffic[count] <= traffic[f"needed_{count}"]


def test_a_layout_that_does_not_divide_the_model_is_refused_before_loading(tiny_checkpoint):
    log = failure(tiny_checkpoint("kimi_linear"), "--device", "cpu", "--port", 0, "-tp", 3)
    assert "heads do not divide among 3 ranks. Use -tp 1 -dp 3, or -tp 2, or -tp 4." in log
    assert "Loading" not in log


def test_one_rank_needs_no_mpi_and_several_say_what_is_missing(tiny_checkpoint, tmp_path, monkeypatch):
    model, flags = tiny_checkpoint("llama"), ("--device", "cpu", "--skip-tokenizer-init", "--port", 0)
    assert "mpirun" in failure(model, *flags, "-tp", 2, env={"PATH": str(tmp_path)})

    build = Path(headrace_binary()).parents[1]
    shutil.copytree(build / "bin", tmp_path / "bin")
    shutil.copytree(build / "lib", tmp_path / "lib", ignore=shutil.ignore_patterns("libheadrace*"))
    monkeypatch.setenv("HEADRACE_BIN", str(tmp_path / "bin/headrace"))
    assert "need MPI, and this build has none" in failure(model, *flags, "-tp", 2)
    with Server(model, *flags) as server:
        assert server.complete([5], max_tokens=1)["usage"]["completion_tokens"] == 1
        assert "libmpi" not in Path(f"/proc/{server.process.pid}/maps").read_text()
