"""The command line, as users of vLLM and trtllm-serve write it."""

import re
import shlex

import pytest
from api import COMPLETIONS, FLAGS, MESSAGES, PROMPT, copy_with, refusal

from server import Server, failure, run


@pytest.fixture
def model(tiny_checkpoint):
    return tiny_checkpoint("llama")


def card(server):
    first = server.get("/v1/models")["data"][0]
    return first["id"], first["max_model_len"]


def idle_flags(server):
    return set(re.findall(r"(--\S+) has no effect", server.log()))


def test_help_and_version(model):
    assert "--max-model-len" in run("serve", "--help").stdout
    assert (run().returncode, run("sevre").returncode) == (2, 2)
    with Server(model, *FLAGS) as server:
        assert server.get("/version") == {"version": run("--version").stdout.strip()}
        assert server.client.get("/health").status_code == 200
        assert "weights" in server.log()


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-lora",
        "--no-such-flag",
        "--pipeline-parallel-size 2",
        "-pp 2",
        "--pp_size 2",
        "--max_batch_size 0",
        "--kv-cache-dtype fp8",
        "--headless",
        "--hf-overrides {bad",
        "--speculative-config.method",
        "--config missing.yaml",
        "--config /",
        "--max-model 100",
        "--device tpu",
        "--dtype float16",
        "--quantization awq",
        "--load-format gguf",
        "--port 65536",
        "--port -1",
        "--max-model-len 0",
        "--max-model-len 1.5",
        "--max-model-len 32q",
        "--max-model-len nan",
        "--max-num-seqs 4097",
        "--max-num-batched-tokens 99999999999",
        "--max-num-batched-tokens -5",
        "--gpu-memory-utilization 90",
        "--gpu-memory-utilization nan",
        "--chat-template missing.jinja",
        "--tokenizer x --skip-tokenizer-init",
    ],
)
def test_a_bad_flag_is_refused_by_name(model, flags):
    assert flags.split()[0] in failure(model, *flags.split(), status=2)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--max-model-lne 5", ["--max-model-len"]),
        ("--max_num_seq=5 -port 1", ["--max-num-seqs", "--port"]),
        ("--no-enable-prefix-cache", ["--no-enable-prefix-caching"]),
        ("--water-wheel prot", []),
    ],
)
def test_a_mistyped_flag_suggests_the_right_one(model, typed, meant):
    assert re.findall(r"did you mean (\S+)\?", failure(model, *typed.split(), status=2)) == meant


def test_a_bad_poison_is_refused(model):
    assert "HEADRACE_POISON" in failure(model, status=2, env={"HEADRACE_POISON": "yes"})


@pytest.mark.parametrize(
    ("flags", "length"),
    [
        ("--max_model_len 1k", 1000),
        ("--max-model-len=1K", 1024),
        ("--max_model_len=0.3k", 300),
        ("--max-model-len -1", 2048),
        ("--max-model-len 100 --max-model-len 200 --host localhost", 200),
    ],
)
def test_spellings(model, flags, length):
    with Server(
        model, "--device", "cpu", "--trust_remote_code", "--served_model_name=my_model", *flags.split()
    ) as server:
        (card,) = server.get("/v1/models")["data"]
        assert (card["id"], card["max_model_len"]) == ("my_model", length)
        assert refusal(server.client.post(COMPLETIONS, json={"prompt": [7] * length}))["param"] == "prompt"


def test_a_vllm_command_line(tiny_checkpoint):
    line = """--device cpu --tensor-parallel-size 1 -dp 1 -dcp=1 --served-model-name next --max-model-len=1K
        --trust-remote-code --no-enable-prefix-caching --no-enable-chunked-prefill --block-size=1 -O3
        --kv-cache-dtype auto --load-format fastsafetensors --language-model-only --no-enable-flashinfer-autotune
        --compilation_config.cudagraph_mode=PIECEWISE -cc.pass_config.fuse_allreduce_rms true
        --cudagraph-capture-sizes 1 2 4 --attention-config '{"mla_prefill_backend": "flashinfer"}'
        --enable-auto-tool-choice --tool-call-parser hermes --no-enable-lora --scheduling-policy fcfs
        --speculative-config '{"method": "ngram"}' -sc.num_speculative_tokens=2"""
    with Server(tiny_checkpoint("qwen3_next"), *shlex.split(line)) as server:
        assert card(server) == ("next", 1024)
        assert server.client.post(COMPLETIONS, json={"prompt": [7], "priority": 0}).status_code == 200
        assert refusal(server.client.post(COMPLETIONS, json={"prompt": [7], "priority": -1}))["param"] == "priority"
        assert "drafts up to 2 tokens" in server.log()
        assert idle_flags(server) == {
            *("--attention-config", "--block-size", "--compilation-config", "--cudagraph-capture-sizes"),
            *("--enable-chunked-prefill", "--enable-flashinfer-autotune", "--language-model-only"),
            *("--optimization-level", "--trust-remote-code"),
        }


