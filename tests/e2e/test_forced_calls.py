"""With random weights, every forced call finishes and is valid against its schema, in each model's own format."""

import json
import re
import shutil

import pytest
from api import CHAT, END, FLAGS, MESSAGES
from checkpoints import write_tiny
from schemas import BOUNDED, check, record
from tokenizers import Tokenizer

from server import Server

PARSERS = ["hermes", "kimi_k2", "kimi_k3", "llama4_json", "llama4_pythonic", "qwen3_coder", "qwen3_xml"]
KIMI_K2 = ["calls_section_begin", "calls_section_end", "call_begin", "call_argument_begin", "call_end"]
MARKERS = [
    *["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_start|>", "<|python_end|>"],
    *["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"],
    *[f"<|tool_{name}|>" for name in KIMI_K2],
]
TEMPLATE = "{{ messages[0].content }}<|im_start|><think>{% if not enable_thinking %}</think>{% endif %}"
DRAFTS = {"plain": '{"method": "none"}', "drafts": '{"method": "suffix", "enable_adaptive_verification": false}'}


def tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def named(name):
    return {"type": "function", "function": {"name": name}}


TOOLS = [tool(name, schema, strict=True) for name, schema in BOUNDED.items()]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """It has every format's markers, and no template, which makes it Kimi K3 unless one is given."""
    folder = write_tiny(tmp_path_factory.mktemp("markers"), "llama", vocab_size=544, max_position_embeddings=8192)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (folder / "given.jinja").write_text(TEMPLATE)
    return folder


def serve(checkpoint, parser, *flags):
    if parser != "kimi_k3":
        flags = ("--chat-template", checkpoint / "given.jinja", "--tool-call-parser", parser, *flags)
    return Server(checkpoint, *FLAGS, *flags)


def token(server, spelling):
    (only,) = server.post("/tokenize", prompt=spelling)["tokens"]
    return only


def replies(server, stream, **body):
    """Each choice's reasoning, content, calls and finish reason. The prompt is cut short to save time."""
    body = {"messages": MESSAGES, "max_tokens": 1500, "truncate_prompt_tokens": 12, "seed": 1} | body
    chunks = server.stream(CHAT, **body) if stream else [server.post(CHAT, **body)]
    joined = [{"reasoning": "", "content": "", "calls": []} for _ in range(body.get("n", 1))]
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        reply, message = joined[choice["index"]], choice.get("delta") or choice["message"]
        reply["finish"] = choice["finish_reason"]
        for key in ("reasoning", "content"):
            reply[key] += message.get(key) or ""
        for call in message.get("tool_calls", []):
            if "id" in call:
                reply["calls"].append([call["function"]["name"], ""])
            reply["calls"][-1][1] += call["function"]["arguments"]
    return joined


def check_calls(reply):
    assert reply["finish"] == "tool_calls", reply
    for name, arguments in reply["calls"]:
        check(arguments, BOUNDED[name])
    return [name for name, _ in reply["calls"]]


@pytest.mark.parametrize("drafts", DRAFTS)
@pytest.mark.parametrize("parser", PARSERS)
def test_every_forced_call_finishes_and_is_valid(checkpoint, parser, drafts):
    with serve(checkpoint, parser, "--speculative-config", DRAFTS[drafts]) as server:
        # Reasoning and calls come to an end sooner.
        endings = ("<|close|>", "</think>", "<|tool_calls_section_end|>", "<|python_end|>", "]", "<|im_end|>")
        bias = {token(server, ending): 3 for ending in endings}
        for thinks in (True, False):
            body = {"tools": TOOLS, "logit_bias": bias, "chat_template_kwargs": {"enable_thinking": thinks}}
            for stream in (False, True):
                choices = ["required", *map(named, list(BOUNDED)[2 * thinks + stream :: 4])]
                for seed, choice in enumerate(choices):
                    for reply in replies(server, stream, tool_choice=choice, n=3, seed=seed, **body):
                        names = check_calls(reply)
                        assert choice == "required" or names == [choice["function"]["name"]]
                        assert reply["content"] == ""
                        assert thinks or reply["reasoning"] == ""
        if drafts == "drafts":
            accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
            assert 0 < accepted < server.metric("vllm:spec_decode_num_draft_tokens_total")


