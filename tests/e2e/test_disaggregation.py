"""A prompt that one server has prefilled goes on in another as it would have, or else is computed again."""

import contextlib
import json
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from agreement import disagreements, random_prompts, serve, trace
from api import CHAT, COMPLETIONS, FLAGS, MESSAGES, connect, raw_post, refusal, wait_until
from checkpoints import CORPUS, random_values, write_model, write_tokenizer
from configs import TINY, TOKENIZER_SIZE
from disaggregation import (
    PREFILL_PARAMS,
    Proxy,
    computed_tokens,
    failures,
    free_ports,
    lease,
    offered_at,
    role,
    vllm_router,
    wait_until_released,
)
from drafters import DRAFTERS, agreeable_values, write_drafter, write_pair
from namespaces import LINK, ip, two_hosts
from oracle import Oracle

from server import Server, failure

pytestmark = pytest.mark.ucx

ALWAYS = {"enable_adaptive_verification": False}
SUFFIX = "--speculative-config", json.dumps({"method": "suffix"} | ALWAYS)
REPEATING = {"logit_bias": {"3": 12, "4": 10}}  # Replies that repeat themselves give drafts.
SAMPLED = {"max_tokens": 12, "ignore_eos": True, "temperature": 1, "seed": 5}
SCORED = SAMPLED | {"logprobs": 5}
POISON = {"HEADRACE_POISON": "nan"}
LEASE_SECONDS = 2


def prompt_of(length, seed=0):
    return random_prompts([length], TOKENIZER_SIZE, seed=1000 * seed + length)[0]


def accepted_drafts(server):
    return server.metric("vllm:spec_decode_num_accepted_tokens_total")


def choices(server, prompt, **body):
    return server.complete(prompt, **SCORED | body)["choices"]


@pytest.fixture(scope="module")
def model(tiny_checkpoint):
    return tiny_checkpoint("kimi_linear")


@pytest.fixture(scope="module")
def alone(model):
    """On the CPU, neither caches nor drafts nor the batch change a bit of what this one answers."""
    with Server(model, *FLAGS, "--no-enable-prefix-caching", "--speculative-config.method=none") as server:
        yield server


@pytest.fixture(scope="module")
def prefill(model):
    with Server(model, *FLAGS, *role("kv_producer", kv_lease_duration=LEASE_SECONDS), env=POISON) as server:
        yield server


@pytest.fixture(scope="module")
def decode(model, prefill):
    """Its two lanes and its few pages have all held other requests."""
    small = "--max-num-seqs", 2, "--num-gpu-blocks-override", 40
    with Server(
        model, *FLAGS, *SUFFIX, *small, *role("kv_consumer", peers=[offered_at(prefill)]), env=POISON
    ) as server:
        server.complete([prompt_of(100 + extra) for extra in range(6)], **SAMPLED, **REPEATING)
        yield server


def test_behind_vllm_router(alone, prefill, decode):
    pytest.importorskip("vllm_router")
    chat = SAMPLED | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 3}
    requests = [(COMPLETIONS, SCORED | REPEATING | {"prompt": prompt_of(length)}) for length in (2, 3, 64, 65, 66, 700)]
    requests += [(COMPLETIONS, SCORED | {"prompt": CORPUS}), (CHAT, chat), (CHAT, chat | {"cache_salt": "tenant"})]
    requests += [(CHAT, chat | {"response_format": {"type": "json_object"}, "ignore_eos": False})]
    computed, accepted = computed_tokens(decode), accepted_drafts(decode)

    with vllm_router(prefill, decode) as router:

        def ask(path, body):
            response = router.post(path, json=body | {"model": "tiny"})
            assert response.status_code == 200, response.text
            return response

        def said(reply):
            return [(choice.get("text"), choice.get("message"), choice["logprobs"]) for choice in reply["choices"]]

        with ThreadPoolExecutor(len(requests)) as pool:
            replies = list(pool.map(lambda request: ask(*request).json(), requests))
        assert list(map(said, replies)) == [said(alone.post(path, **body)) for path, body in requests]

        streamed = chat | {"messages": [{"role": "user", "content": CORPUS[:200]}]}
        lines = [line for line in ask(CHAT, streamed | {"stream": True}).text.split("\n") if line.startswith("data: {")]
        deltas = [choice["delta"] for line in lines for choice in json.loads(line.removeprefix("data: "))["choices"]]
        whole = alone.post(CHAT, **streamed)["choices"][0]["message"]
        assert "".join(delta["content"] for delta in deltas) == whole["content"]

        response = {"input": CORPUS[100:300], "max_output_tokens": 8, "temperature": 0}
        response["text"] = {"format": {"type": "json_object"}}
        output = ask("/v1/responses", response).json()["output"]
        assert output[0]["content"] == alone.post("/v1/responses", **response)["output"][0]["content"]

    assert computed_tokens(decode) - computed == len(requests) + 2
    assert accepted_drafts(decode) > accepted + 10
    wait_until_released(prefill, decode)


