"""Mixed requests from many connections on small pools. Each answer must equal that of the same request alone.

HEADRACE_SOAK=full runs 100,000 requests from 1,000 connections, and `pytest -s` shows the figures.
"""

import asyncio
import json
import os
import random
import socket
import struct
import time
from collections import Counter
from pathlib import Path

import pytest
from api import COMPLETIONS, FLAGS, wait_until, wait_until_idle
from checkpoints import write_model, write_tokenizer
from configs import kimi_linear_config
from soak_cases import SECRET, CaseMaker, bad_request, read_answer

from server import Server

FULL = os.environ.get("HEADRACE_SOAK") == "full"
REQUESTS, CONNECTIONS, CASES = (100_000, 1000, 3000) if FULL else (2000, 200, 150)
ANSWER_SECONDS = 300
LOGPROB_TOLERANCE = 1e-4
MEMORY_GROWTH_BYTES = 8 << 20  # Over the last 75,000 requests of the full form, 112 bytes for each.

KEY = "soak"
BASELINE = ("--speculative-config.method=none", "--no-enable-prefix-caching")
SMALL_POOLS = ("--num-gpu-blocks-override", 24, "--max-num-seqs", 16, "--max-num-batched-tokens", 96)
SPILL = ("--kv-offloading-size", 0.005)
DRAFTS = ("--speculative-config", '{"method": "suffix", "enable_adaptive_verification": false}')


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The smallest that has a recurrent state, attention and experts."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64}
    config = kimi_linear_config("KM", heads=2, num_experts=4, num_experts_per_token=1, **sizes)
    folder = write_model(tmp_path_factory.mktemp("soak"), config)
    write_tokenizer(folder)
    return folder


def encode(path, body, key=KEY):
    head = f"POST {path} HTTP/1.1\r\nAuthorization: Bearer {key}\r\nContent-Length: {len(body)}\r\n\r\n"
    return (head + body).encode()


async def read_response(reader):
    """The status and the body. A stream keeps its chunks' sizes, on lines of their own."""
    head = await reader.readuntil(b"\r\n\r\n")
    if b"Transfer-Encoding: chunked" in head:
        return int(head[9:12]), await reader.readuntil(b"\r\n0\r\n\r\n")
    return int(head[9:12]), await reader.readexactly(int(head.split(b"Content-Length: ")[1].split()[0]))


