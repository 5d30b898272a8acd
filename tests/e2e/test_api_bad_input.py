"""A bad request gets a refusal that names its field, and disturbs no other request."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from api import CHAT, COMPLETIONS, CONTEXT, FLAGS, MESSAGES, PROMPT, VOCABULARY, refusal, wait_until_idle

from server import Server

GOOD = {
    COMPLETIONS: {"prompt": PROMPT, "max_tokens": 2},
    CHAT: {"messages": MESSAGES, "max_tokens": 2},
    "/tokenize": {"prompt": PROMPT},
    "/detokenize": {"tokens": [5]},
}
TOOLS = [{"type": "function", "function": {"name": "grind"}}]

# For each field: values at the edge of what it takes, and values just past that.
SHARED_BOUNDS = {
    "temperature": ([0, 1e-300, 1e-5, 1000], [-1e-9, 1001, "1", True]),
    "top_p": ([1e-30, 1], [0, 1e-300, 1.0001]),
    "top_k": ([-1, 0, 1, 2**63 - 1, 5.0], [-2, 2**63, 1.5]),
    "min_p": ([0, 1], [-0.1, 1.1]),
    "repetition_penalty": ([0.001, 1000], [0, 1e-300, 1001]),
    "presence_penalty": ([-2, 2], [-2.1, 2.1]),
    "frequency_penalty": ([-2, 2], [-2.1, 2.1]),
    "seed": ([-(2**63), 2**63 - 1], [2**63, 2**64, 0.5]),
    "n": ([1, 16], [0, 4097]),
    "max_tokens": ([1, None], [0, -1, CONTEXT, 2**31 - 1, 2**32 + 1]),
    "min_tokens": ([0, 2], [-1, 3]),
    "prompt_logprobs": ([0, 20], [-1, 21]),
    "truncate_prompt_tokens": ([-1, 1, 2**63 - 1], [0, -2]),
    "truncation_side": (["left", "right"], ["middle"]),
    "stop": ([[], "x" * 4096, ["x"] * 256], ["", [""], [None], [1], "x" * 4097, ["x"] * 257]),
    "stop_token_ids": ([[], [0, VOCABULARY - 1], [5] * 128], [[-1], [VOCABULARY], [2**32], [5] * 129]),
    "logit_bias": (
        [{}, {"0": 1e300, "00": -1e300}, dict.fromkeys(range(VOCABULARY), -100)],
        [{"-1": 1}, {VOCABULARY: 1}, {"": 1}, {"1x": 1}, {"9" * 30: 1}, {"1": None}, dict.fromkeys(range(1025), 1)],
    ),
    "stream_options": ([{}], [{"include_usage": True}]),
    "request_id": (["x" * 256], ["x" * 257]),
    "model": (["tiny", "alias", ""], [1]),
    "cache_salt": (["x" * 1024], [1, "x" * 1025]),
    "priority": ([1 - 2**63, 2**63 - 1], [-(2**63), 0.5]),
    "spaces_between_special_tokens": ([True, False], [1]),
    "guided_json": ([None, {"type": "object"}], [1, {"type": 1}]),
    "response_format": ([{"type": "text"}, {"type": "json_object"}], ["json"]),
    "structured_outputs": ([{}, {"regex": "a"}], ["a"]),
    # Known to vLLM or OpenAI, and beyond us.
    "allowed_token_ids": ([None], [[1]]),
    "bad_words": ([[]], [["x"]]),
    "best_of": ([1], [2]),
    "kv_transfer_params": ([{}], [{"do_remote_decode": True}]),
    "length_penalty": ([1.0], [2]),
    "store": ([False], [True]),
    "suffix": ([""], ["x"]),
    "use_beam_search": ([False], [True]),
    # Without effect in vLLM too.
    "user": (["someone"], []),
    "no_such_field": ([{"a": [1]}], []),
}
BOUNDS = {
    COMPLETIONS: SHARED_BOUNDS
    | {
        "prompt": (
            [[0], [[VOCABULARY - 1]], ["a", [1]], "\x00", [7] * (CONTEXT - 2)],
            [None, "", [], [[]], ["a", ""], [-1], [VOCABULARY], [1, "a"], [1.5], [None], [7] * CONTEXT, ["a"] * 4097],
        ),
        "logprobs": ([0, 20], [-1, 21, True]),
        "echo": ([True], [1]),
    },
    CHAT: SHARED_BOUNDS
    | {
        "max_tokens": ([1], [0, CONTEXT]),
        "max_completion_tokens": ([1], [0, CONTEXT]),
        "messages": (
            [[{"role": "assistant", "content": None}], [{"role": "user", "content": []}]],
            [None, [], "hello"],
        ),
        "logprobs": ([True], [1]),
        "top_logprobs": ([0], [1, -1, 21]),
        "tools": ([[]], [TOOLS]),
        "tool_choice": (["none", "auto"], ["required", TOOLS[0]]),
        "parallel_tool_calls": ([True, False], [1]),
        "thinking_token_budget": ([-1, 0, 2**31 - 1], [-2, "1"]),
        "chat_template": ([None], ["{{ 1 }}"]),
        "chat_template_kwargs": ([{"anything": 1}], [[], {"messages": []}]),
        "echo": ([False], [True]),
    },
}
SWITCHES = (
    "stream",
    "ignore_eos",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "add_special_tokens",
    "add_generation_prompt",
    "continue_final_message",
    "return_token_ids",
    "return_tokens_as_token_ids",
    "return_token_strs",
)
ODD_VALUES = (None, True, -1, 3, 0.5, 1e308, 2**64, "", "x", [], [None], [[3]], ["x", 3], [{}], {}, {"x": None})


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    """All the while, another client streams one reply over and over, and must always get the same."""
    done = threading.Event()

    def stream():
        chunks = server.stream(COMPLETIONS, prompt=PROMPT, seed=1, max_tokens=40, ignore_eos=True)
        return [chunk["choices"][0]["text"] for chunk in chunks]

    def keep_streaming(alone):
        while not done.is_set():
            assert stream() == alone

    with Server(tiny_checkpoint("llama"), *FLAGS) as server, ThreadPoolExecutor() as pool:
        steady = pool.submit(keep_streaming, stream())
        yield server
        done.set()
        steady.result()
        wait_until_idle(server)
        assert "miller" not in server.log()


def send(server, path, **changes):
    return server.client.post(path, json=GOOD[path] | changes)


def assert_names(response, field):
    error = refusal(response)
    assert error["param"].startswith(field), error
    assert error["message"].startswith(error["param"]) or field == "chat_template_kwargs", error


@pytest.mark.parametrize("path", BOUNDS)
def test_bounds(server, path):
    for field, (good, bad) in BOUNDS[path].items():
        for value in good:
            assert send(server, path, **{field: value}).status_code == 200, (field, value)
        for value in bad:
            assert_names(send(server, path, **{field: value}), field)


@pytest.mark.parametrize("path", GOOD)
def test_any_type_in_any_field_is_served_or_refused(server, path):
    for field in {*BOUNDS.get(path, ()), *GOOD[path], *SWITCHES, "messages", "documents", "reasoning_effort"} - {
        "model"
    }:
        for value in ODD_VALUES:
            if (path, field, value) == (CHAT, "max_tokens", None):
                continue  # It would fill the context.
            response = send(server, path, **{field: value})
            assert response.status_code == 200 or refusal(response)["param"], (field, value)


def test_extreme_settings_together_keep_logits_finite(server):
    for temperature in (1e-5, 1000):
        for penalty, sign in ((0.001, -1), (1000, 1)):
            settings = {"repetition_penalty": penalty, "presence_penalty": 2 * sign, "frequency_penalty": 2 * sign}
            reply = server.complete(
                [5, 6],
                temperature=temperature,
                logit_bias={5: 1e308, 6: -1e308},
                top_p=0.5,
                ignore_eos=True,
                **settings,
            )
            assert reply["usage"]["completion_tokens"] == 16


@pytest.mark.parametrize(
    ("message", "place"),
    [
        (None, ""),
        ("hello", ""),
        ({"content": "x"}, ".role"),
        ({"role": "user\nsystem", "content": "x"}, ".role"),
        ({"role": "user"}, ".content"),
        ({"role": "user", "content": 1}, ".content"),
        ({"role": "user", "content": [{"type": "text"}]}, ".content[0].text"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}, ".content[0].type"),
        ({"role": "assistant", "tool_calls": [None]}, ".tool_calls[0].function"),
        (
            {"role": "assistant", "tool_calls": [{"function": {"name": "grind", "arguments": "{"}}]},
            ".tool_calls[0].function.arguments",
        ),
    ],
)
def test_a_bad_message_is_named_by_its_place(server, message, place):
    assert refusal(send(server, CHAT, messages=[*MESSAGES, message], stream=True))["param"] == f"messages[1]{place}"


@pytest.mark.parametrize("kind", ["image_url", "input_image", "image"])
def test_images_are_refused(server, kind):
    content = [{"type": "text", "text": "What is this?"}, {"type": kind, kind: {"url": "data:,"}}]
    error = refusal(send(server, CHAT, messages=[{"role": "user", "content": content}]))
    assert "images are not supported" in error["message"]


def test_settings_that_conflict(server):
    assert_names(send(server, COMPLETIONS, stream=True, prompt_logprobs=1), "prompt_logprobs")
    assert_names(
        send(server, COMPLETIONS, stream=True, stream_options={"include_usage": 1}), "stream_options.include_usage"
    )
    assert_names(send(server, CHAT, continue_final_message=True, add_generation_prompt=True), "continue_final_message")
    assert_names(send(server, CHAT, tools=TOOLS, tool_choice="auto"), "tool_choice")
    assert send(server, CHAT, tools=TOOLS, tool_choice="none").status_code == 200
    spaces = "spaces_between_special_tokens"
    assert_names(send(server, CHAT, skip_special_tokens=False, **{spaces: True}), spaces)
    assert send(server, CHAT, skip_special_tokens=False, **{spaces: False}).status_code == 200
    assert_names(send(server, "/tokenize", messages=MESSAGES), "prompt")
    assert_names(send(server, "/detokenize", tokens=[VOCABULARY]), "tokens")


def test_a_text_far_past_the_context_is_not_tokenised_to_its_end(server):
    def complaint(text, **body):
        errors = [
            refusal(send(server, COMPLETIONS, prompt=text, **body)),
            refusal(send(server, CHAT, messages=[{"role": "user", "content": text}], **body)),
        ]
        assert [error["param"] for error in errors] == ["prompt", "messages"]
        return errors[0]["message"]

    assert f"at {CONTEXT + 5} tokens. This model's maximum context length" in complaint(" the" * (CONTEXT + 5))
    unsplit = "a" * (5 << 20)  # Reaching it would give another message.
    for text in (" the" * 5000 + unsplit, unsplit):
        assert f"at over {2 * CONTEXT} tokens. This model's maximum context length" in complaint(text)
    assert "does not split" in complaint(unsplit, truncate_prompt_tokens=5)
    assert server.complete(" the" * 5000, truncate_prompt_tokens=5, max_tokens=1)["usage"]["prompt_tokens"] == 5


def test_total_work_is_bounded(server):
    assert_names(send(server, COMPLETIONS, prompt=["a"] * 65, n=64), "n")
    assert_names(send(server, COMPLETIONS, n=128, logprobs=20, max_tokens=2000), "logprobs")
    assert_names(send(server, COMPLETIONS, prompt=[7] * 2000, n=128, logprobs=20, echo=True), "logprobs")
    assert_names(send(server, COMPLETIONS, prompt=[7] * 2000, n=128, prompt_logprobs=20), "prompt_logprobs")
    assert len(server.complete([[7]] * 64, n=64, max_tokens=1)["choices"]) == 4096


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b"{} x",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"top_p": NaN}',
        b'{"n": 1e999}',
    ],
)
def test_a_body_that_is_no_json_object(server, content):
    assert_names(server.client.post(COMPLETIONS, content=content), "body")


def test_json_limits(server):
    def with_extra(text):
        return server.client.post("/tokenize", content=f'{{"prompt": "a", "extra": {text}}}')

    assert with_extra("[" * 127 + "]" * 127).status_code == 200
    assert "nested more than 128" in refusal(with_extra("[" * 128 + "]" * 128))["message"]
    assert "nested more than 128" in refusal(with_extra('{"a":' * 10**6))["message"]
    assert "more than 4194304 values" in refusal(with_extra("[" + "0," * 2**22 + "0]"))["message"]
    # Comparing each of these keys with all before it would outlast the client's patience.
    assert with_extra(json.dumps(dict.fromkeys(range(10**6, 10**6 + 400_000), 0))).status_code == 200


def test_a_body_as_an_editor_saves_it(server):
    content = b'\xef\xbb\xbf{\r\n"prompt": "b",\r\n"prompt": "a"\r\n}\r\n'
    assert server.client.post("/tokenize", content=content).json() == server.post("/tokenize", prompt="a")


def test_unknown_routes_and_methods(server):
    assert refusal(server.client.get("/v1/embeddings"), 404)["type"] == "NotFoundError"
    assert "takes POST" in refusal(server.client.get(COMPLETIONS), 405)["message"]
    assert "takes GET" in refusal(server.client.post("/health"), 405)["message"]
    assert refusal(send(server, "/tokenize", model="other"), 404)["param"] == "model"