def travelled_bytes(prefill, decode, prompt_length):
    before = decode.metric("vllm:kv_transfer_bytes_total")
    Proxy(prefill, decode).complete(prompt_of(prompt_length), max_tokens=1)
    return decode.metric("vllm:kv_transfer_bytes_total") - before


def test_only_what_the_prompt_holds_travels(prefill, decode):
    states, window, latents = 3 * 4 * 128 * 128, 3 * 3 * 3 * 4 * 128, 2 * 70 * 576
    assert travelled_bytes(prefill, decode, 71) == 4 * (states + window + latents)


@pytest.mark.parametrize(
    ("prompt", "body", "computed"),
    [
        ([prompt_of(90), prompt_of(30), prompt_of(90), [7]], {}, 4),
        (prompt_of(150), {"n": 3}, 3),
        (prompt_of(40), {"echo": True}, 40),
        (prompt_of(41), {"structured_outputs": {"regex": "[a-f]{20}"}}, 1),
    ],
    ids=["batch", "choices", "scored prompt", "grammar"],
)
def test_request_forms(alone, prefill, decode, prompt, body, computed):
    before = computed_tokens(decode)
    assert choices(Proxy(prefill, decode), prompt, **body) == choices(alone, prompt, **body)
    assert computed_tokens(decode) - before == computed
    wait_until_released(prefill, decode)


def test_anthropics_messages(alone, prefill, decode):
    path, body = "/v1/messages", {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "temperature": 0}
    before = computed_tokens(decode)
    reply = decode.post(path, **body, kv_transfer_params=lease(prefill, path, **body))
    assert reply["content"] == alone.post(path, **body)["content"]
    assert computed_tokens(decode) == before + 1


def test_a_state_that_decoding_left_travels_with_its_ring(alone, prefill, decode):
    for reply_tokens in (43, 46):
        prompt = prompt_of(30, reply_tokens)
        reply = prefill.complete(prompt, **SAMPLED | {"max_tokens": reply_tokens}, return_token_ids=True)
        prompt += reply["choices"][0]["token_ids"]
        before = computed_tokens(prefill), computed_tokens(decode)
        assert choices(Proxy(prefill, decode), prompt) == choices(alone, prompt)
        assert (computed_tokens(prefill), computed_tokens(decode)) == (before[0] + 1, before[1] + 1)


def recomputes(decode, params, prompt, expected, why, **body):
    before = failures(decode), computed_tokens(decode), decode.log().count(why)
    assert choices(decode, prompt, kv_transfer_params=params, **body) == expected
    after = failures(decode), computed_tokens(decode), decode.log().count(why)
    assert after == (before[0] + 1, before[1] + len(prompt), before[2] + 1)


def test_caches_serve_only_their_own_tokens_and_salt(alone, prefill, decode):
    prompt, why = prompt_of(50), "other tokens or another cache_salt"
    for other, body in ([prompt[0] ^ 1, *prompt[1:]], {}), (prompt, {"cache_salt": "other"}):
        recomputes(decode, lease(prefill, prompt=prompt), other, choices(alone, other), why, **body)
    wait_until_released(prefill, decode)


