"""Schemas whose values are all short, so that even a random model comes to the end of one, and an outside validator."""

import json

from jsonschema import Draft202012Validator


def record(optional=(), **properties):
    return {"type": "object", "properties": properties, "required": [key for key in properties if key not in optional]}


def text(most, least=0):
    return {"type": "string", "minLength": least, "maxLength": most}


def items(schema, most, least=0):
    return {"type": "array", "items": schema, "minItems": least, "maxItems": most}


def between(low, high, kind="integer"):
    return {"type": kind, "minimum": low, "maximum": high}


BOUNDED = {
    "strings": record(short=text(1), exact=text(3, 3), longer=text(12, 2), empty=text(0), optional=["empty"]),
    "numbers": record(
        small=between(-7, 12),
        large=between(2**62, 2**62 + 3),
        share={"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.25},
        signed=between(-1.5, 2.25, "number"),
        step=between(-20, 20) | {"multipleOf": 7},
    ),
    "constants": record(
        word={"enum": ["12", "true", 'a "b" \\ &amp;', "é\n🌊", "<tool_call><|sep|>", ""]},
        mixed={"enum": ["auto", 1, 2.5, None, False, [1, "a"], {"k": None}]},
        typed={"type": "string", "minLength": 2, "enum": ["a", "bc", 3]},
        shared={"enum": [1, 2, {"a": 1, "b": 2}], "allOf": [{"enum": [{"b": 2, "a": 1}, 2, 3]}]},
        title={"const": "a member that is named like an annotation"},
    ),
    "unions": record(
        note={"anyOf": [text(5), {"type": "null"}]},
        either={"type": ["string", "integer"], "maxLength": 3, "minimum": 5, "maximum": 9},
        flag={"type": "boolean"},
        pet={"oneOf": [record(kind={"const": "cat"}, lives=between(1, 9)), record(kind={"const": "dog"})]},
        optional=["flag"],
    ),
    "lists": record(
        tags=items(text(2), 3, 1),
        pair={"prefixItems": [{"type": "null"}, between(0, 1)], "items": False, "minItems": 1},
        table={"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": between(0, 3), "maxProperties": 2},
    ),
    "references": record(
        digits={"$ref": "#/$defs/digits"},
        both={"allOf": [{"$ref": "#/$defs/point"}, record(x={"maximum": 2}, y={"type": "null"})]},
        never={"$ref": "#/$defs/endless"},
        optional=["never"],
    )
    | {
        "$defs": {
            "digits": {"type": "string", "pattern": "^[0-9]{1,3}$|^x.{2}$"},
            "point": record(x=between(0, 99)),
            "endless": record(again={"$ref": "#/$defs/endless"}),
        }
    },
    "formats": record(**{name: {"type": "string", "format": name} for name in ("date-time", "ipv4", "ipv6", "uuid")}),
    "nothing": record(),
}


def check(document, schema):
    """The value of JSON text, which must be valid. So must its strings be: half of a surrogate pair is not."""
    value = json.loads(document)
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(value)
    return value
