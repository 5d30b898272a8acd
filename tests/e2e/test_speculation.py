"""Drafts change nothing but speed. That each drafter computes what it should is tested in test_drafters.py."""

import contextlib
import functools
import json
import re
import subprocess
from pathlib import Path

import pytest
from agreement import disagreements, page_tokens, random_prompts, serve, trace
from api import COMPLETIONS, FLAGS, wait_until_idle
from checkpoints import write_model, write_tokenizer
from drafters import DRAFTERS, TARGETS, agreeable_values, write_pair
from layout import Role, tensors_of, text_config
from mock_hub import MODEL, MockHub
from oracle import Oracle

from server import Server, headrace_binary

ALWAYS = {"enable_adaptive_verification": False}
NONE = {"method": "none"}
SUFFIX = {"method": "suffix"} | ALWAYS
SEATS = 6
LIMITS = ("--max-model-len", 512, "--max-num-seqs", SEATS, "--max-num-batched-tokens", 96)

# Each method on a hybrid and on an all-MLA target. Llama 4 has attention chunks.
SUFFIX_TARGETS = {"suffix_hybrid": "kimi_linear", "suffix_mla": "kimi_k2", "suffix_chunked": "scout"}
CASES = [
    *SUFFIX_TARGETS,
    *("mtp_qwen3_5_moe", "mtp_deepseek_v3"),
    *("eagle3_speculators", "eagle3_mla"),
    *("dflash", "dflash_sliding"),
    *("dspark_deepspec", "dspark_mla"),
]
SETUPS = [("cpu", "fp32"), *(pytest.param("cuda", precision, marks=pytest.mark.cuda) for precision in ("bf16", "fp8"))]


def flag(config):
    return "--speculative-config", json.dumps(config)


def target_of(case):
    return TARGETS[SUFFIX_TARGETS.get(case) or DRAFTERS[case].target]


@pytest.fixture(scope="module")
def agreeable(tmp_path_factory):
    """`agreeable(case)` is a target that writes few different tokens, and a config whose drafts often are right."""

    @functools.cache
    def write(case):
        folder = tmp_path_factory.mktemp(case)
        if case in DRAFTERS:
            target, config = write_pair(folder, case, agreeable=True)
            return target, config | ALWAYS | {"prompt_lookup_min": 12}
        write_tokenizer(write_model(folder, target_of(case), values_of=agreeable_values))
        return folder, SUFFIX

    return write


def drafts(server):
    """Rounds, drafts and accepted drafts."""
    names = ("drafts", "draft_tokens", "accepted_tokens")
    return [server.metric(f"vllm:spec_decode_num_{name}_total") for name in names]


def replies(server):
    """Greedy and seeded, alone and in a batch, and with every option that depends on the tokens before."""
    prompts = random_prompts([1, 9, 50], 500, seed=1)
    penalties = {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.01}
    requests = [
        {"prompt": prompts[1], "temperature": 0},
        {"prompt": prompts, "temperature": 0, **penalties},
        {"prompt": prompts, "temperature": 2, "top_k": 40, "top_p": 0.95, "seed": 5, "logit_bias": {"3": -0.5}},
        {"prompt": prompts, "temperature": 0.7, "seed": 6, "min_tokens": 11, "stop_token_ids": [4]},
    ]
    common = {"max_tokens": 30, "ignore_eos": True, "return_token_ids": True}
    choices = [choice for request in requests for choice in server.complete(**common | request)["choices"]]
    return [(choice["token_ids"], choice["finish_reason"]) for choice in choices]


@pytest.mark.parametrize("case", CASES)
def test_text_equals_plain_decoding(agreeable, case):
    folder, config = agreeable(case)
    with serve(folder, "cpu", "fp32", *LIMITS, *flag(NONE)) as server:
        expected = replies(server)
        assert drafts(server) == [0, 0, 0]
    with serve(folder, "cpu", "fp32", *LIMITS, *flag(config)) as server:
        assert replies(server) == expected
        _, verified, accepted = drafts(server)
        assert 20 < accepted < verified
        wait_until_idle(server)


