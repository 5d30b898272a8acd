"""The prefix cache changes nothing but speed, and a turn of a conversation recomputes next to nothing."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from agreement import disagreements, page_tokens, random_prompts, serve, trace
from api import COMPLETIONS, FLAGS, wait_until, wait_until_idle
from checkpoints import CHAT_TEMPLATE, CORPUS, SPECIAL_TOKENS
from configs import TOKENIZER_SIZE
from drafters import DRAFTERS, TARGETS, write_pair
from layout import Role, tensors_of
from oracle import Oracle

from server import Server, failure

MARGIN = 17  # The most that a repeated prompt recomputes.
REPLY = 48  # So that a reply ends 64 tokens after its prompt's checkpoint.
# The tokens that follow a hit. BF16 is judged by RMS, which in a small sample one swap of two experts would decide.
AFTER_HIT = {"fp32": 4, "bf16": 48}
ALWAYS = {"enable_adaptive_verification": False}

# Both kinds of delta rule, latent attention alone and attention chunks, and each kind of drafter.
PLAIN = ["kimi_linear", "kimi_k2", "scout"]
DRAFTED = ["mtp_qwen3_5_moe", "eagle3_mla", "dflash_sliding"]
RUNS = [(name, "none") for name in PLAIN] + [("kimi_linear", "suffix")] + [(name, "drafter") for name in DRAFTED]
SETUPS = [("cpu", "fp32"), pytest.param("cuda", "bf16", marks=pytest.mark.cuda)]


def plain_prompts(lengths, seed):
    """Without control tokens, at which the cache would put its checkpoints."""
    first = len(SPECIAL_TOKENS)
    return [[first + token for token in prompt] for prompt in random_prompts(lengths, TOKENIZER_SIZE - first, seed)]


def run(server, prompt, max_tokens, echo=False):
    """The bias makes replies repeat themselves, which gives drafts."""
    return trace(server, [prompt], max_tokens, echo, logit_bias={"3": 12, "4": 10})[0]


def fill(server, workloads, count):
    """Leaves checkpoints on both sides of the edges of pages, of attention chunks and of the delta rule's chunks."""
    edges = {128, max(page_tokens(server), 192)}
    lengths = [edge + offset + MARGIN for edge in sorted(edges) for offset in (-1, 0, 1)]
    for number, prompt in enumerate(plain_prompts(lengths, seed=1)):
        cold = run(server, prompt, REPLY, echo=number % 2 == 0)
        warm = run(server, prompt, count, echo=cold.echoed)
        turn = run(server, cold.tokens + prompt[:number], count)
        assert cold.cached_tokens == 0
        assert warm.cached_tokens >= len(prompt) - MARGIN
        assert turn.cached_tokens >= len(cold.tokens) - MARGIN - 1
        for name, one in {"cold": cold, "warm": warm, "next turn": turn}.items():
            workloads.setdefault(name, []).append(one)
    return [one.tokens[: one.prompt_length] for one in workloads["cold"]]


def fork(server, prompts, count):
    """Three branches of each prompt that arrive together, of which the last at least goes on from the fork."""
    traces = []
    for prompt in prompts:
        common = prompt[: -MARGIN - 31]
        branches = [common + rest for rest in plain_prompts([30, 1, 70], seed=len(prompt))]
        traces += trace(server, branches, count, echo=False, cache_salt="forks")
        assert traces[-1].cached_tokens >= len(common) - MARGIN
    return traces


@pytest.mark.parametrize(("device", "precision"), SETUPS)
@pytest.mark.parametrize(("name", "drafts"), RUNS)
def test_cached_runs_match_the_oracle(tiny_checkpoint, tmp_path, name, drafts, device, precision):
    """The arena holds the caches of one or two prompts, so each pushes out those before it."""
    if drafts == "drafter":
        folder, config = write_pair(tmp_path, name, agreeable=True)
        target = TARGETS[DRAFTERS[name].target]
    else:
        folder, config, target = tiny_checkpoint(name), {"method": drafts}, TARGETS[name]
    state_pages = sum(tensor.role == Role.DECAY_LOG_RATE for tensor in tensors_of(target))
    flags = ["--num-gpu-blocks-override", 5 * state_pages + 9, "--max-num-seqs", 4, "--max-num-batched-tokens", 160]
    flags += ["--speculative-config", json.dumps(config if drafts == "none" else config | ALWAYS)]

    workloads, count = {}, AFTER_HIT[precision]
    with serve(folder, device, precision, *flags, "--kv-offloading-size", 0.25) as server:
        prompts = fill(server, workloads, count)
        assert server.metric("vllm:prefix_cache_spilled_pages") > 0
        workloads["spilled"] = [run(server, prompt, count) for prompt in prompts]
        assert all(one.cached_tokens >= one.prompt_length - MARGIN for one in workloads["spilled"])
        workloads["forked"] = fork(server, prompts[:3], count)
        assert drafts == "none" or server.metric("vllm:spec_decode_num_accepted_tokens_total") > 20
        wait_until_idle(server)
    with serve(folder, device, precision, *flags, "--kv-offloading-size", 0) as server:
        for prompt in prompts:
            run(server, prompt, REPLY // 2)
        workloads["evicted"] = [run(server, prompt, count) for prompt in prompts]
        assert any(one.cached_tokens < one.prompt_length - MARGIN for one in workloads["evicted"])
    assert not disagreements(Oracle(folder, device), precision, workloads, f"{name} {drafts} {device} {precision}")


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def common_length(first, second):
    differences = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(first), len(second)))


def words(generator, count):
    return " ".join(generator.choices(CORPUS.split(), k=count))


