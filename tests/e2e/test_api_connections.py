"""HTTP itself, and clients that leave or stall."""

import http.client
import json
import random
import re
import socket
import time

import pytest
from api import COMPLETIONS, FLAGS, PROMPT, connect, raw_post, refusal, wait_until, wait_until_idle

from server import Server

LONG = {"prompt": PROMPT, "max_tokens": 2000, "ignore_eos": True}
LAST_REQUEST = b"GET /version HTTP/1.1\r\nConnection: close\r\n\r\n"


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    with Server(tiny_checkpoint("llama"), *FLAGS, "--max-num-seqs", 4) as server:
        yield server


def read_to_end(connection):
    with connection.makefile("rb") as reader:
        return reader.read()


def talk(server, request):
    with connect(server) as connection:
        connection.sendall(request)
        return read_to_end(connection)


def statuses(responses):
    return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d+)", responses)]


def test_pipelined_requests_are_answered_in_order(server):
    streamed = raw_post(COMPLETIONS, prompt=PROMPT, stream=True)
    others = raw_post(COMPLETIONS) + b"GET /health?probe=1 HTTP/1.1\r\n\r\n" * 3000
    assert statuses(talk(server, streamed + others + LAST_REQUEST)) == [200, 400] + [200] * 3001


def test_a_request_may_arrive_a_byte_at_a_time_and_in_chunks(server):
    head = b"POST /detokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n"
    with connect(server) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in head + b'5\r\n{"tok\r\n9\r\nens":[2]}\r\n0\r\n\r\n':
            connection.send(bytes([byte]))
            time.sleep(0.001)
        assert read_to_end(connection).endswith(b'{"prompt":"<|im_end|>"}')


def test_expect_continue(server):
    body = b'{"tokens": []}'
    with connect(server) as connection:
        connection.sendall(
            b"POST /detokenize HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(body)
        )
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body + LAST_REQUEST)
        assert statuses(read_to_end(connection)) == [200, 200]


def test_head_gets_no_body(server):
    first, second, body = talk(server, b"HEAD /version HTTP/1.1\r\n\r\n" + LAST_REQUEST).split(b"\r\n\r\n")
    assert statuses(first) == statuses(second) == [200]
    assert b"Content-Length: %d\r\n" % len(body) in first


def test_an_http_1_0_stream_ends_with_the_connection(server):
    request = raw_post(COMPLETIONS, prompt=PROMPT, stream=True).replace(b"HTTP/1.1", b"HTTP/1.0")
    _, body = talk(server, request).split(b"\r\n\r\n")
    assert body.startswith(b"data: {")
    assert body.endswith(b"data: [DONE]\n\n")


def test_size_limits(server):
    body = json.dumps({"prompt": "a"})
    assert server.client.post("/tokenize", content=body.ljust(32 << 20)).status_code == 200
    assert (
        "33554432 bytes" in refusal(server.client.post("/tokenize", content=body.ljust((32 << 20) + 1)), 413)["message"]
    )
    assert statuses(
        talk(server, b"POST /tokenize HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 99999999999\r\n\r\n")
    ) == [413]
    assert statuses(talk(server, b"GET /health HTTP/1.1\r\nX: " + b"x" * 70_000 + b"\r\n\r\n")) == [431]
    assert statuses(talk(server, b"\x16\x03\x01 not HTTP\r\n\r\n")) == [400]


def test_many_connections_at_once(server):
    connections = [connect(server) for _ in range(600)]
    for connection in connections:
        connection.sendall(LAST_REQUEST)
    for connection in connections:
        with connection:
            assert statuses(read_to_end(connection)) == [200]


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_cancels_running_and_waiting_choices(server, stream):
    before = server.metric("vllm:generation_tokens_total")
    with connect(server) as connection:
        connection.sendall(raw_post(COMPLETIONS, n=64, stream=stream, **LONG))
        wait_until(lambda: server.metric("vllm:num_requests_running") == 4)
        assert server.metric("vllm:num_requests_waiting") > 0
        assert server.metric("vllm:kv_cache_usage_perc") > 0
    wait_until_idle(server)
    assert server.metric("vllm:generation_tokens_total") - before < 16 * LONG["max_tokens"]


def test_clients_that_leave_at_any_moment_leave_nothing_behind(server):
    chance = random.Random(0)
    expected = server.complete(PROMPT, seed=1)["choices"]
    for _ in range(100):
        options = {"stream": chance.random() < 0.5, "echo": True, "logprobs": 5, "n": chance.choice([1, 6])}
        request = raw_post(COMPLETIONS, prompt=[7] * 100, max_tokens=chance.choice([1, 1900]), **options)
        with connect(server) as connection:
            connection.sendall(request[: chance.choice([None, None, None, 20, -5])])
            time.sleep(chance.random() * 0.02)
    wait_until_idle(server)
    assert server.complete(PROMPT, seed=1)["choices"] == expected


def test_a_reader_that_stalls_holds_up_nobody_and_loses_nothing(server):
    with connect(server) as stalled:
        # Far more bytes than the kernel's buffers hold.
        before = server.metric("vllm:request_success_total")
        options = {"echo": True, "logprobs": 20, "return_tokens_as_token_ids": True, "ignore_eos": True}
        stalled.sendall(raw_post(COMPLETIONS, prompt=[7] * 300, n=64, max_tokens=3, stream=True, **options))
        wait_until(lambda: server.metric("vllm:request_success_total") == before + 64)
        wait_until_idle(server)
        assert server.complete(PROMPT, ignore_eos=True)["usage"]["completion_tokens"] == 16

        response = http.client.HTTPResponse(stalled)
        response.begin()
        *events, last, _ = response.read().split(b"\n\n")
    lengths = {}
    for event in events:
        (choice,) = json.loads(event.removeprefix(b"data: "))["choices"]
        lengths.setdefault(choice["index"], []).append(len(choice["logprobs"]["tokens"]))
    assert (lengths, last) == ({index: [301, 1, 1] for index in range(64)}, b"data: [DONE]")