def tuned_values(tensor, device):
    return random_values(tensor, device) * (1.02 if "layers.2.self_attn.kv_b_proj" in tensor.name else 1)


@pytest.mark.parametrize(
    "flags",
    [(), ("--dtype", "bfloat16"), ("--hf-overrides", '{"rms_norm_eps": 0.01}')],
    ids=["one tensor", "precision", "config"],
)
def test_caches_serve_only_their_own_model(model, prefill, tmp_path, flags):
    if not flags:
        model = write_model(tmp_path, TINY["kimi_linear"], values_of=tuned_values)
        write_tokenizer(model)
    prompt = prompt_of(20)
    with Server(model, *FLAGS, *flags, *role("kv_consumer", peers=[offered_at(prefill)])) as other:
        expected = choices(other, prompt, cache_salt="alone")
        recomputes(other, lease(prefill, prompt=prompt), prompt, expected, "another model, drafter or precision")
        wait_until_released(prefill, other)


def test_a_lease_ends_unless_its_request_waits(alone, prefill, decode):
    expired = prefill.metric("vllm:nixl_num_kv_expired_reqs_total")
    claimed, forgotten = prompt_of(60), prompt_of(61)
    params = [lease(prefill, prompt=prompt) for prompt in (claimed, forgotten)]
    assert prefill.metric("vllm:kv_cache_usage_perc") > 0
    with ThreadPoolExecutor() as pool, connect(decode) as hog:
        hog.sendall(raw_post(COMPLETIONS, prompt=[5], n=100, max_tokens=600, ignore_eos=True, stream=True))
        wait_until(lambda: decode.metric("vllm:num_requests_waiting") > 0)
        waiting = pool.submit(decode.complete, claimed, **SCORED, kv_transfer_params=params[0])
        wait_until(lambda: prefill.metric("vllm:nixl_num_kv_expired_reqs_total") == expired + 1)
        assert prefill.metric("vllm:kv_transfer_leases") == 1
    assert waiting.result()["usage"]["prompt_tokens_details"]["cached_tokens"] == len(claimed) - 1
    assert waiting.result()["choices"] == choices(alone, claimed)
    recomputes(decode, params[1], forgotten, choices(alone, forgotten), "its lease has ended")
    wait_until_released(prefill, decode)


def test_a_client_that_leaves_releases_its_lease(prefill, decode):
    before = prefill.metric("vllm:nixl_num_kv_expired_reqs_total"), failures(decode)
    prompt = prompt_of(400)
    params = lease(prefill, prompt=prompt)
    prefill.process.send_signal(signal.SIGSTOP)
    try:
        with connect(decode) as client:
            client.sendall(raw_post(COMPLETIONS, prompt=prompt, kv_transfer_params=params))
            wait_until(lambda: decode.metric("vllm:kv_cache_usage_perc") > 0)
        wait_until_released(decode)
    finally:
        prefill.process.send_signal(signal.SIGCONT)
    wait_until_released(prefill)
    assert (prefill.metric("vllm:nixl_num_kv_expired_reqs_total"), failures(decode)) == before


def test_leases_hold_up_prompts_and_a_shutdown_until_they_are_fetched(model, alone):
    """The arena has room for one prompt and its lease."""
    small = "--num-gpu-blocks-override", 9, "--step-timeout", 0.5
    prompts = prompt_of(130), prompt_of(131)
    with (
        Server(model, *FLAGS, *small, *role("kv_producer")) as prefill,
        Server(model, *FLAGS, *role("kv_consumer", peers=[offered_at(prefill)])) as decode,
        ThreadPoolExecutor() as pool,
    ):
        first = lease(prefill, prompt=prompts[0])
        second = pool.submit(lease, prefill, prompt=prompts[1])
        wait_until(lambda: prefill.metric("vllm:num_requests_waiting") == 1)
        time.sleep(0.6)
        assert prefill.client.get("/health").is_success
        assert not second.done()
        assert choices(decode, prompts[0], kv_transfer_params=first) == choices(alone, prompts[0])

        second.result()
        prefill.process.terminate()
        wait_until(lambda: "Waiting up to" in prefill.log())
        assert choices(decode, prompts[1], kv_transfer_params=second.result()) == choices(alone, prompts[1])
        assert computed_tokens(decode) == 2
        assert prefill.process.wait(10) == 0


