"""The `serve` command: how it starts, and what it takes from a checkpoint."""

import json
import socket

import pytest
from api import CHAT, COMPLETIONS, END, FLAGS, MESSAGES, PROMPT, copy_with, refusal
from safetensors.torch import load_file, save_file

from server import Server, failure


@pytest.fixture
def model(tiny_checkpoint):
    return tiny_checkpoint("llama")


def test_a_taken_port_is_reported_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in failure(tmp_path, "--port", port)


@pytest.mark.parametrize(
    ("files", "flags", "cause"),
    [
        ({"config.json": None}, [], "config.json"),
        ({"tokenizer.json": None}, [], "tokenizer.json"),
        ({"generation_config.json": {"repetition_penalty": 1e-30}}, [], "generation_config.json"),
        ({}, ["--max-model-len", "1M"], "--max-model-len"),
        ({}, ["--revision", "v2"], "--revision"),
    ],
)
def test_a_model_that_cannot_be_served_gives_one_message(model, tmp_path, files, flags, cause):
    log = failure(copy_with(model, tmp_path / "model", files), "--port", 0, *FLAGS, *flags)
    assert log.count("error:") == 1
    assert cause in log.split("error:")[1]


def test_dtype_auto_keeps_a_float32_checkpoint_on_the_cpu(model, tmp_path):
    wide = copy_with(model, tmp_path / "model", {"config.json": {"dtype": "float32"}})
    for folder, dtype in ((model, "bfloat16"), (wide, "float32")):
        with Server(folder, "--device", "cpu") as server:
            assert f" in {dtype}\n" in server.log()


def test_without_a_tokenizer_each_step_still_streams(model, tmp_path):
    bare = copy_with(model, tmp_path / "model", {"tokenizer.json": None, "tokenizer_config.json": None})
    with Server(bare, *FLAGS, "--skip-tokenizer-init") as server:
        chunks = server.stream(COMPLETIONS, prompt=[5, 6], max_tokens=5, logprobs=0, logit_bias={9: 100})
        assert [(each["choices"][0]["text"], each["choices"][0]["logprobs"]["tokens"]) for each in chunks] == [
            ("", ["token_id:9"])
        ] * 5
        assert server.complete([5], logit_bias={END: 100})["choices"][0]["finish_reason"] == "stop"
        for path, body in (
            (COMPLETIONS, {"prompt": PROMPT}),
            (COMPLETIONS, {"prompt": [5], "stop": "x"}),
            (CHAT, {"messages": MESSAGES}),
            ("/tokenize", {"prompt": PROMPT}),
            ("/detokenize", {"tokens": [5]}),
        ):
            assert "--skip-tokenizer-init" in refusal(server.client.post(path, json=body))["message"]
        refusal(server.client.get("/tokenizer_info"))
    with Server(bare, *FLAGS, "--tokenizer", model) as server:
        assert server.chat(MESSAGES, max_tokens=1)["usage"]["completion_tokens"] == 1


def test_completions_need_neither_a_template_nor_python(model, tmp_path):
    plain = copy_with(model, tmp_path / "model", {"tokenizer_config.json": {"chat_template": None}})
    for folder, env, status, advice in (
        (plain, {}, 400, "--chat-template"),
        (model, {"HEADRACE_PYTHON": str(tmp_path / "missing")}, 500, "HEADRACE_PYTHON"),
    ):
        with Server(folder, *FLAGS, env=env) as server:
            assert server.complete(PROMPT, max_tokens=1)["usage"]["completion_tokens"] == 1
            assert advice in refusal(server.client.post(CHAT, json={"messages": MESSAGES}), status)["message"]
            assert status == 400 or advice in server.log()


