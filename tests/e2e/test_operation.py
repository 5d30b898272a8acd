"""What an operator relies on: keys, request ids, the log, the queue's bound, health, and how the server ends."""

import http.client
import json
import shutil
import signal
from pathlib import Path

import anthropic
import openai
import pytest
from api import CHAT, COMPLETIONS, FLAGS, MESSAGES, PROMPT, connect, raw_post, refusal, wait_until, wait_until_idle

from server import Server, failure, headrace_binary

ENDLESS = {"prompt": PROMPT, "n": 100, "max_tokens": 2000, "ignore_eos": True}
ONE_AT_A_TIME = ("--max-num-seqs", 1)
BODIES = {
    COMPLETIONS: {"prompt": PROMPT, "max_tokens": 1},
    CHAT: {"messages": MESSAGES, "max_tokens": 1},
    "/v1/responses": {"input": PROMPT, "max_output_tokens": 1},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 1},
}


@pytest.fixture
def model(tiny_checkpoint):
    return tiny_checkpoint("llama")


def open_choices(server):
    return server.metric("vllm:num_requests_running") + server.metric("vllm:num_requests_waiting")


def read_response(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


def test_a_key_guards_every_route_but_health_and_metrics(model):
    with Server(model, *FLAGS, "--api-key", "first", "second", env={"VLLM_API_KEY": "other"}) as server:
        assert [server.client.get(path).status_code for path in ("/health", "/metrics")] == [200, 200]
        for path in (*BODIES, "/tokenize", "/v1/messages/count_tokens", "/reset_prefix_cache", "/metrics/", "/none"):
            assert server.client.post(path, json={}).status_code == 401
        for path in ("/v1/models", "/version", "/tokenizer_info"):
            assert server.client.get(path).headers["www-authenticate"] == "Bearer"
        for key in ("other", "firs", "firstfirst", "First"):
            refusal(server.client.get("/version", headers={"x-api-key": key, "authorization": f"Bearer {key}"}), 401)
        for headers in ({"authorization": "bearer first"}, {"authorization": "Bearer no", "x-api-key": "second"}):
            assert server.client.get("/version", headers=headers).status_code == 200

        with connect(server) as connection:
            connection.sendall(b"POST /tokenize HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1000000\r\n\r\n")
            assert connection.recv(100).startswith(b"HTTP/1.1 401")
    assert "--api-key" in failure(model, "--api-key=", "--port", 0, status=2)


def test_the_sdks_know_a_wrong_key(model):
    with Server(model, *FLAGS, env={"VLLM_API_KEY": "right"}) as server:

        def respond(key):
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=key)
            return client.responses.create(model="tiny", **BODIES["/v1/responses"])

        def message(key):
            client = anthropic.Anthropic(base_url=server.url, api_key=key)
            return client.messages.create(model="tiny", **BODIES["/v1/messages"])

        for call in (respond, message):
            reply = call("right")
            assert reply.id.endswith(reply._request_id)
        with pytest.raises(openai.AuthenticationError) as raised:
            respond("wrong")
        assert raised.value.type == "invalid_request_error"
        with pytest.raises(anthropic.AuthenticationError) as raised:
            message("wrong")
        assert raised.value.body["error"]["type"] == "authentication_error"
        assert "right" not in server.log()


def test_request_ids_reach_the_response_and_the_log_and_prompts_do_not(model):
    with Server(model, *FLAGS, "--enable-log-requests") as server:
        ids = {server.client.get(path).headers["x-request-id"] for path in ("/health", "/health", "/none")}
        assert len(ids) == 3
        for stream in (False, True):
            body = {"prompt": "Confidential", "max_tokens": 2, "ignore_eos": True, "stream": stream}
            response = server.client.post(COMPLETIONS, json=body, headers={"x-request-id": "mine"})
            assert response.headers["x-request-id"] == "mine"
        response = server.client.post(COMPLETIONS, json={"prompt": "Confidential", "request_id": "a\r\nb: c"})
        assert (response.json()["id"], "b" in response.headers) == ("cmpl-a\r\nb: c", False)
        refusal(server.client.post(CHAT, json={"messages": [{"role": "Confidential"}]}))

        wait_until(lambda: 'Request "a\\r\\nb: c" finished' in server.log())
        assert server.log().count('Request "mine" finished') == 2
        assert "Confidential" not in server.log()


