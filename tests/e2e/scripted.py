"""A tiny model that is made to say what each test needs."""

from checkpoints import write_tiny
from tokenizers import Tokenizer

PROPERTIES = {"grain": {"type": "string"}, "sacks": {"type": "integer"}, "note": {"type": ["string", "null"]}}
TOOLS = [{"type": "function", "function": {"name": "grind", "parameters": {"properties": PROPERTIES}}}]
ARGUMENTS = {"grain": "12", "sacks": 3, "note": None}

UNSEEN = "[This part of the result is not text, and you cannot see it.]"

# Each piece is one token, and a reply uses it once.
THOUGHT = ["<think>", "\nRye it is.\n", "</think>", "\n\nAt once.\n\n"]
XML_CALL = [
    "<tool_call>",
    "\n<function=grind>\n<parameter=grain>\n1",
    "2\n</parameter>\n<parameter=sacks>\n3\n</para",
    "meter>\n<parameter=note>\nNone\n</parameter>\n</function>\n<function=grind>\n</function>\n",
    "</tool_call>",
]
JSON_CALL = ["<tool_call>", '\n{"name": "grind", "arguments": {"sacks"', ": 3}}\n", "</tool_call>"]
LAST = "<|last|>"

# Known as Qwen3.5's by its markers. It shows all that it is given, and is as strict about system messages.
SHOWING_TEMPLATE = """{# <think><tool_call><parameter= #}{{ tools | tojson }}{{ enable_thinking }}{{ reasoning_effort }}
{%- for message in messages %}
{%- if message.role == "system" and not loop.first %}{{ raise_exception("It must be at the beginning") }}{% endif -%}
<|im_start|>{{ message.role }} {{ message.reasoning_content }}|{{ message.tool_call_id }}|
{%- for call in message.tool_calls %}{{ call.id }}{{ call.function | tojson }}{% endfor %}
{{- message.content }}<|im_end|>
{%- endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}"""


def write_scripted(folder, template, pieces=()):
    write_tiny(folder, "llama", vocab_size=544)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([*THOUGHT, *XML_CALL, *JSON_CALL, LAST, *pieces])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return folder


def saying(server, pieces, last=LAST):
    """Settings under which the pieces come in order: each is favoured over the next until it is penalised."""
    tokens = [token for piece in [*pieces, last] for token in server.post("/tokenize", prompt=piece)["tokens"]]
    assert len(tokens) == len(pieces) + 1
    bias = {token: 100 - 8 * place for place, token in enumerate(tokens)}
    return {"logit_bias": bias, "repetition_penalty": 1000, "temperature": 0, "stop_token_ids": tokens[-1:]}


# A reply that depends on every token of its prompt, and so tells whether two requests have the same one.
FINGERPRINT = {"temperature": 1, "seed": 5, "ignore_eos": True, "logit_bias": dict.fromkeys(range(512, 544), -100)}


def chat_fingerprint(server, messages, **body):
    reply = server.chat(messages, max_tokens=24, **FINGERPRINT, **body)
    return reply["usage"]["prompt_tokens"], reply["choices"][0]["message"]["content"]


def past_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
