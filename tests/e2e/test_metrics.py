"""The series of /metrics have the values that their names promise."""

import re

import pytest
from api import COMPLETIONS, FLAGS, connect, raw_post, wait_until, wait_until_idle

from server import Server

NO_DRAFTS = "--speculative-config.method=none"


@pytest.fixture
def server(tiny_checkpoint):
    with Server(tiny_checkpoint("llama"), *FLAGS, NO_DRAFTS, "--max-num-seqs", 1) as server:
        yield server


def histogram(server, name):
    return server.metric(f"vllm:{name}_count"), server.metric(f"vllm:{name}_sum")


def endings(server):
    pairs = re.findall(
        r'request_success_total\{.*finished_reason="(\w+)".*\} (\d+)', server.client.get("/metrics").text
    )
    return {reason: int(count) for reason, count in pairs}


def test_sizes_and_times(server):
    server.complete([5] * 10, max_tokens=20, n=2, ignore_eos=True)
    server.complete([6] * 3, max_tokens=7, logit_bias={9: 100}, stop_token_ids=[9])
    wait_until_idle(server)

    assert endings(server) == {"length": 2, "stop": 1, "abort": 0, "error": 0}
    assert histogram(server, "request_prompt_tokens") == (3, server.metric("vllm:prompt_tokens_total")) == (3, 23)
    assert (
        histogram(server, "request_generation_tokens") == (3, server.metric("vllm:generation_tokens_total")) == (3, 41)
    )
    assert histogram(server, "request_params_max_tokens") == (3, 47)
    assert histogram(server, "request_params_n") == (2, 3)
    assert histogram(server, "request_max_num_generation_tokens") == (2, 21)
    assert histogram(server, "inter_token_latency_seconds")[0] == 38
    assert histogram(server, "request_time_per_output_token_seconds")[0] == 2

    # A step may have been launched past the stop token.
    steps, tokens = histogram(server, "iteration_tokens_total")
    assert (steps, tokens + server.metric("vllm:prompt_tokens_cached_total")) in [(41, 61), (42, 62)]

    def seconds(name):
        return histogram(server, f"{name}_seconds")[1]

    queue, prefill, decode = (seconds(f"request_{phase}_time") for phase in ("queue", "prefill", "decode"))
    assert min(queue, prefill, decode) > 0
    assert queue > decode / 20  # The second choice waited for the first.
    assert seconds("time_to_first_token") == pytest.approx(queue + prefill)
    assert seconds("request_inference_time") == pytest.approx(prefill + decode)
    assert seconds("e2e_request_latency") == pytest.approx(queue + prefill + decode)
    assert seconds("inter_token_latency") == pytest.approx(decode) == seconds("time_per_output_token")


def test_gauges_follow_a_request_until_it_is_left(server):
    with connect(server) as connection:
        connection.sendall(raw_post(COMPLETIONS, prompt=[5], n=200, max_tokens=2000, ignore_eos=True))
        wait_until(lambda: server.metric("vllm:num_requests_running") == 1)
        assert 100 < server.metric("vllm:num_requests_waiting") < 200
        wait_until(lambda: 0 < server.metric("vllm:kv_cache_usage_perc") < 1)
    wait_until_idle(server)
    ended = endings(server)
    assert ended["abort"] == 200 - ended["length"] > 100


def test_the_prefix_cache(server):
    usages = [server.complete([5] * 300 + [token], max_tokens=1)["usage"] for token in (6, 7, 8)]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert server.metric("vllm:prompt_tokens_cached_total") == cached > 0
    for name in ("prefix_cache", "gpu_prefix_cache"):
        assert (server.metric(f"vllm:{name}_hits_total"), server.metric(f"vllm:{name}_queries_total")) == (cached, 903)
