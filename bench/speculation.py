"""Times drafts against plain decoding over HTTP: on copying and editing a text, on free writing, and at full load.

    python bench/speculation.py build/release/bin/headrace [--model MODEL] [-- FLAGS OF headrace serve]

One server has drafts and one has none. They take turns, so that a drift of the machine's speed meets both alike.
"""

import argparse
import json
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx
from serving import serve

CODE = '''def read_levels(path):
    """Returns the water levels in a file, by day."""
    levels = {}
    with open(path) as lines:
        for line in lines:
            day, level = line.strip().split(",")
            levels[day] = float(level)
    return levels


def dry_days(levels, minimum):
    """Returns the days on which the wheel could not turn."""
    return sorted(day for day, level in levels.items() if level < minimum)


def longest_drought(levels, minimum):
    """Returns the largest number of dry days in a row."""
    longest = 0
    current = 0
    for day in sorted(levels):
        if levels[day] < minimum:
            current += 1
            longest = max(longest, current)
        else:
            current = 0
    return longest


def report(path, minimum=0.4):
    levels = read_levels(path)
    print("Days measured:", len(levels))
    print("Dry days:", len(dry_days(levels, minimum)))
    print("Longest drought:", longest_drought(levels, minimum))
'''
EDIT = f"```python\n{CODE}```\n\nAdd type hints to these functions."
SUBJECTS = ["a miller", "a lighthouse", "a long winter", "a lost letter", "a bridge", "two sisters", "a fox", "a clock"]
FORMS = ["a story", "an essay", "a letter", "a speech"]


class Workload(NamedTuple):
    prompts: list[str]
    concurrency: int
    max_tokens: int
    temperature: float


def workloads(streams: int) -> dict[str, Workload]:
    themes = [f"Write {form} about {subject}." for form in FORMS for subject in SUBJECTS]
    return {
        "edit": Workload([EDIT], 1, 400, 0),
        "write": Workload(themes[::11], 1, 200, 0.8),
        "load": Workload([themes[index % len(themes)] for index in range(streams)], streams, 100, 0.8),
    }


def run(client: httpx.Client, workload: Workload, repeat: int) -> tuple[float, list[str]]:
    """Tokens per second, from the first request to the last reply, and the replies. The prefix cache has no hits."""

    def ask(index: int, prompt: str) -> tuple[int, str]:
        body = {
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": workload.max_tokens,
            "temperature": workload.temperature,
            "seed": 1000 * repeat + index,
            "cache_salt": f"{repeat} {index}",
        }
        reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
        return reply["usage"]["completion_tokens"], reply["choices"][0]["message"]["content"]

    start = time.perf_counter()
    with ThreadPoolExecutor(workload.concurrency) as pool:
        counts, texts = zip(*pool.map(ask, range(len(workload.prompts)), workload.prompts), strict=True)
    return sum(counts) / (time.perf_counter() - start), list(texts)


def count_drafts(client: httpx.Client) -> tuple[float, float]:
    """Verified and accepted."""
    series = dict(re.findall(r"^vllm:spec_decode_num_(\w+)_total\S* (\S+)", client.get("/metrics").text, re.MULTILINE))
    return float(series["draft_tokens"]), float(series["accepted_tokens"])


def compare(name: str, workload: Workload, plain: httpx.Client, drafting: httpx.Client, repeats: int) -> None:
    speeds: dict[httpx.Client, list[float]] = {plain: [], drafting: []}
    texts: dict[httpx.Client, list[str]] = {plain: [], drafting: []}
    before = count_drafts(drafting)
    for repeat in range(repeats):
        for client in (plain, drafting) if repeat % 2 == 0 else (drafting, plain):
            speed, replies = run(client, workload, repeat)
            speeds[client].append(speed)
            texts[client] += replies
    verified, accepted = (now - then for now, then in zip(count_drafts(drafting), before, strict=True))
    ratios = [ours / theirs for ours, theirs in zip(speeds[drafting], speeds[plain], strict=True)]
    text = "same" if texts[plain] == texts[drafting] else "other"
    print(
        f"{name:<6} {statistics.median(speeds[plain]):8.1f} {statistics.median(speeds[drafting]):8.1f} tok/s  "
        f"{statistics.median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})  "
        f"{accepted:.0f} of {verified:.0f} drafts accepted, {text} text",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--speculative-config", default=json.dumps({"method": "suffix"}))
    parser.add_argument("--workloads", default="edit,write,load")
    parser.add_argument("--streams", type=int, default=32, help="at full load")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_intermixed_args()

    command = [options.binary, "serve", options.model, "--max-num-seqs", str(options.streams), *options.flags]
    with (
        serve([*command, "--speculative-config", json.dumps({"method": "none"})]) as plain,
        serve([*command, "--speculative-config", options.speculative_config]) as drafting,
    ):
        for client in (plain, drafting):
            run(client, Workload(["Hello."], 1, 8, 0), repeat=0)
        print(f"{'':<6} {'plain':>8} {'drafts':>8}")
        for name in options.workloads.split(","):
            compare(name, workloads(options.streams)[name], plain, drafting, options.repeats)


if __name__ == "__main__":
    main()