def test_a_trtllm_command_line(model, tmp_path):
    options = tmp_path / "options.yml"
    options.write_text("""
        tensor_parallel_size: 1
        enable_attention_dp: false
        cuda_graph_config: {enable_padding: true, batch_sizes: [1, 2]}
        kv_cache_config: {dtype: auto, enable_block_reuse: false, tokens_per_block: 32}
        speculative_config: {decoding_type: NGram, max_draft_len: 3}
    """)
    line = "--backend pytorch --tp_size 1 --pp_size 1 --ep_size 1 --max_batch_size 2 --max_num_tokens 64"
    line += " --tool_parser qwen3 --reasoning_parser auto"
    with Server(model, *FLAGS, *line.split(), "--max_seq_len", 300, "--extra_llm_api_options", options) as server:
        assert card(server) == ("tiny", 300)
        assert "drafts up to 3 tokens" in server.log()
        assert idle_flags(server) == {"--backend", "--cuda-graph-config", "--kv-cache-config"}

    options.write_text("kv_cache_config:\n  dtype: fp8\n")
    assert "given as --kv_cache_config.dtype" in failure(model, "--config", options, status=2)


def test_what_is_typed_overrides_the_file(model, tmp_path):
    config = tmp_path / "my config.yaml"
    settings = f"""\ufeff# Saved on Windows.
model: {model}
device: cpu
served-model-name: [first, second]
max_model_len: 1k
revision:
async-scheduling: true
no-enable-lora: True
speculative-config:
  method: "suffix"
  num_speculative_tokens: 2
"""
    config.write_bytes(settings.replace("\n", "\r\n").encode())
    with Server(f"--config={config}") as server:
        assert [entry["id"] for entry in server.get("/v1/models")["data"]] == ["first", "second"]
        assert (card(server)[1], "drafts up to 2" in server.log()) == (1000, True)

    other = copy_with(model, tmp_path / "other", {})
    typed = ("--max-model-len", 200, "--served-model-name", "mine", "--speculative_config.num_speculative_tokens", 4)
    with Server(other, *typed, "--config", config) as server:
        (entry,) = server.get("/v1/models")["data"]
        assert (entry["root"], card(server), "drafts up to 4" in server.log()) == (str(other), ("mine", 200), True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("port: [1", "line 1"), ("--port 1", "port: 8000"), ("prot: 1", "--prot"), ("a: &a {b: *a}", "too deeply")],
)
def test_a_bad_file_is_refused(model, tmp_path, text, cause):
    (tmp_path / "config.yaml").write_text(text)
    assert cause in failure(model, "--config", tmp_path / "config.yaml", status=2)


def test_overrides_equal_an_edited_config(model, tmp_path):
    def behaviour(folder, *flags):
        with Server(folder, *FLAGS, *flags) as server:
            return card(server), server.complete(PROMPT, echo=True, logprobs=0, max_tokens=0)["choices"]

    edited = copy_with(model, tmp_path / "model", {"config.json": {"rms_norm_eps": 0.5, "max_position_embeddings": 99}})
    flags = ("--hf-overrides", '{"rms_norm_eps": 0.5}', "--hf-overrides.max_position_embeddings", 99)
    assert behaviour(model, *flags) == behaviour(edited) != behaviour(model, "--max-model-len", 99)
    assert "--hf-overrides: hidden_size" in failure(model, "--port", 0, "--hf-overrides.hidden_size=wide")


def test_a_variable_allows_a_longer_context(model):
    with Server(model, *FLAGS, "--max-model-len", 2100, env={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}) as server:
        assert server.complete([7] * 2090, max_tokens=5, ignore_eos=True)["usage"]["total_tokens"] == 2095


@pytest.mark.parametrize(
    ("flags", "greedy"),
    [
        ("--generation-config auto", True),
        ("--generation-config vllm", False),
        ("--override-generation-config.top_k=0", False),
        ("--generation-config vllm --override-generation-config.temperature=0", True),
    ],
)
def test_sampling_defaults(model, tmp_path, flags, greedy):
    folder = copy_with(model, tmp_path / "model", {"generation_config.json": {"top_k": 1}})
    with Server(folder, *FLAGS, *flags.split()) as server:
        texts = {server.complete(PROMPT, seed=seed)["choices"][0]["text"] for seed in range(3)}
        assert (len(texts) == 1) == greedy


def test_a_request_overrides_the_default_template_variables(model, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ mood }} {{ enable_thinking }}")
    defaults = ("--default-chat-template-kwargs", '{"enable_thinking": false, "mood": "calm"}')
    with Server(model, *FLAGS, "--chat-template", template, *defaults) as server:

        def prompt(**body):
            return server.post("/detokenize", **server.post("/tokenize", messages=MESSAGES, **body))["prompt"]

        assert prompt() == "calm False"
        assert prompt(chat_template_kwargs={"mood": "wild"}) == "wild False"
        assert prompt(chat_template_kwargs={"enable_thinking": True}) == prompt(reasoning_effort="low") == "calm True"
    assert "enable_thinking" in failure(model, "--port", 0, "--default-chat-template-kwargs.enable_thinking=maybe")


@pytest.mark.parametrize(("flags", "steps"), [("", 4), ("--max-num-seqs 500", 2), ("--max-num-batched-tokens 2k", 1)])
def test_steps_are_small_on_the_cpu_unless_their_size_is_given(model, flags, steps):
    with Server(model, *FLAGS, *flags.split()) as server:
        server.complete([7] * 2000, max_tokens=1)
        assert server.metric("vllm:iteration_tokens_total_count") == steps


def test_the_free_memory_fraction_bounds_the_cache(model):
    assert "--free-gpu-memory-fraction" in failure(model, "--port", 0, "--kv_cache_free_gpu_memory_fraction", 1e-9)