def test_a_full_queue_refuses_at_once_and_only_while_it_is_full(model):
    with Server(model, *FLAGS, *ONE_AT_A_TIME, "--max-num-queued-reqs", 100) as server:
        with connect(server) as connection:
            connection.sendall(raw_post(COMPLETIONS, **ENDLESS | {"n": 150}))  # An empty queue takes any request.
            wait_until(lambda: open_choices(server) > 100)
            for path, body in BODIES.items():
                response = server.client.post(path, json=body | {"stream": True})
                assert (response.status_code, response.headers["retry-after"]) == (429, "1")
                assert response.json()["error"]["type"] in ("RateLimitError", "rate_limit_error")
            assert server.client.get("/health").status_code == 200
            assert server.post("/tokenize", prompt=PROMPT)["count"] > 0
        wait_until_idle(server)
        assert server.complete(PROMPT, max_tokens=1)["usage"]["completion_tokens"] == 1


def test_sigterm_lets_open_requests_finish(model):
    request = raw_post(COMPLETIONS, prompt=PROMPT, max_tokens=50, ignore_eos=True)
    flags = (*FLAGS, *ONE_AT_A_TIME, "--shutdown-timeout", 600)
    with Server(model, *flags) as server, connect(server) as waiting, connect(server) as arriving, connect(server):
        with connect(server) as blocker:
            arriving.sendall(request[:-5])
            blocker.sendall(raw_post(COMPLETIONS, **ENDLESS | {"n": 1000}))
            wait_until(lambda: open_choices(server) > 0)
            waiting.sendall(request)
            assert server.client.get("/health").status_code == 200
            server.process.terminate()

            wait_until(lambda: server.client.get("/health").status_code == 503)
            late = server.client.post(COMPLETIONS, json={"prompt": PROMPT})
            assert ("stopping" in refusal(late, 503)["message"], late.headers["retry-after"]) == (True, "1")
            assert open_choices(server) > 0
        arriving.sendall(request[-5:])
        for connection in (waiting, arriving):
            status, body = read_response(connection)
            assert (status, json.loads(body)["usage"]["completion_tokens"]) == (200, 50)
        assert server.process.wait(20) == 0


@pytest.mark.parametrize(("stop", "timeout"), [(signal.SIGINT, 600), (signal.SIGTERM, 0.2)])
def test_sigint_or_the_timeout_fails_open_requests(model, stop, timeout):
    flags = (*FLAGS, *ONE_AT_A_TIME, "--shutdown-timeout", timeout)
    with Server(model, *flags) as server, connect(server) as whole, connect(server) as streamed:
        whole.sendall(raw_post(COMPLETIONS, **ENDLESS))
        streamed.sendall(raw_post(COMPLETIONS, stream=True, **ENDLESS))
        wait_until(lambda: open_choices(server) > 100)
        server.process.send_signal(stop)

        assert streamed.makefile("rb").read().endswith(b'"code":503}}\n\ndata: [DONE]\n\n\r\n0\r\n\r\n')
        assert whole.recv(100).startswith(b"HTTP/1.1 503")
        assert server.process.wait(20) == 0


@pytest.fixture
def broken_device(tmp_path, monkeypatch):
    """The flags that reach tests/cli/failing_device.cc."""
    build = Path(headrace_binary()).parents[1]
    plugin = build / "tests/libfailing_device.so"
    if not plugin.exists():
        pytest.skip("HEADRACE_BIN is not in a build folder")
    shutil.copytree(build / "bin", tmp_path / "bin")
    shutil.copytree(build / "lib", tmp_path / "lib", ignore=shutil.ignore_patterns("libheadrace*"))
    shutil.copy(plugin, tmp_path / "lib/libheadrace_cuda.so")
    monkeypatch.setenv("HEADRACE_BIN", str(tmp_path / "bin/headrace"))
    return ("--device", "cuda", "--skip-tokenizer-init", "--num-gpu-blocks-override", 20)


def test_a_failed_device_ends_the_process_with_an_error(model, broken_device):
    with Server(model, *broken_device) as server:
        assert server.client.post(COMPLETIONS, json={"prompt": [5]}).status_code == 500
        assert server.process.wait(20) == 1
        assert "the device is gone" in server.log()


def test_a_device_that_hangs_fails_health_and_then_the_process(model, broken_device):
    with Server(model, *broken_device, "--step-timeout", 0.4, env={"DEVICE_HANGS": "1"}) as server:
        assert server.client.get("/health").status_code == 200
        with connect(server) as connection:
            connection.sendall(raw_post(COMPLETIONS, prompt=[5]))
            wait_until(lambda: server.client.get("/health").status_code == 503)
            assert read_response(connection)[0] == 503
        assert server.process.wait(20) == 1
        assert "--step-timeout" in server.log()
