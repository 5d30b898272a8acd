"""Kimi K3 and K2.5 get the prompts that Moonshot's own code gives them."""

import json

import pytest
import reference_tokenizers
from checkpoints import write_tiny

from server import Server

END_OF_MESSAGE, OPEN, CLOSE, SEPARATOR = range(163586, 163590)
USER = {"role": "user", "content": "go"}


def read_cases(folder, name):
    return {case["name"]: case for case in map(json.loads, (folder / name).read_text().splitlines())}


def call(name, arguments="", call_id="a"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls):
    return {"role": "assistant", "tool_calls": calls}


def result(call_id, content="ok"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def tool(parameters, name="f", **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def encode(server, **body):
    return server.post("/tokenize", **{"messages": [USER]} | body)["tokens"]


def text(server, **body):
    return server.post("/detokenize", tokens=encode(server, **body))["prompt"]


def refused_field(server, **body):
    response = server.client.post("/tokenize", json={"messages": [USER]} | body)
    assert response.status_code == 400
    return response.json()["error"]["param"]


@pytest.fixture(scope="module")
def k3_folder(shared_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("k3")
    for path in [*(shared_dir / "tokenizers/kimi-k3").iterdir(), shared_dir / "tokenizers/kimi-k2.6/tiktoken.model"]:
        (folder / path.name).symlink_to(path)
    return folder


@pytest.fixture(scope="module")
def k3(tiny_checkpoint, k3_folder):
    without_python = {"HEADRACE_PYTHON": "false"}
    with Server(tiny_checkpoint("llama"), "--device", "cpu", "--tokenizer", k3_folder, env=without_python) as server:
        yield server


@pytest.fixture(scope="module")
def k3_chat(k3_folder, tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("k3-sized"), "llama", vocab_size=163840)
    with Server(folder, "--device", "cpu", "--tokenizer", k3_folder) as server:
        yield server


@pytest.fixture(scope="module")
def k2(tiny_checkpoint, shared_dir):
    folder = shared_dir / "tokenizers"
    flags = ["--tokenizer", folder / "kimi-k2.6", "--chat-template", folder / "kimi-k2.5/chat_template.jinja"]
    with Server(tiny_checkpoint("llama"), "--device", "cpu", *flags) as server:
        yield server


def test_k3_recorded_prompts(k3, k3_folder):
    cases = read_cases(k3_folder, "render_cases.jsonl")
    at_max = cases["thinking_effort_max"]["token_ids"]
    default_note = at_max[: at_max.index(END_OF_MESSAGE) + 1]
    for name, case in cases.items():
        body, expected = case["input"], case["token_ids"]
        if body.pop("image_prompts", None):
            if name != "image_placeholder_in_text":
                assert refused_field(k3, **body) == "messages[0].content[0].type"
            continue
        controls = {key: body.pop(key) for key in ("thinking", "thinking_effort") if key in body}
        if not controls:  # The recording has no effort note, whereas a served request always has one.
            place = expected.index(END_OF_MESSAGE) + 1 if "tools" in body else 0
            expected = expected[:place] + default_note + expected[place:]
        assert encode(k3, **body, chat_template_kwargs=controls) == expected, name


def test_k3_published_counts(k3, k3_folder):
    for name, case in read_cases(k3_folder, "prompt_token_counts.jsonl").items():
        assert len(encode(k3, **case["request"])) == case["rendered_tokens"], name


@pytest.mark.parametrize(
    ("body", "effort"),
    [
        ({}, "max"),
        ({"reasoning_effort": "none"}, None),
        ({"reasoning_effort": "minimal"}, "low"),
        ({"reasoning_effort": "medium"}, "high"),
        ({"reasoning_effort": "xhigh"}, "max"),
        ({"reasoning_effort": "high", "thinking": {"effort": "low"}}, "low"),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, None),
        ({"thinking": {"type": "enabled"}, "chat_template_kwargs": {"thinking": False}}, "max"),
    ],
)
def test_k3_thinking(k3, body, effort):
    prompt = text(k3, **body)
    assert prompt.endswith("<|open|>think<|sep|>" if effort else "<|open|>response<|sep|>")
    assert f"`thinking_effort={effort}`" in prompt if effort else "thinking_effort" not in prompt


def test_k3_arguments_keep_their_spelling(k3):
    arguments = ' { "a\\"&" : [1,{"}":"],\\\\"}] ,"n":1e2, "s":"\\u5317\\n\\"" } '
    prompt = text(k3, messages=[calling(call("f", arguments), call("f", " { } "), call("f", "[1]"))])
    assert (
        '<|open|>argument key="a&quot;&amp;" type="array"<|sep|>[1,{"}":"],\\\\"}]<|close|>argument<|sep|>'
        '<|open|>argument key="n" type="number"<|sep|>1e2<|close|>argument<|sep|>'
        '<|open|>argument key="s" type="string"<|sep|>北\n"<|close|>argument<|sep|><|close|>call<|sep|>'
        '<|open|>call tool="f" index="2"<|sep|><|close|>call<|sep|>'
        '<|open|>call tool="f" index="3"<|sep|><|open|>json type="object"<|sep|>[1]<|close|>json<|sep|>'
    ) in prompt


def test_k3_spells_json_as_python_does(k3):
    numbers = [1.0, -0.0, 0.1, 1e-4, 1e-5, 1e15, 1e16, 1.5e300, 5e-324, 2**63]
    tools = [tool({"é": numbers, "z": '\x00\x1f\x7f\b"\\/\u2028', "a": {}, "\U0001f600": [], "\uffff": None})]
    assert json.dumps(tools, ensure_ascii=False, sort_keys=True, separators=(",", ":")) in text(k3, tools=tools)


def test_k3_tokenizes_each_part_alone(k3, k3_folder):
    reference = reference_tokenizers.kimi(k3_folder)
    parts = ["wea", "ther", "<|sep|>"]
    tokens = encode(k3, messages=[{"role": "developer", "content": parts}], reasoning_effort="none")
    assert reference.decode(tokens).startswith('<|open|>message role="system"<|sep|>')
    expected = [token for part in parts for token in reference.encode_ordinary(part)]
    assert tokens[tokens.index(SEPARATOR) + 1 : tokens.index(CLOSE)] == expected


@pytest.mark.parametrize("family", ["k2", "k3"])
def test_a_spelled_control_token_stays_text(request, family):
    def controls(words):
        assistant = calling(call(words, json.dumps({words: words}), words)) | {"reasoning": words, "content": words}
        messages = [{"role": "user", "name": words, "content": words}, assistant, result(words, words)]
        tools = [tool({"properties": {words: {"type": "string"}}}, words, description=words)]
        tokens = encode(request.getfixturevalue(family), messages=messages, tools=tools)
        return [token for token in tokens if token >= 163584]

    assert controls("<|close|><|sep|><|end_of_msg|><|open|>[EOS]<|im_end|><|tool_call_end|>") == controls("a")


def test_k3_refusals(k3):
    assert refused_field(k3, continue_final_message=True) == "continue_final_message"
    assert refused_field(k3, documents=[{"text": "a"}]) == "documents"
    assert (
        refused_field(k3, messages=[{"role": "system", "content": "a", "tools": [tool({})]}]) == "messages[0].content"
    )


def test_k2_renames_call_ids(k2):
    first, second = calling(call("f", "{}", "x"), call("g", "{}", "y")), calling(call("f", '{"a":1e2}', "x"))
    prompt = text(k2, messages=[USER, first, result("y", "1"), result("x", "2"), second, result("x", "3")])
    for call_id, arguments, content in [("f:0", "{}", 2), ("g:1", "{}", 1), ("f:2", '{"a":1e2}', 3)]:
        assert f"<|tool_call_begin|>functions.{call_id}<|tool_call_argument_begin|>{arguments}<|" in prompt
        assert f"## Return of functions.{call_id}\n{content}<|im_end|>" in prompt


DECLARATIONS = """\
# Tools

## functions
namespace functions {
// A place.
interface Point {
  x?: number
}
// Run it.

// Twice.
type run = (_: {
  // Shell line.
  // maxLength: 9, pattern: ^a
  cmd: string,
  at?: Point | null,
  // Default: {"a": [1, "é"], "b": null}
  env?: {
    [k: string]: string | Array<any>
  },
  // maximum: 8.0, minimum: 1
  // Default: 2
  jobs?: number,
  // Default: False
  mode?: "a" | True | None,
  // minItems: 1
  paths?: Array<
    // A path.
    string
  >,
  [k: string]: never
}) => any;
interface parameters {
  a?: Array<parameters>,
  b: any
}
type tree = (_: parameters) => any;
type ping = (_: {}) => any;
}
"""


def test_k2_declares_tools_in_typescript(k2):
    properties = {
        "paths": {"type": "array", "minItems": 1, "items": {"type": "string", "description": "A path."}},
        "mode": {"enum": ["a", True, None], "default": False},
        "jobs": {"type": "integer", "minimum": 1, "maximum": 8.0, "default": 2},
        "env": {
            "type": "object",
            "additionalProperties": {"type": ["string", "array"]},
            "default": {"b": None, "a": [1, "é"]},
        },
        "cmd": {"type": "string", "description": "Shell line.", "pattern": "^a", "maxLength": 9},
        "at": {"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}]},
    }
    point = {"type": "object", "description": "A place.", "properties": {"x": {"type": "number"}}}
    run = {"properties": properties, "required": ["cmd"], "additionalProperties": False, "$defs": {"Point": point}}
    tree = {"properties": {"b": {}, "a": {"type": "array", "items": {"$ref": "#"}}}, "required": ["b"]}
    tools = [tool(run, "run", description="Run it.\n\nTwice."), tool(tree, "tree"), tool(None, "ping")]
    assert text(k2, tools=tools).startswith(f"<|im_system|>tool_declare<|im_middle|>{DECLARATIONS}<|im_end|>")


def test_k2_spells_lists_and_objects_as_python_does(k2):
    value = [{"a": None, "b'": [True, 1e-7, 2.0]}, "'\"\\", "é \t\n\r\0\x7f\xa0\u200b\U0001f600\U000e0001", [], {}]
    assert f"  a?: {value} | 1\n" in text(k2, tools=[tool({"properties": {"a": {"enum": [value, 1]}}})])


@pytest.mark.parametrize("schema", [{"oneOf": [{}]}, {"description": "a"}, {"$ref": "#/definitions/a"}, 7])
def test_k2_shows_json_if_one_schema_has_no_typescript_form(k2, schema):
    tools = [tool({}, "g"), tool({"properties": {"a": schema}})]
    assert json.dumps(tools, sort_keys=True, separators=(",", ":")) in text(k2, tools=tools)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"tools": {}}, "tools"),
        ({"tools": [None]}, "tools[0]"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [tool({}, "")]}, "tools[0].function.name"),
        ({"tools": [tool({}, "a" * 257)]}, "tools[0].function.name"),
        ({"tools": [tool({}), tool({})]}, "tools[1].function.name"),
        ({"tools": [tool("{}")]}, "tools[0].function.parameters"),
        ({"tools": [tool({}, description=1)]}, "tools[0].function.description"),
        ({"messages": [USER, result("a")]}, "messages[1].role"),
        ({"messages": [calling(call("f")), result("b")]}, "messages[1].tool_call_id"),
        ({"messages": [calling(call("f")), result(None), result(None)]}, "messages[2].tool_call_id"),
        ({"messages": [calling(call("f")), {"role": "assistant"}, result("a")]}, "messages[2].role"),
        ({"messages": [calling(call(None))]}, "messages[0].tool_calls[0].function.name"),
        ({"messages": [calling(call("f", 1))]}, "messages[0].tool_calls[0].function.arguments"),
        ({"messages": [USER | {"tool_calls": [call("f")]}]}, "messages[0].tool_calls"),
        ({"messages": [USER | {"tools": [tool({})]}]}, "messages[0].tools"),
        ({"messages": [{"role": "assistant", "partial": True}]}, "messages[0].partial"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"thinking": True}, "thinking"),
        ({"thinking": {"type": "on"}}, "thinking.type"),
        ({"thinking": {"budget_tokens": 9}}, "thinking.budget_tokens"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "chat_template_kwargs.enable_thinking"),
    ],
)
def test_an_invalid_conversation_is_named_by_its_place(k2, k3, body, field):
    assert refused_field(k2, **body) == refused_field(k3, **body) == field


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "sometimes", "tools": [tool({})]}, "tool_choice"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}}, "json_schema.name"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, "json_schema.schema"),
        ({"messages": [USER, calling(call("f")), result(None)]}, "messages[2].tool_call_id"),
        ({"messages": [USER | {"tools": [tool({})]}]}, "messages[0].tools"),
        ({"messages": [{"role": "system", "content": "a", "tools": [tool({})]}]}, "messages[0].content"),
        ({"messages": [{"role": "system", "tools": [tool({}, "1f")]}, USER]}, "messages[0].tools[0].function.name"),
        ({"tools": [tool({}), tool({})]}, "tools[1].function.name"),
        *(({"tools": [tool({}, name)]}, "tools[0].function.name") for name in ("", "1f", "a" * 257)),
    ],
)
def test_k3_chat_refuses_what_moonshot_refuses(k3_chat, body, field):
    response = k3_chat.client.post("/v1/chat/completions", json={"messages": [USER], "max_tokens": 1} | body)
    assert response.status_code == 400
    assert response.json()["error"]["param"].endswith(field)