def test_a_server_of_both_roles_does_not_wait_for_ever_for_pages_that_it_has_leased(model, alone):
    """It is its own peer, which is the smallest such ring, and has no room for a prompt beside its lease."""
    (port,) = free_ports(1)
    both = role("kv_both", port=port, peers=[f"127.0.0.1:{port}"], kv_lease_duration=1)
    prompt = prompt_of(130)
    with Server(model, *FLAGS, "--num-gpu-blocks-override", 9, "--no-enable-prefix-caching", *both) as server:
        recomputes(server, lease(server, prompt=prompt), prompt, choices(alone, prompt), "its lease has ended")
        wait_until_released(server)


def test_only_peers_are_reached_and_sockets_stay_on_loopback(alone, prefill, decode):
    prompt = prompt_of(10)
    params = lease(prefill, prompt=prompt)

    def refused(server, params, **body):
        body |= {"prompt": prompt, "kv_transfer_params": params}
        return refusal(server.client.post(COMPLETIONS, json=body))["message"]

    with socket.create_server(("127.0.0.1", 0)) as bystander:
        assert "not among the peers" in refused(decode, params | {"remote_port": bystander.getsockname()[1]})
        for name, value in ("remote_host", "localhost"), ("remote_port", 0), ("remote_request_id", "x" * 65):
            assert name in refused(decode, params | {name: value})
            assert name in refused(decode, params | {name: None})
        assert "kv_consumer" in refused(prefill, params)
        assert "kv_consumer" in refused(alone, params)
        assert "kv_producer" in refused(decode, PREFILL_PARAMS)
        assert "stream" in refused(prefill, PREFILL_PARAMS, stream=True)
        assert choices(decode, prompt, kv_transfer_params=params) == choices(alone, prompt)
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()

    for server in prefill, decode:
        assert {one.laddr.ip for one in psutil.Process(server.process.pid).net_connections()} == {"127.0.0.1"}
    assert not any("libucp" in region.path for region in psutil.Process(alone.process.pid).memory_maps())


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"kv_connector": "MooncakeConnector"}, "kv_connector must be NixlConnector"),
        ({"kv_role": None}, "kv_role is required"),
        ({"kv_port": 70000}, "kv_port must be"),
        ({"kv_connector_module_path": "x"}, "kv_connector_module_path is not supported"),
        ({"kv_connector_extra_config": {"bidirectional_kv_xfer": True}}, "bidirectional_kv_xfer is not supported"),
        ({"kv_connector_extra_config": {"kv_lease_duration": 0}}, "kv_lease_duration must be"),
        ({"kv_connector_extra_config": {"peers": ["127.0.0.1/33"]}}, "peers[0] must be like"),
        ({"kv_connector_extra_config": {"peers": ["192.0.2.0/24"]}}, "kv_ip must be this machine's address"),
    ],
)
def test_a_bad_config_is_named(model, change, named):
    flag, config = role("kv_both")
    assert named in failure(model, "--port", 0, flag, json.dumps(json.loads(config) | change), status=2)


def test_vllms_variables_name_the_port_which_must_be_free(model, prefill):
    host, port = offered_at(prefill).split(":")
    env = {"VLLM_NIXL_SIDE_CHANNEL_HOST": host, "VLLM_NIXL_SIDE_CHANNEL_PORT": port, "UCX_LOG_FILE": "stderr"}
    config = {"kv_connector": "NixlConnector", "kv_role": "kv_producer", "kv_load_failure_policy": "fail"}
    log = failure(model, "--port", 0, "--kv-transfer-config", json.dumps(config), env=env)
    assert f"Cannot offer caches at {host}:{port}" in log
    assert "`kv_load_failure_policy` in --kv-transfer-config has no effect" in log


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.cuda)


