"""Reasoning and tool calls through the OpenAI SDK, from a tiny model that is made to say what each test needs."""

import json
import shutil

import openai
import pytest
from api import CHAT, FLAGS, MESSAGES, refusal
from checkpoints import write_tiny
from scripted import ARGUMENTS, JSON_CALL, LAST, THOUGHT, TOOLS, XML_CALL, saying, write_scripted

from server import Server, StartError

# Enough of Qwen3.5's template to be known by.
TEMPLATE = """{# <tool_call><parameter= #}{{ tools | tojson }}
{%- for message in messages %}<|im_start|>{{ message.role }} {{ message.content }}<|im_end|>{% endfor -%}
<|im_start|>{% if opens %}<think>{% endif %}"""


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("scripted"), TEMPLATE)


@pytest.fixture(scope="module")
def server(checkpoint):
    with Server(checkpoint, *FLAGS) as server:
        yield server


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    assert message.reasoning == message.reasoning_content
    return message.reasoning or "", message.content or "", calls, choice.finish_reason


def ask(server, pieces, messages=MESSAGES, last=LAST, **settings):
    """The whole reply's choice, having checked that the SDK makes the same of the stream."""
    body = {"tools": TOOLS} | saying(server, pieces, last) | settings
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True
    ) as client:
        whole = client.chat.completions.create(model="tiny", messages=messages, extra_body=body).choices[0]
        with client.chat.completions.stream(model="tiny", messages=messages, extra_body=body) as stream:
            for _ in stream:
                pass
            assert summary(stream.current_completion_snapshot.choices[0]) == summary(whole)
    return whole


def test_a_tool_loop(server):
    first = ask(server, THOUGHT + XML_CALL)
    reasoning, content, calls, finish = summary(first)
    assert (reasoning, content, finish) == ("Rye it is.", "At once.", "tool_calls")
    assert [(name, json.loads(arguments)) for name, arguments in calls] == [("grind", ARGUMENTS), ("grind", {})]

    results = [{"role": "tool", "tool_call_id": call.id, "content": "ground"} for call in first.message.tool_calls]
    history = [*MESSAGES, first.message, *results]
    second = ask(server, XML_CALL, history)
    assert (second.message.content, second.finish_reason) == (None, "tool_calls")
    assert len({call.id for choice in (first, second) for call in choice.message.tool_calls}) == 4
    assert summary(ask(server, THOUGHT, history)) == ("Rye it is.", "At once.\n\n", [], "stop")


def test_a_stream_gives_each_id_and_name_once(server):
    chunks = server.stream(CHAT, messages=MESSAGES, tools=TOOLS, **saying(server, XML_CALL))
    deltas = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    shape = [(call["index"], "id" in call, "name" in call["function"]) for call in deltas]
    assert shape == [(0, True, True), (0, False, False), (0, False, False), (1, True, True)]


def test_a_cut_leaks_no_markup(server):
    pieces = THOUGHT + XML_CALL
    for length in range(1, len(pieces) + 1):
        choice = ask(server, pieces, max_tokens=length)
        assert choice.finish_reason == "length"
        assert "<" not in str(summary(choice))
    assert summary(ask(server, XML_CALL, stop="2")) == ("", "", [("grind", '{"grain":"1')], "stop")


def test_reasoning_that_the_prompt_opens_or_the_client_declines(server):
    assert summary(ask(server, THOUGHT[1:], chat_template_kwargs={"opens": True}))[:2] == (
        "\nRye it is.",
        "At once.\n\n",
    )
    assert summary(ask(server, THOUGHT, include_reasoning=False))[:2] == ("", "At once.\n\n")


def test_without_callable_tools_a_call_is_text(server):
    for settings in ({"tool_choice": "none"}, {"tools": None}):
        assert summary(ask(server, XML_CALL, **settings)) == ("", "".join(XML_CALL), [], "stop")
    assert server.complete("Go", **saying(server, THOUGHT))["choices"][0]["text"] == "".join(THOUGHT)


def test_calls_that_cannot_be_forced_are_refused(server):
    def tools(**function):
        return {"tools": [{"type": "function", "function": {"name": "grind"} | function}]}

    unique = {"properties": {"sacks": {"type": "array", "uniqueItems": True}}}
    for settings, field in (
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": "required", "tools": None}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "sift"}}}, "tool_choice.function.name"),
        (tools(strict=True, parameters=unique), "tools[0].function"),
        (tools(strict=True, parameters={"type": "string"}), "tools[0].function"),
        (tools(name="a>b", strict=True), "tools[0].function"),
        (tools(parameters={"type": "dict"}) | {"tool_choice": "required"}, "tools[0].function"),
    ):
        response = server.client.post(CHAT, json={"messages": MESSAGES, "tools": TOOLS} | settings)
        assert refusal(response)["param"] == field


