"""The Responses API, through the OpenAI SDK with its validation on, and with requests shaped like Codex's."""

import json

import openai
import pytest
from api import CONTEXT, FLAGS
from scripted import (
    ARGUMENTS,
    FINGERPRINT,
    PROPERTIES,
    SHOWING_TEMPLATE,
    THOUGHT,
    TOOLS,
    UNSEEN,
    XML_CALL,
    chat_fingerprint,
    past_call,
    saying,
    write_scripted,
)

from server import Server

RESPONSES = "/v1/responses"
GRIND = {"type": "function", "name": "grind", "parameters": {"properties": PROPERTIES}, "strict": False}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.*/"},
}
MILL = {"type": "namespace", "name": "mill", "description": "The mill.", "tools": [GRIND]}
OTHER_CALLS = [
    "<tool_call>",
    '\n<function=patch>\n<parameter=input>\n*** "a"\n',
    "+b\n</parameter>\n</function>\n<function=mill__grind>\n</function>\n",
    "</tool_call>",
]
USER = {"role": "user", "content": "Grind it."}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(write_scripted(tmp_path_factory.mktemp("scripted"), SHOWING_TEMPLATE, OTHER_CALLS), *FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    url = f"{server.url}/v1"
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0, _strict_response_validation=True) as client:
        yield client


def events_of(server, **body):
    response = server.client.post(RESPONSES, json=body | {"stream": True})
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    events = []
    for event in response.text.split("\n\n")[:-1]:
        if not event.startswith(":"):
            name, data = event.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def summary(response):
    items = [item.model_dump(exclude={"id", "call_id"}) for item in response.output]
    return items, response.status, response.usage.input_tokens, response.usage.output_tokens


def ask(client, stream, **request):
    if not stream:
        return client.responses.create(model="tiny", **request)
    *events, last = client.responses.create(model="tiny", stream=True, **request)
    assert [event.item for event in events if event.type == "response.output_item.done"] == last.response.output
    for index, item in enumerate(last.response.output):
        deltas = [event.delta for event in events if event.type.endswith(".delta") and event.output_index == index]
        whole = item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None) or item.input
        assert "".join(deltas) == whole
    return last.response


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop(server, client, stream):
    history = [USER]

    def turn(pieces):
        reply = ask(client, stream, input=history, tools=[GRIND, PATCH, MILL], extra_body=saying(server, pieces))
        assert reply.status == "completed"
        history.extend(reply.output)
        calls = [item for item in reply.output if item.type.endswith("_call")]
        history.extend({"type": f"{call.type}_output", "call_id": call.call_id, "output": "done"} for call in calls)
        return reply

    first = turn(THOUGHT + XML_CALL)
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Rye it is.", "At once.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("grind", ARGUMENTS), ("grind", {})]
    assert first.usage.output_tokens_details.reasoning_tokens == 2

    second = turn(OTHER_CALLS)
    patch, grind = second.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", '*** "a"\n+b')
    assert (grind.type, grind.namespace, grind.name) == ("function_call", "mill", "grind")

    third = turn(THOUGHT)
    assert [item.type for item in third.output] == ["reasoning", "message"]
    assert first.usage.input_tokens < second.usage.input_tokens < third.usage.input_tokens


def test_the_sdk_follows_a_stream(server, client):
    request = {"input": "Go", "tools": [GRIND], "extra_body": saying(server, THOUGHT + XML_CALL)}
    with client.responses.stream(model="tiny", **request) as stream:
        assert stream.get_final_response().output_text == "At once."