def attentive_values(tensor, device):
    """For a drafter whose guesses hang on what it has cached."""
    return agreeable_values(tensor, device) * (16 if "o_proj" in tensor.name else 1)


def acceptances(server, decode, salt):
    """A drafter without its cache is only slower. In fp32, a request that runs alone always drafts alike."""
    totals = [accepted_drafts(decode)]
    for prompt in random_prompts([5] * 6, TOKENIZER_SIZE, seed=3):
        trace(server, [prompt], 7, echo=False, cache_salt=salt)
        totals.append(accepted_drafts(decode))
    return [total - totals[0] for total in totals]


# For a token: the target's layers, and the drafter's.
CACHED_VALUES = {
    "eagle3_speculators": 2 * 576 + 2 * 2 * 128,
    "mtp_qwen3_next": 2 * 2 * 256 + 2 * 2 * 256,
    "mtp_qwen3_5": 2 * 2 * 256 + 2 * 2 * 256,
    "dflash": 2 * (2 * 2 * 256) + 2 * (2 * 2 * 128),
    "kimi_linear": 2 * 576,
    "scout": 4 * (2 * 2 * 128),
}


# Between them: both delta rules, latents, KV heads and key heads that are split and repeated, pages that all ranks
# hold alike, pages of different lengths, attention chunks, and both kinds of drafter.
@pytest.mark.mpi
@pytest.mark.parametrize(
    ("name", "precision", "prefill_layout", "decode_layout"),
    [
        ("eagle3_speculators", "fp32", "cpu -tp 2", "cpu"),
        ("mtp_qwen3_next", "bf16", "cpu", "cpu -tp 4"),
        ("dflash", "fp32", "cpu -tp 4", "cpu -tp 2"),
        ("scout", "fp32", "cpu -dp 2", "cpu -tp 2 -dp 2"),
        ("kimi_linear", "fp32", "cpu -tp 2", "cpu"),
        on_gpu("eagle3_speculators", "bf16", "cuda -tp 2", "cuda"),
        on_gpu("mtp_qwen3_5", "bf16", "cuda", "cuda -tp 2"),
        on_gpu("dflash", "bf16", "cuda", "cpu -tp 2"),
        on_gpu("eagle3_speculators", "bf16", "cpu -tp 2", "cuda"),
        on_gpu("scout", "bf16", "cuda", "cuda"),
    ],
)
def test_between_layouts(tiny_checkpoint, tmp_path, monkeypatch, name, precision, prefill_layout, decode_layout):
    monkeypatch.setenv("HEADRACE_SHARE_GPUS", "1")
    if name in DRAFTERS:
        folder, config = write_pair(tmp_path, name, agreeable=True)
        if "model" in config:
            write_drafter(Path(config["model"]), DRAFTERS[name], attentive_values)
        config, sampling = config | {"prompt_lookup_min": 1000}, {}
    else:
        folder, config, sampling = tiny_checkpoint(name), {"method": "suffix"}, REPEATING
    common = "--speculative-config", json.dumps(config | ALWAYS), "--max-num-seqs", 12, "--max-model-len", 320
    common += "--num-gpu-blocks-override", 150, "--max-num-batched-tokens", 512, "--kv-offloading-size", 0
    prompts = random_prompts([2, 3, 4, 9, 20, 30, 65, 66, 129, 270], TOKENIZER_SIZE, seed=2)

    def start(layout, *flags):
        device, *ranks = layout.split()
        return serve(folder, device, precision, *ranks, *common, *flags)

    with (
        start(prefill_layout, *role("kv_producer")) as prefill,
        start(decode_layout, *role("kv_consumer", peers=[offered_at(prefill)])) as decode,
    ):
        trace(decode, [prompt[:5] for prompt in prompts], 2, echo=False, cache_salt="earlier")
        before = computed_tokens(decode)
        traces = trace(Proxy(prefill, decode), prompts, 10, echo=False, **sampling)
        assert (computed_tokens(decode) - before, failures(decode)) == (len(prompts), 0)
        assert accepted_drafts(decode) > 5
        shorter, longer = (travelled_bytes(prefill, decode, length) for length in (7, 8))
        assert longer - shorter == CACHED_VALUES[name] * (4 if precision == "fp32" else 2)

        if name in DRAFTERS and precision == "fp32":
            imported = acceptances(Proxy(prefill, decode), decode, "imported")
            assert imported == acceptances(decode, decode, "computed")
            assert imported[-1] > 0
        wait_until_released(prefill, decode)
    title = f"{name} {prefill_layout} to {decode_layout}"
    assert not disagreements(Oracle(folder, "cpu"), precision, {"imported": traces}, title)