def resident_bytes(server):
    return int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def open_connections(server):
    """Those that the server's side has not closed."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    port = f":{server.client.base_url.port:04X}"
    return sum(row[1].endswith(port) and row[3] != "0A" and row[9] != "0" for row in rows)


class Soak:
    def __init__(self, server, cases):
        self.server, self.cases = server, cases
        self.chance = random.Random(1)
        self.sent = 0
        self.counts = Counter()
        self.memory = []
        self.largest_difference = 0.0

    async def run(self):
        async with asyncio.TaskGroup() as clients:
            for _ in range(CONNECTIONS):
                clients.create_task(self._client())

    async def _client(self):
        while self.sent < REQUESTS:
            reader, writer = await asyncio.open_connection("127.0.0.1", self.server.client.base_url.port, limit=1 << 20)
            try:
                stays = True
                while stays and self.sent < REQUESTS:
                    async with asyncio.timeout(ANSWER_SECONDS):
                        stays = await self._act(reader, writer)
            finally:
                writer.close()

    async def _act(self, reader, writer):
        """Returns whether the connection can take another request."""
        self.sent += 1
        if self.sent % (REQUESTS // 4) == 0:
            self.memory.append(resident_bytes(self.server))
        (action,) = self.chance.choices([self._compare, self._leave, self._misbehave, self._intrude], [85, 9, 5, 1])
        stays = await action(reader, writer, self.chance.choice(self.cases))
        self.counts[action.__name__.strip("_")] += 1
        return stays

    def _vary(self, case, streamed):
        """A request whose answer is that of the case."""
        body = case.body | {"stream": streamed}
        if case.path.endswith("completions"):
            body |= {"stream_options": {"include_usage": True}} if streamed else {}
            extras = [{}, {"cache_salt": f"tenant {self.sent}"}, {"priority": -1}]
            body |= self.chance.choices(extras, [18, 1, 1])[0]
        return encode(case.path, json.dumps(body))

    async def _compare(self, reader, writer, case):
        streamed = self.chance.random() < 0.5
        writer.write(self._vary(case, streamed))
        status, content = await read_response(reader)
        assert status == 200, (case, content)
        (answer, scores), (expected, expected_scores) = read_answer(case.path, content, streamed), case.expected
        difference = max((abs(a - b) for a, b in zip(scores, expected_scores, strict=True)), default=0)
        assert answer == expected and difference <= LOGPROB_TOLERANCE, (case, content)
        self.largest_difference = max(self.largest_difference, difference)
        self.counts[case.path] += 1
        return True

    async def _leave(self, reader, writer, case):
        """Within the request, in the queue, or at the first token; with a close or a reset."""
        request = self._vary(case, streamed=True)
        moment = self.chance.choice(["sending", "waiting", "reading", "reading"])
        writer.write(request[: self.chance.randrange(len(request))] if moment == "sending" else request)
        if moment == "reading":
            assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
            await reader.readuntil(b"data: " if case.path.endswith("completions") else b"output_tokens")
        else:
            await asyncio.sleep(self.chance.random() * 0.02)
        if self.chance.random() < 0.5:
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return False

    async def _misbehave(self, reader, writer, case):
        path, body, expected = bad_request(self.chance, case)
        writer.write(encode(path, body))
        status, content = await read_response(reader)
        assert status == expected and "error" in json.loads(content), (path, body, content)
        return True

    async def _intrude(self, reader, writer, case):
        writer.write(encode(case.path, json.dumps(case.body), key="wrong"))
        assert (await read_response(reader))[0] == 401
        return False


def make_cases(model):
    maker = CaseMaker(seed=0)
    cases = [maker.make() for _ in range(CASES)]
    with Server(model, *FLAGS, *BASELINE) as server:
        for case in cases:
            response = server.client.post(case.path, json=case.body)
            assert response.status_code == 200, (case, response.text)
            case.expected = read_answer(case.path, response.content, streamed=False)
    return cases


def check_idle(server):
    """The scheduler audits its pages when it falls idle, or stops the process. The longest sequence needs them all."""
    wait_until_idle(server)
    wait_until(lambda: open_connections(server) == 1)
    longest = server.get("/v1/models")["data"][0]["max_model_len"]
    assert server.post(COMPLETIONS, prompt=[7] * (longest - 1), max_tokens=1)["usage"]["total_tokens"] == longest


def test_soak(model):
    cases = make_cases(model)
    environment = {"HEADRACE_POISON": "nan", "OMP_NUM_THREADS": "1" if FULL else "2"}
    with Server(model, *FLAGS, *SMALL_POOLS, *SPILL, *DRAFTS, "--api-key", KEY, env=environment) as server:
        server.client.headers["x-api-key"] = KEY
        soak, start = Soak(server, cases), time.monotonic()
        asyncio.run(soak.run())
        seconds = time.monotonic() - start
        check_idle(server)
        names = ("num_preemptions", "prefix_cache_hits", "spec_decode_num_accepted_tokens", "generation_tokens")
        totals = {name: int(server.metric(f"vllm:{name}_total")) for name in names}
        totals["spilled_pages"] = int(server.metric("vllm:prefix_cache_spilled_pages"))
        print(f"{seconds:.0f} s: {dict(soak.counts)}, {totals}; logprobs within {soak.largest_difference:.1e}")
        print(f"Resident MiB after each quarter: {[round(size / 2**20, 1) for size in soak.memory]}")

        assert soak.counts["compare"] >= 0.8 * REQUESTS
        assert all(totals.values()), totals
        assert not FULL or max(soak.memory) - soak.memory[0] <= MEMORY_GROWTH_BYTES
        server.process.terminate()
        assert server.process.wait(60) == 0  # A sanitizer's findings change it.
        assert SECRET not in server.log()