def test_what_a_template_sees(model, tmp_path):
    template = tmp_path / "my template.jinja"
    template.write_text("{{ [messages, tools, documents, reasoning_effort, mood] | tojson }}")
    tools = [{"type": "function", "function": {"name": "f", "description": "b before a"}}]
    call = {"id": "1", "function": {"name": "f", "arguments": '{"b": 1.0, "a": null}'}}
    messages = [
        {"role": "assistant", "content": None, "name": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "x"}], "tool_calls": []},
    ]
    settings = {"documents": [{"text": "y"}], "reasoning_effort": "low", "chat_template_kwargs": {"mood": "calm"}}
    with Server(model, *FLAGS, "--chat-template", template) as server:
        reply = server.chat(messages, tools=tools, tool_choice="none", max_tokens=1, return_token_ids=True, **settings)
        seen = server.post("/detokenize", tokens=reply["prompt_token_ids"])["prompt"]
    call["function"]["arguments"] = {"b": 1.0, "a": None}
    expected = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "x", "tool_call_id": "1"},
    ]
    assert seen == json.dumps([expected, tools, [{"text": "y"}], "low", "calm"])

    template.write_text("{% if %}")
    assert "not valid Jinja" in failure(model, "--port", 0, *FLAGS, "--chat-template", template)


def test_defaults_come_from_the_checkpoint(model, tmp_path):
    start = {"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}
    adds_start = {
        "type": "TemplateProcessing",
        "single": [start, {"Sequence": {"id": "A", "type_id": 0}}],
        "special_tokens": {"<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}},
    }
    files = {
        "config.json": {"eos_token_id": 7},
        "generation_config.json": {"top_k": 1, "max_new_tokens": 5, "eos_token_id": [7, 8]},
        "tokenizer.json": {"post_processor": adds_start},
    }
    with Server(copy_with(model, tmp_path / "model", files), *FLAGS) as server:

        def choice(prompt=PROMPT, **body):
            return server.complete(prompt, return_token_ids=True, **body)["choices"][0]

        assert choice(seed=1) == choice(temperature=0) != choice(seed=1, top_k=0)
        assert server.chat(MESSAGES, ignore_eos=True)["usage"]["completion_tokens"] == 5
        assert server.chat(MESSAGES, ignore_eos=True, max_tokens=6)["usage"]["completion_tokens"] == 6
        assert [len(choice(logit_bias={token: 100})["token_ids"]) for token in (END, 7, 8, 9)] == [1, 1, 1, 16]

        assert choice()["prompt_token_ids"] == [1, *choice(add_special_tokens=False)["prompt_token_ids"]]
        assert choice([5, 6])["prompt_token_ids"] == [5, 6]
        with_start = server.post("/tokenize", messages=MESSAGES, add_special_tokens=True)["tokens"]
        assert with_start == [1, *server.post("/tokenize", messages=MESSAGES)["tokens"]]


def test_the_seed_flag_repeats_a_run(model):
    def run_texts(*flags):
        with Server(model, *FLAGS, *flags) as server:
            return tuple(server.complete(PROMPT, ignore_eos=True)["choices"][0]["text"] for _ in range(2))

    first = run_texts("--seed", 1)
    assert first == run_texts("--seed", 1)
    assert len({*first, *run_texts(), *run_texts()}) == 6


def test_overflow_fails_only_its_own_request(model, tmp_path):
    broken = copy_with(model, tmp_path / "model", {})
    name = "model.embed_tokens.weight"
    shard = broken / json.loads((broken / "model.safetensors.index.json").read_text())["weight_map"][name]
    tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
    tensors[name][9] = float("nan")
    save_file(tensors, shard)

    with Server(broken, *FLAGS) as server:
        assert "overflowed" in refusal(server.client.post(COMPLETIONS, json={"prompt": [[5], [9]]}), 500)["message"]
        first, last = server.stream(COMPLETIONS, prompt=[5], logit_bias={9: 100})
        assert (len(first["choices"]), last["error"]["code"]) == (1, 500)
        assert server.client.post(COMPLETIONS, json={"prompt": [5] * 200 + [9] + [5] * 200}).status_code == 500
        assert server.metric("vllm:prefix_cache_pages") == 0
        assert server.complete([5], logit_bias={6: 100})["usage"]["completion_tokens"] == 16