def serve_on(host, model, *flags):
    """UCX finds devices in /sys, which `ip netns exec` mounts anew. A new link takes a moment to run."""
    wait_until(lambda: b"state UP" in subprocess.check_output(["ip", "-n", host.name, "link", "show", LINK]))
    return Server(model, *FLAGS, *flags, prefix=("ip", "netns", "exec", host.name))


def descriptors(server):
    return psutil.Process(server.process.pid).num_fds()


def test_a_lost_peer_means_a_recomputed_answer(model, alone):
    """A prompt is on its way for seconds. The link is cut, and mended, and then the peer is killed."""
    prompts = [prompt_of(1000 + extra) for extra in range(2)]
    short = [prompt_of(20 + extra) for extra in range(2)]
    expected = [choices(alone, prompt) for prompt in prompts + short]

    with two_hosts() as (near, far), contextlib.ExitStack() as stack:
        prefill = stack.enter_context(serve_on(far, model, *role("kv_producer", far.address, kv_lease_duration=2)))
        peers = [f"{near.address}/24:{offered_at(prefill).split(':')[1]}"]
        consumer = role("kv_consumer", near.address, peers=peers, peer_timeout=1.5)
        decode = stack.enter_context(serve_on(near, model, *consumer))
        shaping = ["tbf", "rate", "16mbit", "burst", "64k", "latency", "50ms"]
        subprocess.run(["tc", "-n", far.name, "qdisc", "add", "dev", LINK, "root", *shaping], check=True)
        idle_descriptors = descriptors(decode)

        def leased(prompt, **body):
            with far.entered():
                return lease(prefill, prompt=prompt, **body)

        def imports():
            """The first request may still meet a connection that was begun while the link was cut."""
            salt = {"cache_salt": f"after {failures(decode)} failures"}
            reply = decode.complete(short[1], **SCORED, **salt, kv_transfer_params=leased(short[1], **salt))
            assert reply["choices"] == expected[3]
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"] == len(short[1]) - 1

        def interrupted(prompt, accident):
            failed, received = failures(decode), decode.metric("vllm:kv_transfer_bytes_total")
            params = leased(prompt)
            with ThreadPoolExecutor() as pool:
                answer = pool.submit(choices, decode, prompt, kv_transfer_params=params)
                wait_until(lambda: decode.metric("vllm:kv_transfer_bytes_total") > received)
                assert choices(decode, short[0]) == expected[2]
                assert not answer.done()
                accident()
            wait_until_released(decode)
            wait_until(lambda: descriptors(decode) <= idle_descriptors + 3)  # The test's own connections.
            assert failures(decode) == failed + 1
            return answer.result()

        with near.entered():
            assert interrupted(prompts[0], far.unplug) == expected[0]
            assert "silent for 1.5 s" in decode.log()
            with far.entered():
                wait_until_released(prefill)

            ip("-n", far.name, "address", "add", f"{far.address}/24", "dev", LINK)
            wait_until(imports)

            assert interrupted(prompts[1], prefill.process.kill) == expected[1]