@pytest.mark.parametrize("parser", sorted(set(PARSERS) - {"qwen3_xml"}))
def test_calls_that_the_model_may_choose(checkpoint, parser):
    opening = {"kimi_k2": "<|tool_calls_section_begin|>", "kimi_k3": "<|open|>"}.get(parser, "<tool_call>")
    opening = "<|python_start|>" if "llama4" in parser else opening
    with serve(checkpoint, parser) as server:
        closing = {token(server, "<|close|>"): 9} if parser == "kimi_k3" else {}
        eager = closing | {token(server, opening): 20}
        body = {"chat_template_kwargs": {"enable_thinking": False}, "n": 3}
        for reply in replies(server, False, tools=TOOLS, parallel_tool_calls=False, logit_bias=eager, **body):
            assert len(check_calls(reply)) == 1

        for reply in replies(
            server, False, tools=TOOLS, logit_bias=closing | {token(server, opening): -99, END: 9}, **body
        ):
            assert reply["finish"] == ("tool_calls" if reply["calls"] else "stop")
            assert not reply["calls"] or check_calls(reply)

        # Beside a schema for the content, a reply is either that or calls.
        answer = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": [1, "one"]}}}
        for reply in replies(server, False, tools=TOOLS[-1:], response_format=answer, **body | {"n": 8}):
            assert check_calls(reply) if reply["calls"] else reply["content"] in ("1", '"one"')
            assert not (reply["calls"] and reply["content"])


@pytest.mark.parametrize("parser", ["hermes", "kimi_k3"])
def test_a_thinking_budget_ends_the_reasoning(checkpoint, parser):
    with serve(checkpoint, parser) as server:
        close = token(server, "<|close|>" if parser == "kimi_k3" else "</think>")
        body = {"chat_template_kwargs": {"enable_thinking": True}, "logit_bias": {close: -50}, "max_tokens": 40}
        for budget in (0, 1, 9):
            for more in ({}, {"tools": TOOLS, "tool_choice": "required"}):
                reply = server.chat(MESSAGES, thinking_token_budget=budget, return_token_ids=True, **body | more)
                assert reply["choices"][0]["token_ids"].index(close) == budget


def test_thinking_is_turned_off_where_the_template_has_no_switch(checkpoint, tmp_path):
    (tmp_path / "thinks.jinja").write_text("{{ messages[0].content }}<|im_start|><think>")
    with Server(
        checkpoint, *FLAGS, "--chat-template", tmp_path / "thinks.jinja", "--tool-call-parser", "hermes"
    ) as server:
        (default,) = replies(server, False, max_tokens=9)
        (turned_off,) = replies(server, False, max_tokens=9, reasoning_effort="none")
        assert (bool(default["reasoning"]), turned_off["reasoning"], bool(turned_off["content"])) == (True, "", True)


@pytest.mark.parametrize(
    "files",
    [
        ["qwen3/chat_template.jinja"],
        ["qwen3.5/chat_template.jinja"],
        ["kimi-k2.5/chat_template.jinja", "kimi-k2.6/tiktoken.model", "kimi-k2.6/tokenizer_config.json"],
        ["kimi-k2.6/tiktoken.model", "kimi-k3/tokenizer_config.json"],
    ],
    ids=["qwen3", "qwen3.5", "kimi-k2.5", "kimi-k3"],
)
def test_a_forced_call_is_what_the_published_prompt_makes_of_it(checkpoint, shared_dir, tmp_path, files):
    if len(files) == 1:
        folder = shutil.copytree(checkpoint, tmp_path / "model")
        tokenizer = (folder / "tokenizer.json").read_text()
        (folder / "tokenizer.json").write_text(tokenizer.replace("<|open|>", "<|unused|>"))
    else:
        folder = write_tiny(tmp_path, "llama", vocab_size=163840, eos_token_id=163586)
        (folder / "tokenizer.json").unlink()
    for file in files:
        (folder / file.split("/")[1]).write_bytes((shared_dir / "tokenizers" / file).read_bytes())

    arguments = {"cmd": 'echo "<tool_call></function><|sep|>" &amp;\n', "jobs": 4}
    tools = [tool("run", record(**{key: {"const": value} for key, value in arguments.items()}))]
    body = {"tools": tools, "thinking": {"type": "disabled"}}

    def spelled(tokens):
        return re.sub(r'(?<=run:)\d+|(?<=index=")\d+', "N", server.post("/detokenize", tokens=tokens)["prompt"])

    with Server(folder, *FLAGS) as server:
        (choice,) = server.chat(MESSAGES, tool_choice=named("run"), return_token_ids=True, **body)["choices"]
        assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == arguments
        history = server.post("/tokenize", messages=[*MESSAGES, choice["message"]], **body)["tokens"]
        assert spelled(choice["token_ids"][:-1]) in spelled(history)
