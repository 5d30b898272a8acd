"""The requests of the soak, and what is compared of their answers."""

import json
import random
from dataclasses import dataclass

from checkpoints import CORPUS

SECRET = "Confidential"  # In every text prompt, and never in the log.
WORDS = CORPUS.split()
SCHEMA = {
    "type": "object",
    "properties": {"open": {"type": "boolean"}, "gate": {"enum": ["north", "south"]}},
    "required": ["open", "gate"],
    "additionalProperties": False,
}
RULES = [{"json": SCHEMA}, {"regex": "[a-f]{3}-[0-9]{2,9}"}, {"choice": ["wheat", "barley", "rye"]}]


@dataclass
class Case:
    path: str
    body: dict
    expected: object = None


class CaseMaker:
    """Prompts share a few openings. Many end near the edge of a page, so that decoding needs a page that is taken."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.openings = [self._tokens(length) for length in (0, 20, 45, 55, 110)]
        self.systems = [f"{SECRET} {self._words(count)}" for count in (2, 8, 20)]

    def make(self):
        completions = {self._ids: 10, self._repeats: 6, self._long: 1, self._scored: 2, self._text: 4, self._ruled: 4}
        weights = completions | {self._chat: 6, self._responses: 4, self._messages: 4}
        return self.chance.choices(list(weights), weights.values())[0]()

    def _tokens(self, count):
        return [self.chance.randrange(3, 512) for _ in range(count)]

    def _words(self, count):
        return " ".join(self.chance.choices(WORDS, k=count))

    def _prompt(self):
        return self.chance.choice(self.openings) + self._tokens(self.chance.randint(1, 12))

    def _turns(self):
        turns = [("user", "Hello"), ("assistant", "one, two")] * self.chance.randint(0, 1)
        return [{"role": role, "content": text} for role, text in [*turns, ("user", self._words(2))]]

    def _sampling(self):
        extras = [{"temperature": 0}, {"top_k": 20}, {"top_p": 0.8}, {"repetition_penalty": 1.3}, {"n": 2}, {}]
        drawing = {"seed": self.chance.randrange(1000), "max_tokens": self.chance.randint(1, 12)}
        return drawing | self.chance.choice(extras) | {"return_token_ids": True}

    def _completion(self, **body):
        return Case("/v1/completions", self._sampling() | body)

    def _ids(self):
        return self._completion(prompt=self._prompt(), logprobs=self.chance.choice([None, 0, 2]))

    def _repeats(self):
        """Few tokens can be drawn, so drafts from repeated text are often right."""
        tokens = self._tokens(self.chance.randint(1, 2))
        bias = dict.fromkeys(tokens, 100)
        return self._completion(prompt=self._prompt() + tokens * 4, logit_bias=bias, max_tokens=16, logprobs=0)

    def _long(self):
        """It outgrows the pages that it started with."""
        return self._completion(prompt=self._prompt(), max_tokens=self.chance.randint(40, 140), ignore_eos=True)

    def _scored(self):
        return self._completion(prompt=self._prompt(), echo=True, logprobs=0, max_tokens=1)

    def _text(self):
        prompts = [f"{self.chance.choice(self.systems)} {self._words(2)}" for _ in range(self.chance.randint(1, 2))]
        return self._completion(prompt=prompts, stop=["e", "the"])

    def _ruled(self):
        return self._completion(prompt=self._prompt(), structured_outputs=self.chance.choice(RULES), max_tokens=14)

    def _chat(self):
        body = self._sampling() | {"messages": [{"role": "system", "content": self.chance.choice(self.systems)}]}
        body["messages"] += self._turns()
        if self.chance.random() < 0.2:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "gate", "schema": SCHEMA}}
        return Case("/v1/chat/completions", body)

    def _responses(self):
        body = {"instructions": self.chance.choice(self.systems), "input": self._turns(), "store": False}
        return Case("/v1/responses", body | {"temperature": 0, "max_output_tokens": self.chance.randint(1, 12)})

    def _messages(self):
        body = {"system": self.chance.choice(self.systems), "messages": self._turns()}
        return Case("/v1/messages", body | {"temperature": 0, "max_tokens": self.chance.randint(1, 12)})


def bad_request(chance, case):
    """A path, a body, and the status that they must get."""
    whole = json.dumps(case.body)
    faults = [
        (case.path, whole[:-1], 400),
        (case.path, json.dumps(case.body | {"temperature": -1}), 400),
        (case.path, json.dumps(case.body | {"top_p": SECRET}), 400),
        (case.path, json.dumps(case.body | {"model": SECRET}), 404),
        (case.path, '{"prompt":' + "[" * 200, 400),
        ("/v1/completions", json.dumps({"prompt": [7] * 2100}), 400),
        ("/v1/completions", json.dumps({"prompt": [512]}), 400),
        ("/v1/nothing", whole, 404),
        ("/health", whole, 405),
    ]
    return chance.choice(faults)


def read_answer(path, content, streamed):
    """What must equal the baseline, whether or not it was streamed, and the logprobs, which must be close to it."""
    if streamed:
        lines = [line[6:] for line in content.split(b"\n") if line.startswith(b"data: {")]
        parts = json.loads(b"[%s]" % b",".join(lines))
    else:
        parts = [json.loads(content)]
    readers = {"/v1/responses": _read_response, "/v1/messages": _read_message}
    return readers.get(path, _read_choices)(parts, streamed)


def _read_choices(parts, _):
    choices, logprobs = {}, {}
    for part in parts:
        for choice in part["choices"]:
            text, tokens, _ = choices.get(choice["index"], ("", [], None))
            text += choice["text"] if "text" in choice else choice.get("delta", choice.get("message"))["content"]
            choices[choice["index"]] = (text, tokens + choice["token_ids"], choice["finish_reason"])
            if choice["logprobs"]:
                logprobs.setdefault(choice["index"], []).extend(choice["logprobs"]["token_logprobs"])
    usage = parts[-1]["usage"]
    scores = [score for index in sorted(logprobs) for score in logprobs[index] if score is not None]
    return (choices, usage["prompt_tokens"], usage["completion_tokens"]), scores


def _read_response(parts, streamed):
    response = parts[-1]["response"] if streamed else parts[0]
    text = "".join(part["text"] for item in response["output"] for part in item["content"])
    if streamed:
        assert text == "".join(part["delta"] for part in parts if part["type"] == "response.output_text.delta")
    return (text, response["usage"]["input_tokens"], response["usage"]["output_tokens"]), []


def _read_message(parts, streamed):
    if streamed:
        text = "".join(part["delta"]["text"] for part in parts if part["type"] == "content_block_delta")
        (end,) = [part for part in parts if part["type"] == "message_delta"]
        reason, usage = end["delta"]["stop_reason"], parts[0]["message"]["usage"] | end["usage"]
    else:
        text = "".join(block["text"] for block in parts[0]["content"])
        reason, usage = parts[0]["stop_reason"], parts[0]["usage"]
    prompt_tokens = sum(count or 0 for name, count in usage.items() if name.endswith("input_tokens"))
    return (text, reason, prompt_tokens, usage["output_tokens"]), []
