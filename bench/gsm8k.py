"""Runs 5-shot GSM8K through lm_eval, and holds the score against the published one.

    python bench/gsm8k.py moonshotai/Kimi-Linear-48B-A3B-Instruct -- -tp 8 --enable-expert-parallel
    python bench/gsm8k.py meta-llama/Llama-4-Maverick-17B-128E-Instruct-FP8 -- -tp 8

Flags after `--` go to `headrace serve`. The exit status is 1 if sampling error does not explain a shortfall.
"""

import argparse
import math
import os
from typing import NamedTuple

import lm_eval
from serving import serve

CONCURRENT = 128
CONTEXT = 4096
STANDARD_ERRORS = 2.33  # A server as good as the published one fails once in a hundred runs.


class Published(NamedTuple):
    score: float
    problems: int | None = None  # The first so many, or all.


PUBLISHED = {
    "moonshotai/Kimi-Linear-48B-A3B-Instruct": Published(0.89),
    "meta-llama/Llama-4-Maverick-17B-128E-Instruct-FP8": Published(0.935, problems=200),
}


def least_score(published: float, problems: int) -> float:
    """Both scores are taken as samples of that many problems."""
    return published - STANDARD_ERRORS * math.sqrt(2 * published * (1 - published) / problems)


def evaluate(url: str, model: str, task: str, limit: int | None) -> tuple[float, int]:
    """The share of answers that match strictly, and the number of problems."""
    client = {"model": model, "base_url": f"{url}/v1/completions", "num_concurrent": CONCURRENT, "max_length": CONTEXT}
    client |= {"tokenized_requests": False, "tokenizer_backend": None}
    results = lm_eval.simple_evaluate(
        model="local-completions", model_args=client, tasks=[task], num_fewshot=5, limit=limit, bootstrap_iters=0
    )
    ((name, scores),) = results["results"].items()
    return float(scores["exact_match,strict-match"]), int(results["n-samples"][name]["effective"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--published", type=float, help="the score, from 0 to 1, for another model or a folder")
    parser.add_argument("--limit", type=int, help="problems to run (as many as were published)")
    parser.add_argument("--task", default="gsm8k", help="an lm_eval task file, for a copy of the data on disk")
    options = parser.parse_intermixed_args()
    published = PUBLISHED.get(options.model) if options.published is None else Published(options.published)
    if published is None or not 0 <= published.score <= 1:
        parser.error(f"give --published, from 0 to 1, for {options.model}")

    binary = os.environ.get("HEADRACE_BIN", "headrace")
    with serve([binary, "serve", options.model, "--max-model-len", str(CONTEXT), *options.flags]) as client:
        url = str(client.base_url).rstrip("/")
        score, problems = evaluate(url, options.model, options.task, options.limit or published.problems)
    least = least_score(published.score, problems)
    verdict = "passes" if score >= least else "FAILS"
    print(f"{score:.3f} on {problems} problems {verdict}: published {published.score:.3f}, at least {least:.3f} needed")
    return int(score < least)


if __name__ == "__main__":
    raise SystemExit(main())