def test_a_forced_tool_that_is_not_strict_is_enforced_as_far_as_it_can_be(server):
    properties = {
        "unique": {"type": "array", "uniqueItems": True},
        "email": {"type": "string", "format": "email", "pattern": r"^(?!\.)[\w.]+@[\w.]+$"},
        "links": {"anyOf": [{"type": "string", "format": "uri", "maxLength": 2083}, {"type": "array"}]},
        "essay": {"type": "string", "minLength": 100_000},
        "line": {"type": "string", "pattern": "^.{1,100000}$"},
        "lost": {"$ref": "#/definitions/lost"},
    }
    server.chat(MESSAGES, max_tokens=1, tool_choice="required", tools=grinding({"properties": properties}))


def grinding(parameters):
    return [{"type": "function", "function": {"name": "grind", "parameters": parameters}}]


@pytest.mark.parametrize("parallel", [True, False])
def test_a_tool_that_is_neither_strict_nor_forced_may_have_any_schema(server, parallel):
    for parameters in (
        {"properties": []},
        {"type": 7, "$ref": "#"},
        {"properties": {"a": {"anyOf": 1, "$ref": "#/b"}}},
    ):
        server.chat(MESSAGES, max_tokens=1, tools=grinding(parameters), parallel_tool_calls=parallel)


def test_bare_values_get_their_types_through_references(server):
    definitions = {"Grain": {"enum": ["12", "13"]}, "Count": {"type": "integer"}}
    sacks = {"anyOf": [{"$ref": "#/$defs/Count"}, {"type": "string"}]}
    definitions["Order"] = {"properties": {"grain": {"$ref": "#/$defs/Grain"}, "sacks": sacks}}
    choice = ask(server, XML_CALL, tools=grinding({"$ref": "#/$defs/Order", "$defs": definitions}))
    assert json.loads(choice.message.tool_calls[0].function.arguments) == ARGUMENTS | {"note": "None"}


def test_one_call_keeps_its_arguments_free(server):
    pieces = ["<tool_call>", "\n<function=grind>\n<parameter=grain>\n1", XML_CALL[2]]
    choice = ask(server, pieces, parallel_tool_calls=False, max_tokens=len(pieces))
    assert summary(choice)[2] == [("grind", '{"grain":"12","sacks":')]


def test_flags_outrank_the_checkpoint(checkpoint, tiny_checkpoint):
    flags = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "none")
    with Server(checkpoint, *FLAGS, *flags) as server:
        expected = ("", "".join(THOUGHT).rstrip(), [("grind", '{"sacks": 3}')], "tool_calls")
        assert summary(ask(server, THOUGHT + JSON_CALL)) == expected
    with pytest.raises(StartError, match="needs --tool-call-parser"):
        Server(tiny_checkpoint("llama"), *FLAGS, "--enable-auto-tool-choice")


@pytest.mark.parametrize("name", ["qwen3/chat_template.jinja", "qwen3.5/chat_template_nothink.jinja"])
def test_published_templates_select_their_formats(checkpoint, shared_dir, tmp_path, name):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    shutil.copy(shared_dir / "tokenizers" / name, folder / "chat_template.jinja")
    pieces = XML_CALL if "3.5" in name else JSON_CALL
    with Server(folder, *FLAGS) as server:
        # The whole prompt holds the markers, which would then be penalised from the start.
        choice = ask(server, pieces, truncate_prompt_tokens=1)
        assert (choice.message.tool_calls[0].function.name, choice.finish_reason) == ("grind", "tool_calls")


@pytest.mark.parametrize(
    ("name", "extra"), [("kimi-k3", "kimi-k2.6/tiktoken.model"), ("kimi-k2.6", "kimi-k2.5/chat_template.jinja")]
)
def test_kimi_replies_start_where_the_prompt_ends(shared_dir, tmp_path, name, extra):
    folder = write_tiny(tmp_path, "llama", vocab_size=163840)
    (folder / "tokenizer.json").unlink()
    for path in [*(shared_dir / "tokenizers" / name).iterdir(), shared_dir / "tokenizers" / extra]:
        (folder / path.name).write_bytes(path.read_bytes())
    with Server(folder, *FLAGS) as server:
        for thinking, expected in (("enabled", (" rye", "")), ("disabled", ("", " rye"))):
            assert summary(ask(server, [" rye"], thinking={"type": thinking}, last="[UNK]"))[:2] == expected
