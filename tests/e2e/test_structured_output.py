"""A random model's output has the form that the request asks for, or a 400 says why it cannot."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from api import CHAT, COMPLETIONS, END, FLAGS, MESSAGES, PROMPT, refusal, wait_until, wait_until_idle
from schemas import BOUNDED, check, items, record, text

from server import Server


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    with Server(tiny_checkpoint("llama"), *FLAGS) as server:
        yield server


def json_schema(schema, **fields):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, **fields}}}


def structured(**members):
    return {"structured_outputs": members}


def outputs(server, **body):
    """The texts of several completions, which must all have come to their end."""
    choices = server.complete(PROMPT, **{"n": 12, "seed": 1, "max_tokens": 1500} | body)["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["text"] for choice in choices]


def favouring(server, characters, bias=5):
    return {"logit_bias": {server.post("/tokenize", prompt=one)["tokens"][0]: bias for one in characters}}


@pytest.mark.parametrize("name", BOUNDED)
def test_bounded_schemas(server, name):
    for output in outputs(server, **json_schema(BOUNDED[name])):
        check(output, BOUNDED[name])
        assert not re.search("[\n\t]", output)
    (choice,) = server.chat(MESSAGES, **json_schema(BOUNDED[name]))["choices"]
    check(choice["message"]["content"], BOUNDED[name])


def test_schemas_without_bounds(server):
    tree = record(name={"type": "string"}, size={"type": "number"}, children=items({"$ref": "#"}, 1))
    open_ended = record(a={"type": "integer"}, ab={"type": "null"}) | {"additionalProperties": {"type": "boolean"}}
    formats = {"anyOf": [{"type": "string", "format": name} for name in ("date", "duration", "email", "time", "uri")]}
    for schema in (tree, open_ended, formats, {"type": "string", "pattern": "a"}, {}):
        bias = favouring(server, "\\uab@:,")["logit_bias"] | favouring(server, '"]}', 7)["logit_bias"]
        for output in outputs(server, **structured(json=json.dumps(schema)), logit_bias=bias):
            check(output, schema)
    for output in outputs(server, response_format={"type": "json_object"}, **favouring(server, '"]}')):
        check(output, {"type": "object"})


def test_a_string_can_have_all_of_its_length_in_any_characters(server):
    for favoured in ("", "\\n", "🌊"):
        settings = favouring(server, favoured)
        settings["logit_bias"] |= favouring(server, '"', -9)["logit_bias"]
        assert {len(check(output, text(20))) for output in outputs(server, guided_json=text(20), **settings)} == {20}


def test_other_notations(server):
    for body, pattern in (
        (structured(regex=r"\d{3}-(é|🌊)"), r"\d{3}-(é|🌊)"),
        ({"guided_regex": "a|b"}, "a|b"),
        (structured(choice=['say "no"', "a\\b\n"]), r'say "no"|a\\b\n'),
        (structured(grammar='root ::= "(" root ")" | "x" | "y" | "z"'), r"\(*[xyz]\)*"),
        (structured(grammar='start: WORD "!"\nWORD: /[a-c]{2}/'), "[a-c]{2}!"),
        (structured(json={"const": {"a": [1, 2]}}, disable_any_whitespace=True), r'\{"a":\[1,2\]\}'),
        (structured(json={"const": [1, 2]}, whitespace_pattern="\n{2}"), r"\[1,\n\n2\]"),
        (structured(json={"const": [1, 2]}, whitespace_pattern=r"\s{4}[\s]{4}"), r"\[1,[ \t\n\r]{8}2\]"),
    ):
        for output in outputs(server, **body):
            assert re.fullmatch(pattern, output), body


@pytest.mark.parametrize(
    "pattern",
    [
        "(ab+)?c",
        "(ab+|c){2,}d",
        "(a+b)?c{1,}d",
        r"[^a]{130}",
        r"(a{130,}|b{0,130}c)?d",
        r"\S\D\W.",
        "{a}]é{,2}?",
        r'(a"|b(\nc)?)',
        r"(?:|a)[\w\]-]\x41",
    ],
)
def test_patterns_mean_what_they_do_elsewhere(server, pattern):
    for output in outputs(server, guided_json={"pattern": f"^{pattern}$"}, **favouring(server, '"\\cd', 2)):
        assert re.fullmatch(pattern, json.loads(output), re.ASCII)


@pytest.mark.parametrize(
    ("schema", "lengths"),
    [
        (text(4, 3) | {"pattern": "^[a-z][a-z0-9]*$"}, {3, 4}),
        (text(9, 4) | {"pattern": "^(ab|cd)x{1,3}$"}, {4, 5}),
        (text(3, 1) | {"pattern": "^(a|bcd)$|^ef$"}, {1, 2, 3}),
        ({"format": "uuid", "pattern": "^0{8}(-0000){3}-[0-9a-f]{12}$"}, {36}),
    ],
)
def test_a_pattern_beside_a_length_or_a_format(server, schema, lengths):
    found = set()
    for bias in (-100, 100):
        for output in outputs(server, guided_json=schema, temperature=10, **favouring(server, '"', bias)):
            found.add(len(check(output, schema)))
    assert found == lengths


def test_spellings_of_other_schema_writers(server):
    draft_4 = {"type": "integer", "minimum": 1, "exclusiveMinimum": True, "maximum": 3, "exclusiveMaximum": False}
    nulls = {"const": None, "enum": None, "anyOf": None, "$ref": None, "required": None}
    generic = {"$ref": "#/$defs/Box%3Ca%3E", "$defs": {"Box<a>": {"const": 1}}}
    undefined = {"anyOf": [{"not": {}}, {"type": "null"}]}
    for schema, values in ((draft_4, {"2", "3"}), (nulls, {"null"}), (generic, {"1"}), (undefined, {"null"})):
        assert set(outputs(server, guided_json=schema)) == values


def test_structural_tags(server):
    older = {"structures": [{"begin": "<a>", "schema": text(3), "end": "</a>"}], "triggers": ["<"]}
    tag = {"type": "tag", "begin": "<a>", "content": {"type": "json_schema", "json_schema": text(3)}, "end": "</a>"}
    bias = {"logit_bias": favouring(server, "<", 9)["logit_bias"] | {END: 7}}
    for body in (
        structured(structural_tag=json.dumps(older)),
        {"response_format": {"type": "structural_tag", "format": tag}},
    ):
        found = [value for output in outputs(server, **body, **bias) for value in re.findall("<a>(.*?)</a>", output)]
        assert found
        for value in found:
            check(value, text(3))


DOUBLING = {"allOf": [{"anyOf": [{"minimum": count}, {"maximum": -count}]} for count in range(40)]}
UNENFORCEABLE = [
    ({"not": {"type": "null"}}, "`not`"),
    (items({}, 3) | {"uniqueItems": True}, "`uniqueItems`"),
    (record(a={"patternProperties": {"a": {}}, "type": "object"}), "`patternProperties`"),
    ({"type": "number", "multipleOf": 0.1}, "`multipleOf`"),
    (text(5) | {"pattern": "a"}, "`maxLength` beside"),
    (text(5) | {"pattern": "^(ab)+$"}, "`maxLength` beside"),
    (text(99) | {"format": "uri"}, "`maxLength` beside"),
    ({"pattern": "^(?=a)b$"}, "lookaround"),
    ({"pattern": r"^\p{L}+$"}, "escape"),
    ({"pattern": r'^(\\|")a$'}, "a quote"),
    ({"pattern": "(^a|b)"}, "anchor"),
    *(({"pattern": pattern}, "syntax") for pattern in ("(a", "a)", "[a", "a**", "a{3,2}", "a\\")),
    ({"pattern": "(" * 9999}, "nested"),
    ({"$ref": "#/$defs/missing"}, "`$ref`"),
    ({"$ref": "other.json"}, "`$ref`"),
    ({"type": "string", "format": "regex"}, "`format`"),
    ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, "`oneOf`"),
]
INVALID = [
    ({"type": "str"}, "`type`"),
    ({"required": "a"}, "`required`"),
    (record(a=1), "must be an object or a boolean"),
    ({"minLength": -1}, "`minLength`"),
    ({"$ref": "#"}, "refers to itself"),
    (record(again={"$ref": "#"}), "no value"),
    ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "no value"),
    ({"pattern": "[z-a]"}, "cannot be compiled"),
    (DOUBLING, "too many"),
]


def test_a_keyword_is_enforced_or_refused(server):
    for schema, words in UNENFORCEABLE + INVALID:
        for _ in range(2):
            error = refusal(server.client.post(CHAT, json={"messages": MESSAGES, "stream": True} | json_schema(schema)))
            assert error["param"] == "response_format.json_schema.schema"
            assert words in error["message"]
    for schema, _ in UNENFORCEABLE:
        server.chat(MESSAGES, max_tokens=2, **json_schema(schema, strict=False))


def test_other_refusals(server):
    for body, field in (
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}},
            "response_format.json_schema.name",
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
            "response_format.json_schema.schema",
        ),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        (structured(regex="a", choice=["a"]), "structured_outputs.choice"),
        (structured(regex="(a"), "structured_outputs.regex"),
        (structured(regex="a", whitespace_pattern=" "), "structured_outputs.whitespace_pattern"),
        (structured(regexp="a"), "structured_outputs.regexp"),
        (structured(choice=[]), "structured_outputs.choice"),
        (structured(grammar="root ::= missing"), "structured_outputs.grammar"),
        (structured(grammar="root ::= root"), "structured_outputs.grammar"),
        (structured(grammar=f"root ::= {'(' * 100000}"), "structured_outputs.grammar"),
        (structured(json="{"), "structured_outputs.json"),
        (structured(structural_tag="{}"), "structured_outputs.structural_tag"),
        (structured(regex="a") | {"min_tokens": 2}, "min_tokens"),
        ({"thinking_token_budget": 5}, "thinking_token_budget"),
    ):
        error = refusal(server.client.post(COMPLETIONS, json={"prompt": PROMPT} | body))
        assert error["param"] == field
        assert ".cc" not in error["message"]


def test_a_dead_end_fails_only_its_request(server):
    body = {"prompt": PROMPT} | structured(grammar='root ::= "a" loop\nloop ::= loop')
    assert "dead end" in refusal(server.client.post(COMPLETIONS, json=body))["message"]
    wait_until_idle(server)
    assert set(outputs(server, guided_choice=["a"])) == {"a"}


def test_slow_grammars_hold_up_no_other_request(tiny_checkpoint):
    def workers():
        return [child for child in psutil.Process(server.process.pid).children() if "grammar" in child.name()]

    with Server(tiny_checkpoint("llama"), *FLAGS) as server, ThreadPoolExecutor() as pool:
        outputs(server, guided_choice=["known"])
        (worker,) = workers()
        worker.suspend()
        slow = pool.submit(server.client.post, CHAT, json={"messages": MESSAGES, "guided_choice": ["new"]})
        wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
        for _ in range(5):
            assert server.chat(MESSAGES, guided_choice=["known"])["choices"][0]["message"]["content"] == "known"
        assert not slow.done()
        worker.kill()
        slow.result()
        assert set(outputs(server, guided_choice=["new"])) == {"new"}