def test_the_order_of_events(server):
    events = events_of(server, input="Go", tools=[GRIND, PATCH], **saying(server, THOUGHT + OTHER_CALLS))

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def prose(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    assert [event["type"].removeprefix("response.") for event in events] == [
        *("created", "in_progress", *prose("reasoning_text"), *prose("output_text")),
        *item("custom_tool_call_input.delta", "custom_tool_call_input.done"),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        "completed",
    ]


def test_a_cut_leaks_no_markup_and_can_be_handed_back(server, client):
    pieces = THOUGHT + XML_CALL
    for length in range(1, len(pieces) + 1):
        request = {"tools": [GRIND], "max_output_tokens": length, "extra_body": saying(server, pieces)}
        reply = ask(client, False, input=[USER], **request)
        assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert "<" not in str(summary(reply))
        assert summary(ask(client, True, input=[USER], **request)) == summary(reply)
        ask(client, False, input=[USER, *reply.output, USER], **request)


def test_the_prompt_is_that_of_chat_completions(server):
    def message(role, kind, text):
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

    thought = [{"type": "reasoning_text", "text": "Hm."}]
    ground = [{"type": "input_text", "text": "ground"}, {"type": "input_image", "image_url": "data:,"}]
    items = [
        message("developer", "input_text", "Be safe."),
        message("user", "input_text", "Grind it."),
        {"type": "reasoning", "summary": [], "content": thought, "encrypted_content": None},
        message("assistant", "output_text", "On it."),
        {"type": "function_call", "call_id": "a", "namespace": "mill", "name": "grind", "arguments": '{"sacks":3}'},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+x"},
        {"type": "function_call_output", "call_id": "a", "output": ground},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "patched"},
        message("developer", "input_text", "Hurry."),
    ]
    codex = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k", "client_metadata": {}}
    settings = {"tools": [GRIND, {"type": "web_search"}], "reasoning": {"effort": "low", "summary": "auto"}}
    reply = server.post(
        RESPONSES, instructions="Be brief.", input=items, max_output_tokens=24, **settings, **codex, **FINGERPRINT
    )

    calls = [past_call("a", "mill__grind", {"sacks": 3}), past_call("b", "patch", {"input": "+x"})]
    messages = [
        {"role": "system", "content": "Be brief.\n\nBe safe."},
        USER,
        {"role": "assistant", "reasoning": "Hm.", "content": "On it.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": f"ground\n{UNSEEN}"},
        {"role": "tool", "tool_call_id": "b", "content": "patched"},
        {"role": "user", "content": "Hurry."},
    ]
    expected = chat_fingerprint(server, messages, tools=TOOLS, reasoning_effort="low")
    assert (reply["usage"]["input_tokens"], reply["output"][0]["content"][0]["text"]) == expected


def test_formats_and_forced_calls_hold(client):
    schema = {"properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
    schema["type"] = "object"
    request = {"input": "Go", "reasoning": {"effort": "none"}, "extra_body": {"seed": 1}}
    reply = ask(client, True, text={"format": {"type": "json_schema", "name": "a", "schema": schema}}, **request)
    assert json.loads(reply.output_text)["on"] in (True, False)
    tools = [GRIND, {"type": "function", "name": "gate", "parameters": schema}]
    reply = ask(client, True, tools=tools, tool_choice={"type": "function", "name": "gate"}, **request)
    assert (reply.output[-1].name, list(json.loads(reply.output[-1].arguments))) == ("gate", ["on"])


@pytest.mark.parametrize("words", [CONTEXT * 3 // 4, CONTEXT * 4])
def test_an_overflow_has_its_code(server, client, words):
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(model="tiny", input="~ " * words)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
    last = events_of(server, input="~ " * words)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"store": True}, "store", "stored"),
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stored"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "stored"),
        ({"input": None}, "input", "required"),
        ({"input": []}, "input", "empty"),
        ({"input": [USER | {"content": [{"type": "input_image"}]}]}, "input[0].content[0].type", "images are not"),
        ({"input": [USER, {"type": "function_call_output", "call_id": "a", "output": ""}]}, "input[1]", "follow"),
        ({"tools": [{"type": "web_search"}, GRIND, GRIND]}, "tools[2].name", "earlier"),
        ({"tools": [{"type": "file_search"}]}, "tools[0].type", "file_search"),
        ({"tools": [GRIND], "tool_choice": {"type": "function", "name": "sift"}}, "tool_choice.name", "one of"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "sack"}}}}, "text.format.schema", "type"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort", "one of"),
        ({"max_output_tokens": CONTEXT}, "max_output_tokens", "too large"),
        ({"top_logprobs": 2}, "top_logprobs", "not supported"),
        ({"n": 2}, "n", "not supported"),
    ],
)
def test_a_refusal_names_the_field_before_a_stream_starts(server, body, field, words):
    response = server.client.post(RESPONSES, json={"input": "Go", "stream": True} | body)
    assert response.status_code == 400
    error = response.json()["error"]
    assert (error["type"], error["param"], error["code"]) == ("invalid_request_error", field, None)
    assert error["message"].startswith(field) and words in error["message"]
