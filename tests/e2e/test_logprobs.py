"""Tiny checkpoints give transformers' logprobs at every position, alone and under load."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
from agreement import disagreements, page_tokens, random_prompts, serve, trace
from checkpoints import TINY, TOKENIZER_SIZE
from layout import Role, tensors_of, text_config
from oracle import Oracle
from transformers import AutoModelForCausalLM

# Around the convolution's window, the GPU's change of kernels at 8 tokens, and the edges of chunks and pages.
EDGE_LENGTHS = [1, 2, 3, 4, 16, 17, 63, 64, 65, 127, 128, 129, 257]
SEATS = 20  # Sequences of one page that the arena holds.
STEP_TOKENS = 160

SETUPS = [("cpu", "fp32"), ("cpu", "bf16"), ("cpu", "fp8")]
SETUPS += [pytest.param("cuda", precision, marks=pytest.mark.cuda) for precision in ("bf16", "fp8")]


@pytest.fixture(scope="module")
def oracles(tiny_checkpoint):
    return functools.cache(lambda name, device: Oracle(tiny_checkpoint(name), device))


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


@pytest.mark.parametrize(("device", "precision"), SETUPS)
@pytest.mark.parametrize("name", TINY)
def test_logprobs_match_transformers(tiny_checkpoint, oracles, name, device, precision):
    vocabulary = text_config(TINY[name])["vocab_size"]
    state_pages = sum(tensor.role == Role.DECAY_LOG_RATE for tensor in tensors_of(TINY[name]))
    flags = ["--max-model-len", 512, "--max-num-seqs", SEATS + 1, "--max-num-batched-tokens", STEP_TOKENS]
    flags += ["--num-gpu-blocks-override", SEATS * (state_pages + 1)]
    with serve(tiny_checkpoint(name), device, precision, *flags) as server:
        alone = run_alone(server, vocabulary)
        loaded = run_crowd(server, vocabulary) + run_clients(server, vocabulary)
        preemptions = server.metric("vllm:num_preemptions_total")

    workloads = {"alone": alone, "under load": loaded}
    assert not disagreements(oracles(name, device), precision, workloads, f"{name} {device} {precision}")
    assert preemptions > 0


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("kimi_linear", "float32"), ("llama", "float16"), ("qwen3", "bfloat16"), ("qwen3_5_moe", "bfloat16")],
)
def test_serves_what_transformers_saves(tiny_checkpoint, tmp_path, name, dtype):
    """A fine-tuned model has other keys, tensor names and types than the published one."""
    AutoModelForCausalLM.from_pretrained(tiny_checkpoint(name), dtype=dtype).save_pretrained(tmp_path)
    with serve(tmp_path, "cpu", "fp32") as server:
        traces = trace(server, random_prompts([100], TOKENIZER_SIZE, seed=4), max_tokens=4)
    assert not disagreements(Oracle(tiny_checkpoint(name), "cpu"), "fp32", {"alone": traces}, f"saved {name}")
