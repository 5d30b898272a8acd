"""Renders chat templates for the server, in Jinja's sandbox and set up as transformers sets it up.

The server writes one JSON object per line and gets a line back for each. The first gives the templates and the
tokenizer's control tokens and tags, and is answered by `{}`. Each later one is a conversation, and is answered by the
prompt in UTF-8, which is far quicker to read than JSON: the byte FE stands for a line feed, and FF comes at the end and
wherever the template's own text starts a control token. A failure is answered by `{"error": ..., "field": ...}`.

To know those places, every such spelling in the template's source gets a mark before it. The mark is a lone
surrogate, which no valid text holds. So messages reach the template untouched, and however it cuts and joins them,
they cannot come out marked. The exception is a tag such as `</think>` in the assistant's own content, which the model
wrote as a token and which templates look for there.
"""

from __future__ import annotations

import json
import math
import resource
import signal
import sys
from collections.abc import Iterator
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

try:
    from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
    from jinja2.ext import Extension, loopcontrols
    from jinja2.lexer import Token, TokenStream
    from jinja2.parser import Parser
    from jinja2.runtime import Context, Macro
    from jinja2.sandbox import ImmutableSandboxedEnvironment
except ImportError:
    sys.exit(f"headrace: {sys.executable} has no Jinja2, so chat requests will fail; run `pip install jinja2`")

MARK = "\ud800"
END_OF_FINAL_MESSAGE = "\ud801 "  # The space shows whether the template trims the message.
READ_BYTES = 1 << 20
MAX_MEMORY_BYTES = 2 << 30
MAX_PROMPT_CHARACTERS = 64 << 20


class RefusalError(Exception):
    """The request cannot be rendered, and the client can change that."""

    def __init__(self, message: str, field: str = "messages") -> None:
        super().__init__(message)
        self.field = field


class Marker:
    """Marks where a control token starts in trusted text."""

    def __init__(self, controls: list[str], tags: list[str]) -> None:
        self.tags = tags
        self.controls = tuple(filter(None, controls + tags))
        self.first_characters = {control[0] for control in self.controls}
        # A template may build a spelling from pieces, as in `'<|' + role + '|>'`.
        self.beginnings = {control[:end] for control in controls for end in range(2, len(control))}

    def starts_control(self, text: str, at: int) -> bool:
        return text[at] in self.first_characters and (
            text.startswith(self.controls, at) or text[at:] in self.beginnings
        )

    def mark(self, text: str) -> str:
        return "".join(MARK * self.starts_control(text, at) + character for at, character in enumerate(text))

    def mark_assistant_tags(self, messages: list[dict[str, Any]]) -> None:
        for message in messages:
            if message.get("role") == "assistant" and isinstance(message.get("content"), str):
                for tag in self.tags:
                    message["content"] = message["content"].replace(tag, MARK + tag)


class Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's own rules, with short cuts for what a template does to every message of a long conversation."""

    DICT_ATTRIBUTES = frozenset(dir(dict))

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = type(obj), attr
        if key not in self.verdicts:
            self.verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self.verdicts[key]

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict:
            if attribute == "get":
                return obj.get
            if attribute not in self.DICT_ATTRIBUTES:
                return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Jinja adds the loop's variables to each call, for functions that ask for the context. These two never do.
        if kwargs.keys() <= {"_loop_vars"}:
            if type(obj) is BuiltinMethodType:
                return obj(*args)
            if type(obj) is Macro:
                return obj(context.eval_ctx, *args)
        return super().call(context, obj, *args, **kwargs)


