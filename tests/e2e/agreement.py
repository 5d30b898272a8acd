"""Collects logprobs from a server, and holds them to the oracle's."""

import random
import re
from dataclasses import dataclass

import torch

from server import Server

PRECISION_FLAGS = {
    "fp32": ("--dtype", "float32"),
    "bf16": ("--dtype", "bfloat16"),
    "fp8": ("--dtype", "bfloat16", "--quantization", "fp8"),
}
LARGEST_FP32_ERROR = 2e-3
# Rounding can swap two nearly tied experts, so the narrow formats are judged by their RMS error. These are multiples of
# the error that the oracle itself has in that format.
LARGEST_ERROR_RATIO = {"bf16": 2.0, "fp8": 1.5}
TOP_LOGPROBS = 5


@dataclass
class Trace:
    """One sequence, and all that the server said of it."""

    tokens: list[int]
    prompt_length: int
    logprobs: dict[tuple[int, int], float]  # By position and token.
    echoed: bool
    cached_tokens: int = 0  # Of its whole request.

    def phase(self, position):
        """Without an echo, prefill gives one position, which is too few for an RMS of its own."""
        return "prefill" if self.echoed and position <= self.prompt_length else "decode"


def serve(folder, device, precision, *flags):
    """A server whose scratch memory and fresh pages hold NaN."""
    common = ("--device", device, "--skip-tokenizer-init", *PRECISION_FLAGS[precision])
    return Server(folder, *common, *flags, env={"HEADRACE_POISON": "nan"})


def page_tokens(server):
    return int(re.search(r'block_size="(\d+)"', server.client.get("/metrics").text)[1])


def random_prompts(lengths, vocabulary, seed):
    generator = random.Random(seed)
    return [generator.choices(range(vocabulary), k=length) for length in lengths]


def trace(server, prompts, max_tokens, echo=True, **sampling):
    """Samples a continuation of each prompt. They are sent as one batch, and so arrive together and in order."""
    reply = server.complete(
        prompts,
        max_tokens=max_tokens,
        echo=echo,
        logprobs=TOP_LOGPROBS,
        return_tokens_as_token_ids=True,
        ignore_eos=True,
        temperature=1,
        seed=sum(prompts[0]),
        **sampling,
    )
    choices = sorted(reply["choices"], key=lambda choice: choice["index"])
    traces = [_read(prompt, choice["logprobs"], echo) for prompt, choice in zip(prompts, choices, strict=True)]
    assert [len(trace.tokens) for trace in traces] == [len(prompt) + max_tokens for prompt in prompts]
    for one in traces:
        one.cached_tokens = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return traces


def _read(prompt, reported, echo):
    def token_id(spelling):
        return int(spelling.removeprefix("token_id:"))

    first = 0 if echo else len(prompt)
    tokens = prompt[:first] + [token_id(spelling) for spelling in reported["tokens"]]
    assert tokens[: len(prompt)] == prompt
    logprobs = {}
    for position in range(max(first, 1), len(tokens)):
        top = reported["top_logprobs"][position - first]
        assert len(top) >= TOP_LOGPROBS
        logprobs |= {(position, token_id(spelling)): value for spelling, value in top.items()}
        logprobs[position, tokens[position]] = reported["token_logprobs"][position - first]
    return Trace(tokens, len(prompt), logprobs, echo)


def judge(precision, errors, baseline):
    """Whether the errors are in bounds, and the figures. `baseline` has the oracle's own, in a narrow format."""
    if precision == "fp32":
        return errors.abs().max() <= LARGEST_FP32_ERROR, ""
    ours, theirs = (values.square().mean().sqrt() for values in (errors, baseline))
    figures = f", RMS {ours:.4f} against {theirs:.4f}, ratio {ours / theirs:.2f}"
    return ours <= LARGEST_ERROR_RATIO[precision] * theirs, figures


def disagreements(oracle, precision, workloads, title):
    """Prints the error of each workload's prefill and decoding, and returns the lines that are out of bounds."""
    traces = [trace for workload in workloads.values() for trace in workload]

    def ask(precision):
        return torch.cat(oracle.logprobs(precision, [t.tokens for t in traces], [list(t.logprobs) for t in traces]))

    truth = ask("fp32")
    errors = torch.tensor([value for trace in traces for value in trace.logprobs.values()]) - truth
    baseline = ask(precision) - truth if precision in LARGEST_ERROR_RATIO else None
    places = [
        (f"{name} {trace.phase(position)}", position, trace.prompt_length)
        for name, workload in workloads.items()
        for trace in workload
        for position, _ in trace.logprobs
    ]

    failures = []
    for group in dict.fromkeys(place[0] for place in places):
        members = torch.tensor([index for index, place in enumerate(places) if place[0] == group])
        worst = members[errors[members].abs().argmax()]
        line = f"{title} {group}: {len(members)} logprobs, largest error {errors[worst].abs():.2g}"
        line += f" at position {places[worst][1]} with a prompt of {places[worst][2]}"
        passed, verdict = judge(precision, errors[members], None if baseline is None else baseline[members])
        line += verdict
        print(line)
        if not passed:
            failures.append(line)
    return failures