# Like Qwen's, it opens the reasoning of the reply to come, and drops it from earlier ones.
THINKING_TEMPLATE = CHAT_TEMPLATE.replace("assistant\\n'", "assistant\\n<think>\\n'")


@pytest.mark.parametrize(("device", "precision"), SETUPS)
@pytest.mark.parametrize(
    ("name", "template"),
    [("kimi_linear", CHAT_TEMPLATE), ("qwen3_5_moe", THINKING_TEMPLATE)],
    ids=["keeps_replies", "drops_reasoning"],
)
def test_a_turn_recomputes_at_most_64_tokens(tiny_checkpoint, tmp_path, name, template, device, precision):
    """Replies end at their length or at a stop string, and the client sends some back cut short."""
    (tmp_path / "template").write_text(template)
    flags = ("--device", device, "--chat-template", tmp_path / "template", "--max-model-len", 2048)
    flags += ("--num-gpu-blocks-override", 1000, "--max-num-seqs", 4)
    generator = random.Random(2)
    with Server(tiny_checkpoint(name), *flags, "--dtype", "float32" if precision == "fp32" else "bfloat16") as server:
        vocabulary = server.post("/tokenize", prompt=" the water wheel")["tokens"]
        options = {"logit_bias": dict.fromkeys(vocabulary, 100), "max_tokens": 130, "return_token_ids": True, "seed": 1}
        for by_ids in (False, True):
            messages, known = [{"role": "system", "content": words(generator, 40)}], []
            history = server.post("/tokenize", prompt=messages[0]["content"])["tokens"]
            for turn in range(6):
                messages.append({"role": "user", "content": words(generator, 1 + 5 * turn)})
                stop = {"stop": " the water wheel", "min_tokens": 70} if turn % 3 == 1 else {}
                if by_ids:
                    prompt = history + server.post("/tokenize", prompt=messages[-1]["content"])["tokens"]
                    reply = server.complete(prompt, **options, **stop)
                else:
                    prompt = server.post("/tokenize", messages=messages)["tokens"]
                    reply = server.chat(messages, **options, **stop)
                assert common_length(prompt, known) - cached(reply) <= 64
                known = prompt + reply["choices"][0]["token_ids"]
                kept = reply["choices"][0]["token_ids"][: 100 if turn % 3 == 2 else -3 if stop else None]
                history = prompt + kept
                messages.append({"role": "assistant", "content": server.post("/detokenize", tokens=kept)["prompt"]})
                server.chat([{"role": "user", "content": words(generator, 30)}], max_tokens=2)
            assert cached(reply) > 500


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    with Server(tiny_checkpoint("kimi_linear"), *FLAGS, "--max-num-seqs", 2, "--max-model-len", 2048) as server:
        yield server


def test_choices_read_their_prompt_once(server):
    (prompt,) = plain_prompts([300], seed=3)
    before = server.metric("vllm:prefix_cache_hits_total")
    assert cached(server.complete(prompt, n=5, max_tokens=2)) == 0
    assert server.metric("vllm:prefix_cache_hits_total") - before == 4 * (300 - MARGIN)


def test_salts_keep_tenants_apart_and_a_reset_forgets_all(server):
    (prompt,) = plain_prompts([100], seed=4)
    salts = [None, "a", "b", "a", None]
    assert [cached(server.complete(prompt, max_tokens=1, cache_salt=salt)) for salt in salts] == [0, 0, 0, 83, 83]
    assert cached(server.stream(COMPLETIONS, prompt=prompt, stream_options={"include_usage": True})[-1]) == 83
    wait_until_idle(server)
    assert server.metric("vllm:prefix_cache_pages") > 0
    assert server.client.post("/reset_prefix_cache").status_code == 200
    wait_until(lambda: server.metric("vllm:prefix_cache_pages") == 0)
    assert cached(server.complete(prompt, max_tokens=1)) == 0


def test_an_urgent_request_takes_a_seat_and_changes_no_other_reply(server):
    long = {"prompt": [[5], [6]], "max_tokens": 300, "ignore_eos": True, "seed": 1, "return_token_ids": True}
    with ThreadPoolExecutor(1) as pool:
        before = server.metric("vllm:num_preemptions_total")
        interrupted = pool.submit(server.complete, **long)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 2)
        server.complete([7], max_tokens=1, priority=-1)
        assert server.metric("vllm:num_preemptions_total") == before + 1
        assert interrupted.result()["choices"] == server.complete(**long)["choices"]


def test_every_dialect_reports_what_was_cached_for_its_tenant(server):
    messages = [{"role": "user", "content": words(random.Random(5), 60)}]

    def ask(salt):
        chat = server.chat(messages, max_tokens=1, cache_salt=salt + " chat")
        response = server.post("/v1/responses", input=messages, max_output_tokens=1, cache_salt=salt + " responses")
        message = server.post("/v1/messages", messages=messages, max_tokens=1, cache_salt=salt + " messages")
        details = response["usage"]["input_tokens_details"]
        return {cached(chat), details["cached_tokens"], message["usage"]["cache_read_input_tokens"]}

    first, again, other = ask("a"), ask("a"), ask("b")
    assert first == other == {0}
    assert len(again) == 1 and min(again) >= server.post("/tokenize", messages=messages)["count"] - 2 * MARGIN


def test_the_cache_can_be_turned_off(tiny_checkpoint):
    folder = tiny_checkpoint("kimi_linear")
    with Server(folder, *FLAGS, "--no-enable-prefix-caching") as server:
        assert [cached(server.complete([5] * 100, max_tokens=1)) for _ in range(2)] == [0, 0]
    assert "excludes" in failure(folder, "--no-enable-prefix-caching", "--kv-offloading-size", 1, status=2)
    assert "host memory" in failure(folder, *FLAGS, "--kv-offloading-size", 1_000_000)