@pytest.mark.parametrize("case", ["mtp_deepseek_v3", "dspark_deepspec"])
def test_text_stays_the_same_while_the_draft_length_adapts(agreeable, case):
    folder, config = agreeable(case)
    with serve(folder, "cpu", "fp32", *LIMITS, *flag(NONE)) as server:
        expected = replies(server)
    with serve(folder, "cpu", "fp32", *LIMITS, *flag(config | {"enable_adaptive_verification": True})) as server:
        assert replies(server) == expected
        assert drafts(server)[0] > 0


def test_a_drafter_downloads_by_its_id_and_needs_no_method(agreeable, tmp_path):
    folder, config = agreeable("eagle3_mla")
    hub = MockHub({path.name: path.read_bytes() for path in Path(config["model"]).iterdir()})
    hub.revision = "v2"
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    env |= {"HF_TOKEN": "", "HUGGING_FACE_HUB_TOKEN": "", "HF_TOKEN_PATH": "", "no_proxy": "*"}
    by_id = flag({"model": MODEL, "revision": "v2"})
    with contextlib.closing(hub), Server(folder, *FLAGS, *by_id, env=env) as server:
        assert "or 3 from the drafter" in server.log()
        server.complete([5, 6], max_tokens=4, ignore_eos=True)
        assert drafts(server)[0] > 0


@pytest.mark.parametrize(("device", "precision"), SETUPS)
@pytest.mark.parametrize("case", CASES)
def test_logprobs_match_the_oracle(agreeable, case, device, precision):
    """One stream, and then more than there are seats, each of which outgrows the one page that it can have."""
    folder, config = agreeable(case)
    vocabulary = text_config(target_of(case))["vocab_size"]
    state_pages = sum(tensor.role == Role.DECAY_LOG_RATE for tensor in tensors_of(target_of(case)))
    pages = ("--num-gpu-blocks-override", SEATS * (state_pages + 1))
    sampling = {"echo": False, "logit_bias": {"3": 12, "4": 10} if case in SUFFIX_TARGETS else {}}
    with serve(folder, device, precision, "--max-num-seqs", SEATS, *pages, *flag(config)) as server:
        alone = trace(server, random_prompts([50], vocabulary, seed=2), max_tokens=60, **sampling)
        assert drafts(server)[2] > 5
        lengths = [page_tokens(server) - 30 - index for index in range(SEATS)] + [1, 2]
        loaded = trace(server, random_prompts(lengths, vocabulary, seed=3), max_tokens=48, **sampling)
        assert server.metric("vllm:num_preemptions_total") > 0
        wait_until_idle(server)
    workloads = {"alone": alone, "under load": loaded}
    assert not disagreements(Oracle(folder, device), precision, workloads, f"{case} {device} {precision}")


@pytest.mark.parametrize("case", ["suffix_hybrid", "mtp_qwen3_5_moe", "dflash"])
def test_drafts_stop_at_the_context_limit(agreeable, case):
    folder, config = agreeable(case)
    with serve(folder, "cpu", "fp32", "--max-model-len", 64, *flag(config)) as server:
        for prompt in random_prompts([20, 47, 62, 63], 500, seed=4):
            reply = server.complete(prompt, max_tokens=64 - len(prompt), temperature=0, ignore_eos=True)
            assert reply["usage"]["total_tokens"] == 64


def test_runs_of_tokens_reach_clients_one_by_one(tiny_checkpoint):
    """Penalties make the model go round a few tokens, so most are drafts, and each stop falls at another place."""
    cycle = {str(token): 100 for token in range(300, 306)}
    request = {"prompt": "The mill", "temperature": 0, "max_tokens": 60, "logit_bias": cycle, "frequency_penalty": 2}
    request |= {"logprobs": 2}

    def both_forms(server, **more):
        whole = server.complete(**request | more)
        *chunks, last = server.stream(COMPLETIONS, **request | more, stream_options={"include_usage": True})
        parts = [chunk["choices"][0] for chunk in chunks]
        assert "".join(part["text"] for part in parts) == whole["choices"][0]["text"]
        for key, values in whole["choices"][0]["logprobs"].items():
            assert [value for part in parts for value in part["logprobs"][key]] == values
        assert last["usage"]["completion_tokens"] == whole["usage"]["completion_tokens"]
        return whole["choices"], whole["usage"]["completion_tokens"]

    def everything(config):
        with Server(tiny_checkpoint("llama"), *FLAGS, *flag(config)) as server:
            answers = [both_forms(server)]
            text = answers[0][0][0]["text"]
            answers += [both_forms(server, stop=text[-9:-2], min_tokens=least) for least in range(30, 54, 3)]
            answers += [both_forms(server, max_tokens=most) for most in range(40, 48)]
            return answers, drafts(server)[2]

    (expected, _), (answers, accepted) = everything(NONE), everything(SUFFIX)
    assert answers == expected
    assert sum(choices[0]["finish_reason"] == "stop" for choices, _ in answers) > 4
    assert accepted > 300


