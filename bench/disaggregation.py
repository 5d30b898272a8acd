"""Times the hand-over of prompts between two servers on this machine, and what it does to a running stream.

    python bench/disaggregation.py [--prompts N...] -- build/release/bin/headrace serve MODEL FLAGS

Both servers run with these flags, so on one GPU each must take less than half of its memory.
"""

import argparse
import itertools
import json
import random
import re
import socket
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
from prefix_cache import decode_until
from serving import serve

REPEATS = 3


def metric(client: httpx.Client, name: str) -> float:
    return float(re.findall(rf"^vllm:{name}\S* (\S+)", client.get("/metrics").text, re.MULTILINE)[0])


def first_token(client: httpx.Client, prompt: list[int], params: object) -> tuple[float, object]:
    """The seconds that it takes, and the reply's `kv_transfer_params`."""
    request = client.build_request(
        "POST", "/v1/completions", json={"prompt": prompt, "max_tokens": 1, "kv_transfer_params": params}
    )
    start = time.perf_counter()
    reply = client.send(request).raise_for_status()
    return time.perf_counter() - start, reply.json().get("kv_transfer_params")


def gaps_during_import(decode: httpx.Client, prompt: list[int], params: object) -> tuple[float, float, float]:
    """A stream's median gap before the import, and its mean and longest gaps during it."""
    done = threading.Event()
    arrivals: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(decode_until, decode, done, arrivals)
        try:
            while len(arrivals) < 50 and not stream.done():
                time.sleep(0.01)
            seconds, _ = first_token(decode, prompt, params)
            start = time.perf_counter() - seconds
        finally:
            done.set()
        stream.result()
    before = [later - earlier for earlier, later in itertools.pairwise(arrivals) if later < start]
    during = [later - earlier for earlier, later in itertools.pairwise(arrivals) if later >= start]
    return statistics.median(before), statistics.mean(during), max(during)


def hand_over(prefill: httpx.Client, decode: httpx.Client, tokens: int) -> None:
    prompts = [random.Random(f"{tokens} {seed}").choices(range(3, 500), k=tokens) for seed in range(REPEATS + 1)]
    received = metric(decode, "kv_transfer_bytes_total")
    prefills, imports = [], []
    for prompt in prompts[:REPEATS]:
        seconds, params = first_token(prefill, prompt, {"do_remote_decode": True})
        prefills.append(seconds)
        imports.append(first_token(decode, prompt, params)[0])
    megabytes = (metric(decode, "kv_transfer_bytes_total") - received) / REPEATS / 1e6
    _, params = first_token(prefill, prompts[-1], {"do_remote_decode": True})
    usual, mean, longest = (1000 * gap for gap in gaps_during_import(decode, prompts[-1], params))
    if metric(decode, "nixl_num_failed_transfers_total") > 0:
        raise SystemExit("A transfer failed.")
    print(
        f"{tokens} tokens, {megabytes:.0f} MB: prefill {1000 * statistics.median(prefills):.0f} ms, import and first "
        f"token {1000 * statistics.median(imports):.0f} ms; a stream's tokens, usually {usual:.1f} ms apart, are "
        f"{mean:.1f} ms apart during an import, and at most {longest:.1f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", nargs="+")
    parser.add_argument("--prompts", type=int, nargs="+", default=[1024, 8192, 32768], help="their lengths")
    arguments = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def command(role: str) -> list[str]:
        config = {"kv_connector": "NixlConnector", "kv_role": role, "kv_ip": "127.0.0.1", "kv_port": port}
        extra = {"kv_connector_extra_config": {"peers": [f"127.0.0.1:{port}"]}}
        return [*arguments.command, "--kv-transfer-config", json.dumps(config | extra)]

    with serve(command("kv_producer")) as prefill, serve(command("kv_consumer")) as decode:
        for tokens in arguments.prompts:
            hand_over(prefill, decode, tokens)


if __name__ == "__main__":
    main()