class GenerationBlocks(Extension):
    """`{% generation %}` tells trainers which text is the assistant's. For a prompt it is just its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so.

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, keeps the order of keys and escapes no HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def compile_template(source: str, marker: Marker) -> Template:
    class MarkLiterals(Extension):
        def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
            for token in stream:
                yield token._replace(value=marker.mark(token.value)) if token.type in {"data", "string"} else token

    environment = Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationBlocks, MarkLiterals]
    )
    environment.filters["tojson"] = tojson
    environment.globals.update(raise_exception=raise_exception, strftime_now=strftime_now)
    return environment.from_string(source)


def run_template(template: Template, variables: dict[str, Any]) -> str:
    pieces = []
    size = 0
    for piece in template.generate(variables):
        pieces.append(piece)
        size += len(piece)
        if size > MAX_PROMPT_CHARACTERS:
            raise RefusalError(f"the chat template wrote more than {MAX_PROMPT_CHARACTERS} characters")
    return "".join(pieces)


def run_to_final_message(template: Template, variables: dict[str, Any]) -> str:
    """Ends the prompt within the last message, so that the model continues it."""
    if variables["add_generation_prompt"]:
        raise RefusalError("continue_final_message needs add_generation_prompt to be false", "continue_final_message")
    messages = variables["messages"]
    if not messages or not isinstance(messages[-1].get("content"), str):
        raise RefusalError("the final message has no text to continue", "continue_final_message")
    messages[-1]["content"] += END_OF_FINAL_MESSAGE
    prompt, found, rest = run_template(template, variables).partition(END_OF_FINAL_MESSAGE[0])
    if not found:
        raise RefusalError("the chat template leaves the final message out", "continue_final_message")
    return prompt if rest.startswith(" ") else prompt.rstrip()


class Renderer:
    def __init__(self, setup: dict[str, Any]) -> None:
        self.marker = marker = Marker(setup["controls"], setup["tags"])
        self.named_tokens = {role: marker.mark(text) for role, text in setup["named_tokens"].items()}
        self.template = compile_template(setup["template"], marker)
        for_tools = setup["tool_template"]
        self.tool_template = compile_template(for_tools, marker) if for_tools else self.template

    def render(self, request: dict[str, Any]) -> str:
        self.marker.mark_assistant_tags(request["messages"])
        fixed = {name: request[name] for name in ("messages", "tools", "add_generation_prompt")}
        kwargs = request["kwargs"] or {}
        if clashes := sorted(fixed.keys() & kwargs.keys()):
            raise RefusalError(f"{clashes[0]} is a field of the request itself", "chat_template_kwargs")
        variables = {"documents": None, **self.named_tokens, **kwargs, **fixed}
        template = self.template if request["tools"] is None else self.tool_template
        return (run_to_final_message if request["continue"] else run_template)(template, variables)

    def answer(self, line: bytes) -> bytes:
        try:
            return encode_prompt(self.render(json.loads(line)))
        except RefusalError as refusal:
            return encode_error(str(refusal), refusal.field)
        except MemoryError:
            return encode_error(f"the chat template needed more than {MAX_MEMORY_BYTES >> 30} GiB of memory")
        except Exception as error:  # A template is a program, and can fail in any way.
            return encode_error(f"the chat template refused this conversation: {error}")


def encode(answer: object) -> bytes:
    return json.dumps(answer, ensure_ascii=False).encode() + b"\n"


def encode_prompt(marked: str) -> bytes:
    return b"\xff".join(map(str.encode, marked.split(MARK))).replace(b"\n", b"\xfe") + b"\xff\n"


def encode_error(message: str, field: str = "messages") -> bytes:
    return encode({"error": message[:1000].encode(errors="ignore").decode(), "field": field})


def send(line: bytes) -> None:
    sys.stdout.buffer.write(line)
    sys.stdout.buffer.flush()


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # If the server has gone, leave without a traceback.
    inherited, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    if inherited == resource.RLIM_INFINITY or inherited > MAX_MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, ceiling))

    # Once it has freed a block this large, glibc keeps smaller ones, and need not fault them in for each prompt.
    bytes(16 << 20)

    lines = open(sys.stdin.fileno(), "rb", buffering=READ_BYTES)  # noqa: SIM115 - It lasts as long as the process.
    setup = json.loads(lines.readline())
    try:
        renderer = Renderer(setup)
    except TemplateSyntaxError as error:
        send(encode_error(f"line {error.lineno}: {error.message}"))
        return
    send(encode({}))

    for line in lines:
        # The server enforces the time limit. The alarm ends an endless template whose server has gone.
        signal.alarm(math.ceil(setup["seconds"]) + 1)
        send(renderer.answer(line))
        signal.alarm(0)


if __name__ == "__main__":
    main()
