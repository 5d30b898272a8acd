"""The Messages API, through Anthropic's SDK with its validation on, and with requests shaped like Claude Code's."""

import json
import re

import anthropic
import pytest
from api import CONTEXT, FLAGS, connect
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

MESSAGES = "/v1/messages"
GRIND = {"name": "grind", "input_schema": {"properties": PROPERTIES}}
USER = {"role": "user", "content": "Grind it."}
THINKING = {"type": "adaptive"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(write_scripted(tmp_path_factory.mktemp("scripted"), SHOWING_TEMPLATE), *FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    settings = {"api_key": "none", "max_retries": 0, "timeout": 120, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=server.url, **settings) as client:
        yield client


def ask(client, stream, **request):
    request = {"model": "tiny", "messages": [USER], "max_tokens": 32000} | request
    if not stream:
        return client.messages.create(**request)
    with client.messages.stream(**request) as events:
        return events.get_final_message()


def prompt_tokens(usage):
    return usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop(server, client, stream):
    history = [USER]

    def turn(pieces):
        request = {"messages": history, "tools": [GRIND], "thinking": THINKING}
        reply = ask(client, stream, **request, extra_body=saying(server, pieces))
        counted = client.messages.count_tokens(model="tiny", **request).input_tokens
        assert (prompt_tokens(reply.usage.to_dict()), reply.usage.output_tokens) == (counted, len(pieces) + 1)
        calls = [block for block in reply.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "done"} for call in calls]
        history.extend([{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}])
        return reply

    first = turn(THOUGHT + XML_CALL)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Rye it is.", "At once.", "tool_use")
    assert thinking.signature
    assert [(call.name, call.input) for call in calls] == [("grind", ARGUMENTS), ("grind", {})]
    second = turn(XML_CALL)
    assert len({call.id for call in [*calls, *second.content]}) == 4
    third = turn(THOUGHT)
    assert ([block.type for block in third.content], third.stop_reason) == (["thinking", "text"], "end_turn")


def test_the_order_of_events(server, client):
    request = {"messages": [USER], "max_tokens": 99, "thinking": THINKING, "extra_body": saying(server, THOUGHT)}
    events = client.messages.create(model="tiny", stream=True, **request)
    assert [event.delta.type if event.type == "content_block_delta" else event.type for event in events] == [
        "message_start",
        *("content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_cut_leaks_no_markup(server, client, stream):
    pieces = THOUGHT + XML_CALL
    request = {"tools": [GRIND], "thinking": THINKING, "extra_body": saying(server, pieces)}
    for length in range(1, len(pieces) + 1):
        reply = ask(client, stream, max_tokens=length, **request)
        assert reply.stop_reason == "max_tokens"
        assert "<" not in json.dumps(reply.to_dict())
    reply = ask(client, stream, stop_sequences=["once"], **request)
    assert (reply.content[-1].text.strip(), reply.stop_reason, reply.stop_sequence) == ("At", "stop_sequence", "once")


def test_the_prompt_is_that_of_chat_completions(server):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    blocks = [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        text("On it."),
        {"type": "tool_use", "id": "a", "name": "grind", "input": {"sacks": 3}},
        {"type": "tool_use", "id": "b", "name": "grind", "input": {}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "sift"}]},
        {"type": "tool_result", "tool_use_id": "b", "content": [text("jammed"), {"type": "image"}], "is_error": True},
        text("Go on."),
    ]
    turns = [("user", "Grind it."), ("assistant", blocks), ("user", results), ("system", [text("Hurry.")])]
    reply = server.post(
        f"{MESSAGES}?beta=true",
        system=[text("x-anthropic-billing-header: cch=1;"), text("Be brief."), text("Be safe.")],
        messages=[{"role": role, "content": content} for role, content in turns],
        tools=[GRIND | {"defer_loading": True}],
        thinking=THINKING,
        output_config={"effort": "low"},
        context_management={"edits": []},
        metadata={"user_id": "a"},
        max_tokens=24,
        **FINGERPRINT,
    )

    calls = [past_call("a", "grind", {"sacks": 3}), past_call("b", "grind", {})]
    messages = [
        {"role": "system", "content": "Be brief.\n\nBe safe."},
        USER,
        {"role": "assistant", "reasoning": "Hm.", "content": "On it.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "sift"},
        {"role": "tool", "tool_call_id": "b", "content": f"Error: jammed\n{UNSEEN}"},
        {"role": "user", "content": "Go on."},
        {"role": "user", "content": "Hurry."},
    ]
    expected = chat_fingerprint(server, messages, tools=TOOLS, reasoning_effort="low")
    assert (prompt_tokens(reply["usage"]), reply["content"][0]["text"]) == expected


def test_a_last_assistant_message_is_continued(server):
    messages = [USER, {"role": "assistant", "content": "I will"}]
    reply = server.post(MESSAGES, messages=messages, max_tokens=24, **FINGERPRINT)
    expected = chat_fingerprint(server, messages, continue_final_message=True, reasoning_effort="none")
    assert (prompt_tokens(reply["usage"]), reply["content"][0]["text"]) == expected


def test_formats_and_forced_calls_hold(client):
    schema = {"properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
    schema["type"] = "object"
    reply = ask(client, True, output_config={"format": {"type": "json_schema", "schema": schema}})
    assert json.loads(reply.content[0].text)["on"] in (True, False)
    gate = {"name": "gate", "input_schema": schema}
    for tools, choice in (
        ([GRIND, gate], {"type": "tool", "name": "gate"}),
        ([gate], {"type": "any", "disable_parallel_tool_use": True}),
    ):
        (call,) = ask(client, True, tools=tools, tool_choice=choice).content
        assert (call.name, list(call.input)) == ("gate", ["on"])


def test_max_tokens_shrinks_to_fit(client):
    messages = [{"role": "user", "content": "~" * (CONTEXT - 100)}]
    reply = ask(client, False, messages=messages, extra_body={"ignore_eos": True})
    assert (prompt_tokens(reply.usage.to_dict()) + reply.usage.output_tokens, reply.stop_reason) == (
        CONTEXT,
        "max_tokens",
    )


@pytest.mark.parametrize("length", [CONTEXT, CONTEXT * 4])
def test_an_overflow_has_anthropics_words(client, length):
    messages = [{"role": "user", "content": "~" * length}]
    with pytest.raises(anthropic.BadRequestError) as caught:
        ask(client, True, messages=messages)
    message = caught.value.body["error"]["message"]
    tokens, most = map(int, re.fullmatch(r"prompt is too long: (\d+) tokens > (\d+) maximum", message).groups())
    counted = client.messages.count_tokens(model="tiny", messages=messages).input_tokens
    assert (tokens, most) == (min(counted, 2 * CONTEXT + 1), CONTEXT - 1)


@pytest.mark.parametrize(
    ("body", "start"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"messages": []}, "messages must not be empty"),
        ({"messages": [USER | {"role": "tool"}]}, "messages[0].role must"),
        ({"messages": [USER | {"content": [{"type": "image"}]}]}, "messages[0].content[0].type is image, but images"),
        (
            {"system": "a", "messages": [USER | {"content": [{"type": "tool_result", "tool_use_id": "a"}]}]},
            "messages[0].content[0] ",
        ),
        ({"tools": [GRIND, GRIND]}, "tools[1].name is an earlier"),
        ({"tools": [{"name": "grind"}]}, "tools[0].input_schema is required"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tool_choice": {"type": "any"}}, "tool_choice needs tools"),
        ({"thinking": {"type": "enabled", "budget_tokens": "many"}}, "thinking.budget_tokens must"),
        ({"output_config": {"effort": "some"}}, "output_config.effort must"),
        ({"stop_sequences": [""]}, "stop_sequences must"),
    ],
)
def test_a_refusal_names_the_field_before_a_stream_starts(server, body, start):
    response = server.client.post(MESSAGES, json={"messages": [USER], "max_tokens": 1, "stream": True} | body)
    assert response.status_code == 400
    error = anthropic.types.ErrorResponse.model_validate(response.json()).error
    assert error.type == "invalid_request_error" and error.message.startswith(start)


def test_other_errors_have_the_same_form(server, client):
    with pytest.raises(anthropic.NotFoundError) as caught:
        ask(client, False, model="other")
    assert caught.value.body["error"]["type"] == "not_found_error"
    with connect(server) as connection:
        connection.sendall(f"POST {MESSAGES} HTTP/1.1\r\nContent-Length: {1 << 30}\r\n\r\n".encode())
        assert b'"request_too_large"' in connection.makefile("rb").read()


def test_a_template_that_takes_one_system_message_gets_later_ones_from_the_user(tiny_checkpoint, shared_dir):
    hurry = {"role": "system", "content": "Hurry."}
    for family, role in (("qwen3", "system"), ("qwen3.5", "user")):
        template = shared_dir / "tokenizers" / family / "chat_template.jinja"
        with Server(tiny_checkpoint("llama"), *FLAGS, "--chat-template", template) as server:
            counted = server.post(f"{MESSAGES}/count_tokens", messages=[USER, hurry])["input_tokens"]
            expected = server.post("/tokenize", messages=[USER, hurry | {"role": role}], reasoning_effort="none")
            assert counted == expected["count"]