def test_guesses_are_on_by_default_and_are_counted_and_logged(tiny_checkpoint):
    with Server(tiny_checkpoint("llama"), *FLAGS) as server:
        server.complete([7] * 30, max_tokens=100, temperature=0, logit_bias={"7": 100})
        rounds, verified, accepted = drafts(server)
        assert 0 < rounds < verified == accepted
        text = server.client.get("/metrics").text
        by_position = dict(re.findall(r'accepted_tokens_per_pos_total\{.*position="(\d)".*\} (\d+)', text))
        assert by_position.keys() == set("0123456")
        assert (int(by_position["0"]), sum(map(int, by_position.values()))) == (rounds, accepted)
        server.process.terminate()
        server.process.wait()
        assert f"Drafts: {accepted:.0f} of {verified:.0f} accepted" in server.log()


@pytest.mark.parametrize(
    ("settings", "drafts_in_a_round"),
    [
        ({"num_speculative_tokens": 2}, 2),
        ({"num_speculative_tokens": 32}, 7),
        ({"prompt_lookup_min": 200}, 0),
        ({"suffix_decoding_min_token_prob": 1, "enable_adaptive_verification": True}, 0),
    ],
)
def test_settings_take_effect_or_say_that_they_do_not(tiny_checkpoint, settings, drafts_in_a_round):
    config = {"method": "ngram", "prompt_lookup_max": 4, "model": None} | ALWAYS | settings
    with Server(tiny_checkpoint("llama"), *FLAGS, *flag(config)) as server:
        server.complete([7] * 30, max_tokens=1 + 24, temperature=0, logit_bias={"7": 100})
        rounds, verified, _ = drafts(server)
        assert verified / max(rounds, 1) == drafts_in_a_round
        assert "`prompt_lookup_max` in --speculative-config has no effect" in server.log()
        assert ("no effect beyond 7" in server.log()) == (drafts_in_a_round == 7)


def run(*words):
    command = [str(word) for word in (headrace_binary(), *words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("mtp", "JSON object"),
        ({"num_speculative_tokens": 3}, "`method` or a `model`"),
        ({"method": "medusa"}, "`medusa` is not supported"),
        ({"method": "eagle3"}, "needs a `model`"),
        ({"method": "suffix", "model": "some/drafter"}, "uses none"),
        ({"method": "mtp", "num_speculative_tokens": 0}, "`num_speculative_tokens`"),
        ({"method": "mtp", "num_speculative_tokens": 2**32 + 1}, "`num_speculative_tokens`"),
        ({"method": "mtp", "num_spec_tokens": 2}, "`num_spec_tokens`"),
        ({"method": "mtp", "num_speculative_tokens": 5, "max_draft_len": 2}, "`max_draft_len`"),
        ({"method": "suffix", "decoding_type": "MTP"}, "`decoding_type`"),
        ({"method": "mtp", "rejection_sample_method": "synthetic"}, "`rejection_sample_method`"),
    ],
)
def test_a_bad_config_is_refused_before_loading(tmp_path, config, cause):
    result = run("serve", tmp_path, *flag(config))
    assert result.returncode == 2
    assert cause in result.stderr


def test_bench_drafts_only_when_asked_and_counts_their_tokens(agreeable):
    folder, config = agreeable("mtp_qwen3_5_moe")

    def measure(*flags):
        result = run("bench", folder, "--device", "cpu", "--streams", 2, "--prompt-len", 20, "--json", *flags)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["decode"][0]["tokens_per_step"]

    assert measure() == 1
    assert 1.2 < measure(*flag(config)) <= 8
