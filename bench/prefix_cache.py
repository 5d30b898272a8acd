"""Times turns on a long cached conversation, and a very long prompt beside a stream, over HTTP.

    python bench/prefix_cache.py [--conversation N] [--long-prompt N] -- build/release/bin/headrace serve MODEL FLAGS

The text is that of Python's standard library, which is at hand everywhere and does not repeat itself.
"""

import argparse
import bisect
import itertools
import json
import random
import re
import statistics
import sysconfig
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from serving import serve

TURN_TOKENS = 200
CHARACTERS_PER_TOKEN = 4.3
PHASES = ("queue", "prefill")
JSON = {"content-type": "application/json"}

Message = dict[str, str]


def passages(characters: int) -> Iterator[str]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        text = path.read_text(errors="replace")
        for start in range(0, len(text) - characters, characters):
            yield text[start : start + characters]


def count_tokens(client: httpx.Client, messages: list[Message]) -> int:
    body = {"messages": messages, "cache_salt": "counting"}  # So that no timed request finds its tokens remembered.
    return int(client.post("/tokenize", json=body).raise_for_status().json()["count"])


def write_conversation(client: httpx.Client, texts: Iterator[str], tokens: int) -> list[Message]:
    messages: list[Message] = []
    while (lacking := tokens - (count_tokens(client, messages) if messages else 0)) > 0:
        for _ in range(lacking // (3 * TURN_TOKENS) + 1):
            messages += [{"role": role, "content": next(texts)} for role in ("user", "assistant")]
    return messages


def time_turn(client: httpx.Client, messages: list[Message]) -> tuple[float, int, int]:
    """Seconds until the first token, the prompt's tokens, and how many of them were cached."""
    options = {"stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps({"messages": messages, "max_tokens": 1} | options).encode()
    start = time.perf_counter()
    with client.stream("POST", "/v1/chat/completions", content=body, headers=JSON) as response:
        events = [(time.perf_counter(), line) for line in response.raise_for_status().iter_lines() if "{" in line]
    usage = json.loads(events[-1][1].removeprefix("data: "))["usage"]
    return events[0][0] - start, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def next_turn(client: httpx.Client, text: str) -> list[Message]:
    """A short reply and as much of the text as adds TURN_TOKENS to a prompt, with all that the template adds."""
    before = [{"role": "user", "content": "Hello"}]

    def turn(characters: int) -> list[Message]:
        return [{"role": "assistant", "content": "Go on."}, {"role": "user", "content": text[:characters]}]

    wanted = count_tokens(client, before) + TURN_TOKENS
    return turn(bisect.bisect_left(range(len(text)), wanted, key=lambda n: count_tokens(client, before + turn(n))))


def server_seconds(client: httpx.Client) -> list[float]:
    """Summed over all requests so far: from arrival to the first step, and from there to the first token."""
    metrics = client.get("/metrics").text
    sums = (re.findall(rf"^vllm:request_{phase}_time_seconds_sum.* (\S+)", metrics, re.M) for phase in PHASES)
    return [float(value) for (value,) in sums]


def converse(client: httpx.Client, tokens: int, turns: int) -> None:
    characters = round(TURN_TOKENS * CHARACTERS_PER_TOKEN)
    texts = passages(characters)
    messages = [*write_conversation(client, texts, tokens), {"role": "user", "content": next(texts)}]
    additions = [next_turn(client, next(texts) + next(texts) + next(texts)) for _ in range(turns)]
    seconds, length, _ = time_turn(client, messages)
    print(f"{length} tokens in {len(messages)} messages, cold: first token after {seconds * 1000:.0f} ms")
    rows = []
    for addition in additions:
        messages += addition
        earlier_length, earlier = length, server_seconds(client)
        seconds, length, cached = time_turn(client, messages)
        reading, computing = (1000 * (now - then) for now, then in zip(server_seconds(client), earlier, strict=True))
        rows.append((seconds * 1000, reading, computing, length - earlier_length, length - cached))
    times = [row[0] for row in rows]
    total, reading, computing, added, computed = map(statistics.median, zip(*rows, strict=True))
    print(
        f"Medians of {turns} turns that add {added:.0f} tokens and compute {computed:.0f}: first token after "
        f"{total:.1f} ms ({min(times):.1f} to {max(times):.1f}), of which the server read the request for "
        f"{reading:.1f} and ran steps for {computing:.1f}"
    )


def decode_until(client: httpx.Client, done: threading.Event, arrivals: list[float]) -> None:
    body = {"prompt": [5, 6, 7], "max_tokens": 30_000, "ignore_eos": True, "stream": True}
    while not done.is_set():
        with client.stream("POST", "/v1/completions", json=body) as response:
            lines = itertools.takewhile(lambda _: not done.is_set(), response.raise_for_status().iter_lines())
            arrivals.extend(time.perf_counter() for line in lines if line)


def read_long_prompt(client: httpx.Client, tokens: int) -> None:
    body = json.dumps({"prompt": random.Random(0).choices(range(3, 500), k=tokens), "max_tokens": 1}).encode()
    done = threading.Event()
    arrivals: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(decode_until, client, done, arrivals)
        try:
            while not arrivals and not stream.done():
                time.sleep(0.01)
            start = time.perf_counter()
            client.post("/v1/completions", content=body, headers=JSON).raise_for_status()
            seconds = time.perf_counter() - start
        finally:
            done.set()
        stream.result()
    gaps = [1000 * (later - earlier) for earlier, later in itertools.pairwise(arrivals) if later > start]
    print(
        f"{tokens} tokens beside a stream: first token after {seconds:.1f} s; meanwhile the stream had {len(gaps)} "
        f"steps, a median of {statistics.median(gaps):.0f} ms and at most {max(gaps):.0f} ms apart"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", nargs="+")
    parser.add_argument("--conversation", type=int, default=100_000, help="tokens, or 0 to leave it out")
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--long-prompt", type=int, default=1_000_000, help="tokens, or 0 to leave it out")
    arguments = parser.parse_args()
    with serve(arguments.command) as client:
        if arguments.conversation > 0:
            converse(client, arguments.conversation, arguments.turns)
        if arguments.long_prompt > 0:
            read_long_prompt(client, arguments.long_prompt)


if __name__ == "__main__":
    main()
