"""Tiny checkpoints give transformers' logprobs at every position, alone and under load."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from agreement import disagreements, page_tokens, random_prompts, serve, trace
from configs import LARGE_FAMILIES, TINY, TOKENIZER_SIZE
from formats import format_of
from layout import Role, tensors_of, text_config
from oracle import Oracle, load

# Around the convolution's window, the GPU's change of kernels at 8 tokens, and the edges of chunks and pages.
EDGE_LENGTHS = [1, 2, 3, 4, 16, 17, 63, 64, 65, 127, 128, 129, 257]
SEATS = 20  # Sequences of one page that the arena holds.
LIMITS = ("--max-model-len", 512, "--max-num-seqs", SEATS + 1, "--max-num-batched-tokens", 160)

SETUPS = [("cpu", "fp32"), ("cpu", "bf16"), ("cpu", "fp8")]
SETUPS += [pytest.param("cuda", precision, marks=pytest.mark.cuda) for precision in ("bf16", "fp8")]
QUANTISED_WHILE_LOADING = ("kimi_k3", "kimi_k2", "scout")
UNDER_LOAD_ON_THE_CPU = ("kimi_k3_mxfp4", "kimi_k2_fp8", "maverick_fp8", "scout")


def run_alone(server, vocabulary):
    prompts = random_prompts(EDGE_LENGTHS, vocabulary, seed=1)
    return [one for prompt in prompts for one in trace(server, [prompt], max_tokens=48)]


def run_crowd(server, vocabulary):
    """Takes every seat, decodes in all of them at once, and then needs a second page for each."""
    longest = page_tokens(server) - 24
    lengths = [longest - index for index in range(SEATS)] + [1, 2, 3]
    return trace(server, random_prompts(lengths, vocabulary, seed=2), max_tokens=56)


def run_clients(server, vocabulary):
    """Clients that start and finish at different times. Only some ask for their prompt's logprobs."""

    def client(number, prompt):
        return trace(server, [prompt], max_tokens=8 + 3 * number, echo=number % 2 == 0)[0]

    prompts = random_prompts(reversed(EDGE_LENGTHS), vocabulary, seed=3)
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(client, range(len(prompts)), prompts))


def run_few(server, vocabulary):
    """One stream, and then a batch whose prompts and answers cross the edges of pages and of Llama 4's chunks."""
    alone = trace(server, random_prompts([100], vocabulary, seed=5), max_tokens=60)
    return alone + trace(server, random_prompts([1, 2, 45, 65, 235], vocabulary, seed=6), max_tokens=40)


def run_everything(folder, config, device, precision):
    """The workloads, on a server whose arena is so small that it must preempt."""
    vocabulary = text_config(config)["vocab_size"]
    state_pages = sum(tensor.role == Role.DECAY_LOG_RATE for tensor in tensors_of(config))
    flags = [*LIMITS, "--num-gpu-blocks-override", SEATS * (state_pages + 1)]
    with serve(folder, device, precision, *flags) as server:
        alone = run_alone(server, vocabulary)
        loaded = run_crowd(server, vocabulary) + run_clients(server, vocabulary)
        assert server.metric("vllm:num_preemptions_total") > 0
    return {"alone": alone, "under load": loaded}


@pytest.mark.parametrize(("device", "precision"), SETUPS)
@pytest.mark.parametrize("name", TINY)
def test_logprobs_match_transformers(tiny_checkpoint, oracles, name, device, precision):
    workloads = run_everything(tiny_checkpoint(name), TINY[name], device, precision)
    assert not disagreements(oracles(name, device), precision, workloads, f"{name} {device} {precision}")


def large_family_cases():
    for name in LARGE_FAMILIES:
        yield name, "cpu", "fp32"
        for precision in ("bf16", "fp8") if name in QUANTISED_WHILE_LOADING else ("bf16",):
            yield name, "cpu", precision
            yield pytest.param(name, "cuda", precision, marks=pytest.mark.cuda)


@pytest.mark.parametrize(("name", "device", "precision"), list(large_family_cases()))
def test_large_families_match_their_oracles(tiny_checkpoint, oracles, name, device, precision):
    """For a quantised checkpoint, the truth is the dequantised model, and FP8 is emulated as its config prescribes."""
    config, folder = LARGE_FAMILIES[name], tiny_checkpoint(name)
    if device == "cuda" or (precision == "fp32" and name in UNDER_LOAD_ON_THE_CPU):
        workloads = run_everything(folder, config, device, precision)
    else:
        with serve(folder, device, precision, *LIMITS, "--num-gpu-blocks-override", 4 * SEATS) as server:
            workloads = {"few": run_few(server, text_config(config)["vocab_size"])}
    stored = format_of(config)
    bound = "fp8" if precision == "bf16" and stored and stored.has_fp8_inputs else precision
    assert not disagreements(oracles(name, device), bound, workloads, f"{name} {device} {precision}")


def test_past_chunks_need_no_pages(tiny_checkpoint, oracles):
    """The global layer takes three pages and the current chunk one. All eight chunks would take eight."""
    with serve(tiny_checkpoint("scout"), "cpu", "fp32", *LIMITS, "--num-gpu-blocks-override", 4) as server:
        traces = trace(server, random_prompts([430], TOKENIZER_SIZE, seed=7), max_tokens=80)
        assert server.metric("vllm:num_preemptions_total") == 0
    assert not disagreements(oracles("scout", "cpu"), "fp32", {"alone": traces}, "scout in four pages")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("kimi_linear", torch.float32),
        ("llama", torch.float16),
        *((name, torch.bfloat16) for name in ("qwen3", "qwen3_5_moe", "deepseek_v3", "maverick")),
    ],
    ids=str,
)
def test_serves_what_transformers_saves(tiny_checkpoint, tmp_path, name, dtype):
    """A fine-tuned model has other keys, tensor names and types than the published one."""
    model, _ = load(tiny_checkpoint(name), (TINY | LARGE_FAMILIES)[name], "cpu")
    model.to(dtype).save_pretrained(tmp_path)
    with serve(tmp_path, "cpu", "fp32") as server:
        traces = trace(server, random_prompts([100], TOKENIZER_SIZE, seed=4), max_tokens=4)
    assert not disagreements(Oracle(tiny_checkpoint(name), "cpu"), "fp32", {"alone": traces}, f"saved {name}")
