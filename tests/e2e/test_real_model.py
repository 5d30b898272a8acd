"""A published model, served by name, writes what transformers writes."""

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from server import Server

MAX_TOKENS = 40

CONVERSATIONS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "system", "content": "You answer briefly."},
        {"role": "user", "content": "My café is called Le Moulin."},
        {"role": "assistant", "content": "That is a fine name."},
        {"role": "user", "content": "Write a poem about it."},
    ],
]


@pytest.fixture(scope="module")
def client(real_model):
    with Server(real_model, "--device", "cpu", "--dtype", "float32") as server:
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def tokenizer(real_model):
    return AutoTokenizer.from_pretrained(real_model)


@pytest.fixture(scope="module")
def reference(real_model):
    return AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)


def greedy(reference, inputs):
    return reference.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)[0, inputs.input_ids.shape[1] :]


@pytest.mark.parametrize("messages", CONVERSATIONS)
def test_chat_gives_the_greedy_text(real_model, client, tokenizer, reference, messages):
    request = {"model": real_model, "messages": messages, "temperature": 0, "max_tokens": MAX_TOKENS}
    reply = client.chat.completions.create(**request)
    chunks = client.chat.completions.create(**request, stream=True)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = greedy(reference, inputs)
    assert reply.choices[0].message.content == streamed == tokenizer.decode(expected, skip_special_tokens=True)
    assert reply.choices[0].finish_reason == ("stop" if expected[-1] == tokenizer.eos_token_id else "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (inputs.input_ids.shape[1], len(expected))


def test_completion_gives_the_greedy_text(real_model, client, tokenizer, reference):
    prompt = "def fibonacci(n):\n"
    reply = client.completions.create(model=real_model, prompt=prompt, temperature=0, max_tokens=MAX_TOKENS)
    expected = greedy(reference, tokenizer(prompt, return_tensors="pt"))
    assert reply.choices[0].text == tokenizer.decode(expected, skip_special_tokens=True)
