"""What the API answers to good requests."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from api import CHAT, COMPLETIONS, CONTEXT, END, FLAGS, MESSAGES, PROMPT, VOCABULARY, wait_until_idle
from transformers import AutoTokenizer

from server import Server

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    with Server(tiny_checkpoint("llama"), *FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def tokenizer(tiny_checkpoint):
    return AutoTokenizer.from_pretrained(tiny_checkpoint("llama"))


@pytest.fixture(scope="module")
def sdk(server):
    with httpx.Client(trust_env=False) as client:
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=client)


def choice(server, prompt=PROMPT, **body):
    return server.complete(prompt, return_token_ids=True, **body)["choices"][0]


def drawn(server, **body):
    return choice(server, **{"ignore_eos": True} | body)["token_ids"]


def token_id(spelling):
    return int(spelling.removeprefix("token_id:"))


def join(whole, part):
    """Adds a chunk's value to what came before, as a client does."""
    if whole is None or part is None:
        return part if whole is None else whole
    if isinstance(part, dict):
        return whole | {key: join(whole.get(key), value) for key, value in part.items()}
    return whole + part


def joined_choices(chunks):
    choices = {}
    for chunk in chunks:
        for part in chunk["choices"]:
            index = part["index"]
            assert choices.get(index, {}).get("finish_reason") is None, "a chunk follows its choice's end"
            part = {"message" if key == "delta" else key: value for key, value in part.items()}
            choices[index] = join(choices.get(index), part) | {"index": index}
    return [choices[index] for index in sorted(choices)]


def roughly(value):
    """`value`, with room in each float for what the batch may change."""
    if isinstance(value, dict):
        return {key: roughly(member) for key, member in value.items()}
    if isinstance(value, list):
        return [roughly(item) for item in value]
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


def subsets(*options):
    for size in range(len(options) + 1):
        for subset in itertools.combinations(options, size):
            yield {key: value for option in subset for key, value in option.items()}


def test_sdk_completes(sdk, tokenizer):
    request = {"model": "tiny", "prompt": PROMPT, "seed": 1, "logprobs": 2, "extra_body": {"ignore_eos": True}}
    whole = sdk.completions.create(**request)
    *chunks, last = sdk.completions.create(**request, stream=True, stream_options={"include_usage": True})

    assert (whole.object, whole.model, whole.choices[0].finish_reason) == ("text_completion", "tiny", "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(tokenizer.encode(PROMPT)), 16)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert (last.choices, last.usage) == ([], whole.usage)
    openai.types.Completion.model_validate(whole.to_dict())


def test_sdk_chats(sdk):
    request = {"model": "alias", "messages": MESSAGES, "seed": 1, "max_completion_tokens": 9, "max_tokens": 3}
    request |= {"logprobs": True, "top_logprobs": 3, "extra_body": {"ignore_eos": True}}
    whole = sdk.chat.completions.create(**request)
    chunks = list(sdk.chat.completions.create(**request, stream=True))

    assert whole.usage.completion_tokens == len(chunks) == 9
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * 8
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert len({chunk.id for chunk in chunks} | {whole.id}) == 2
    for reply in (whole, *chunks):
        type(reply).model_validate(reply.to_dict())


def test_sdk_lists_models_and_raises(sdk, tiny_checkpoint):
    models = sdk.models.list().data
    assert [model.id for model in models] == ["tiny", "alias"]
    assert (models[0].root, models[0].max_model_len) == (str(tiny_checkpoint("llama")), CONTEXT)
    with pytest.raises(openai.NotFoundError, match="`other` does not exist"):
        sdk.completions.create(model="other", prompt=PROMPT)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048"):
        sdk.chat.completions.create(model="tiny", messages=MESSAGES, max_tokens=CONTEXT, stream=True)


def test_streamed_completions_equal_whole_ones(server):
    for options in subsets(
        {"echo": True},
        {"logprobs": 2},
        {"return_token_ids": True, "return_tokens_as_token_ids": True},
        {"stop": ["e t", "a"]},
        {"n": 2, "prompt": [PROMPT * 12, "水车"]},
    ):
        body = {"prompt": PROMPT, "seed": 5, "max_tokens": 12} | options
        whole = server.post(COMPLETIONS, cache_salt=f"whole {list(options)}", **body)
        body["cache_salt"] = f"streamed {list(options)}"  # Or its usage would count a hit.
        chunks = server.stream(COMPLETIONS, stream_options={"include_usage": True}, **body)
        assert joined_choices(chunks) == roughly(whole["choices"]), options
        assert [chunk["usage"] for chunk in chunks] == [None] * (len(chunks) - 1) + [whole["usage"]], options


def test_streamed_chats_equal_whole_ones(server):
    for options in subsets({"logprobs": True, "top_logprobs": 2}, {"return_token_ids": True}, {"stop": "a"}, {"n": 3}):
        body = {"messages": MESSAGES, "seed": 5, "max_tokens": 12} | options
        whole = server.post(CHAT, **body)
        chunks = server.stream(CHAT, **body)
        assert joined_choices(chunks) == roughly(whole["choices"]), options
        assert chunks[0]["prompt_token_ids"] == whole["prompt_token_ids"]


def test_members_that_were_not_asked_for_are_null(server):
    def nulls(value):
        return {key for key, member in value.items() if member is None}

    of_prompt = {"prompt_logprobs", "prompt_token_ids"}
    of_choice = {"logprobs", "stop_reason", "token_ids"}
    for path, body, in_reply, in_choice in (
        (COMPLETIONS, {"prompt": PROMPT}, {"system_fingerprint"}, of_choice | of_prompt),
        (CHAT, {"messages": MESSAGES}, {"system_fingerprint"} | of_prompt, of_choice),
    ):
        whole = server.post(path, max_tokens=2, **body, **GREEDY)
        assert (nulls(whole), nulls(whole["choices"][0])) == (in_reply, in_choice)
        first, last = server.stream(path, max_tokens=2, **body, **GREEDY)
        assert nulls(first) == nulls(last) == in_reply | {"usage"}
        assert (nulls(first["choices"][0]), nulls(last["choices"][0])) == (in_choice | {"finish_reason"}, in_choice)
    (scored,) = server.chat(MESSAGES, max_tokens=1, logprobs=True)["choices"]
    assert nulls(scored["message"]) == {"refusal", "reasoning", "reasoning_content"}
    assert nulls(scored["logprobs"]) == {"refusal"}


def test_continuous_usage_counts_each_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.stream(COMPLETIONS, prompt=[5, 6, 7], max_tokens=4, stream_options=options, **GREEDY)
    assert [chunk["usage"]["total_tokens"] for chunk in chunks] == [4, 5, 6, 7, 7]


def test_every_form_of_prompt_gives_the_same_choices(server, tokenizer):
    texts = [PROMPT, "Café 🌊"]
    ids = [tokenizer.encode(text) for text in texts]
    body = {"seed": 3, "n": 2, "echo": True, "max_tokens": 8}

    def outputs(*prompts):
        return [each["text"] for prompt in prompts for each in server.complete(prompt, **body)["choices"]]

    batch = server.complete(texts, **body)
    assert [each["index"] for each in batch["choices"]] == [0, 1, 2, 3]
    assert batch["usage"]["prompt_tokens"] == sum(map(len, ids))
    assert outputs(texts) == outputs(ids) == outputs(*texts) == outputs(*ids)


def test_text_is_the_reference_decoding_of_the_tokens(server, tokenizer):
    for skip in (True, False):
        result = choice(server, seed=2, max_tokens=200, logit_bias={"1": 5}, skip_special_tokens=skip, ignore_eos=True)
        assert 1 in result["token_ids"]
        assert result["text"] == tokenizer.decode(result["token_ids"], skip_special_tokens=skip)


def test_all_forms_of_logprobs_agree(server, tokenizer):
    """Each mix of options shows a part of what one request with twenty alternatives shows."""
    prompt = server.post("/tokenize", messages=MESSAGES)["tokens"]
    base = {"seed": 9, "ignore_eos": True, "return_tokens_as_token_ids": True}
    full = choice(server, prompt, echo=True, logprobs=20, max_tokens=4, **base)["logprobs"]
    ids = [token_id(token) for token in full["tokens"]]
    assert ids[: len(prompt)] == prompt
    assert (full["token_logprobs"][0], full["top_logprobs"][0]) == (None, None)

    def alternatives(place, count):
        ranked = sorted(full["top_logprobs"][place].items(), key=lambda entry: -entry[1])
        return dict(ranked[:count]) | {full["tokens"][place]: full["token_logprobs"][place]}

    for echo, count, prompt_count, length in itertools.product((False, True), (None, 0, 3), (None, 0, 5), (0, 4)):
        if length == 0 and not echo:
            continue
        result = choice(
            server, prompt, echo=echo, logprobs=count, prompt_logprobs=prompt_count, max_tokens=length, **base
        )
        places = range(0 if echo else len(prompt), len(prompt) + length)
        assert result["token_ids"] == ids[len(prompt) : len(prompt) + length]
        assert (result["logprobs"] is None) == (count is None)
        assert (result["prompt_logprobs"] is None) == (prompt_count is None)
        if count is not None:
            assert result["logprobs"]["token_logprobs"] == roughly([full["token_logprobs"][place] for place in places])
            expected = [alternatives(place, count) if place else None for place in places]
            assert result["logprobs"]["top_logprobs"] == roughly(expected)
        if prompt_count is not None:
            first, *scores = result["prompt_logprobs"]
            shown = [{f"token_id:{key}": value["logprob"] for key, value in score.items()} for score in scores]
            assert first is None
            assert shown == roughly([alternatives(place, prompt_count) for place in range(1, len(prompt))])

    chat = server.chat(MESSAGES, logprobs=True, top_logprobs=3, prompt_logprobs=2, max_tokens=4, **base)
    for place, entry in enumerate(chat["choices"][0]["logprobs"]["content"], len(prompt)):
        assert entry["logprob"] == roughly(full["token_logprobs"][place])
        assert [other["token"] for other in entry["top_logprobs"]] == list(alternatives(place, 3))[:3]
        assert bytes(entry["bytes"]).decode(errors="replace") == tokenizer.decode([ids[place]])
    for score in chat["prompt_logprobs"][1:]:
        ranks = [entry["rank"] for entry in sorted(score.values(), key=lambda entry: -entry["logprob"])]
        assert ranks[:2] == [1, 2]
        assert all(entry["decoded_token"] == tokenizer.decode([int(key)]) for key, entry in score.items())


def test_lm_eval_can_tell_a_greedy_continuation(server):
    """It compares floats exactly, and many of these tokens have the same text, U+FFFD."""
    start = [10, 11, 12]
    continuation = drawn(server, prompt=start, temperature=0, max_tokens=60)
    response = server.client.post(
        COMPLETIONS,
        headers={"Authorization": "Bearer"},
        json={
            "prompt": [start + continuation],
            "max_tokens": 1,
            "logprobs": 20,
            "echo": True,
            "logit_bias": {END: 100},
        },
    )

    def without_repeats(pairs):
        assert len(dict(pairs)) == len(pairs)
        return dict(pairs)

    scores = json.loads(response.text, object_pairs_hook=without_repeats)["choices"][0]["logprobs"]
    assert len(scores["token_logprobs"]) == len(start + continuation) + 1
    assert any(len(top) < 20 for top in scores["top_logprobs"][1:])
    greedy = [
        own == max(top.values())
        for own, top in zip(scores["token_logprobs"][1:], scores["top_logprobs"][1:], strict=True)
    ]
    assert greedy == [False] * 2 + [True] * 60 + [False]
    assert scores["text_offset"] == list(itertools.accumulate(map(len, scores["tokens"][:-1]), initial=0))


def test_echo_alone_scores_a_prompt_that_fills_the_context(server):
    reply = server.complete([7] * CONTEXT, echo=True, max_tokens=0, logprobs=0)
    assert len(reply["choices"][0]["logprobs"]["token_logprobs"]) == reply["usage"]["total_tokens"] == CONTEXT
    assert server.complete([7], echo=True, max_tokens=0, logprobs=1)["choices"][0]["logprobs"]["token_logprobs"] == [
        None
    ]


def test_default_lengths_shrink_to_fit(server):
    assert len(drawn(server, prompt=[7] * (CONTEXT - 3))) == 3
    long = [{"role": "user", "content": "水" * 2500}]
    assert server.chat(long, truncate_prompt_tokens=CONTEXT - 40, ignore_eos=True)["usage"]["completion_tokens"] == 40


def test_truncation(server):
    def kept(prompt, **body):
        return choice(server, prompt, **body)["prompt_token_ids"]

    assert kept([3, 4, 5, 6], truncate_prompt_tokens=2) == [5, 6]
    assert kept([3, 4, 5, 6], truncate_prompt_tokens=2, truncation_side="right") == [3, 4]
    assert kept([3, 4], truncate_prompt_tokens=9) == [3, 4]
    assert len(kept([7] * 3000, truncate_prompt_tokens=-1, max_tokens=5)) == CONTEXT - 5
    assert choice(server, echo=True, max_tokens=0, truncate_prompt_tokens=1)["text"] == " gate"


def test_stop_strings_match_across_tokens(server):
    body = {"seed": 4, "max_tokens": 40, "ignore_eos": True}
    text = choice(server, **body)["text"]
    stop = text[20:32]
    before = text[: text.index(stop)]

    result = choice(server, stop=["never to be seen", stop], **body)
    assert (result["text"], result["finish_reason"], result["stop_reason"]) == (before, "stop", stop)
    assert choice(server, stop=stop, include_stop_str_in_output=True, **body)["text"] == before + stop
    count = len(result["token_ids"])
    assert choice(server, stop=stop, **body | {"max_tokens": count})["finish_reason"] == "stop"
    assert choice(server, stop=stop, min_tokens=count - 1, **body)["text"] == before
    assert choice(server, stop=stop, min_tokens=count, **body)["text"] == text
    assert choice(server, stop=text[-3:] + "and more", **body)["text"] == text


def test_stop_tokens_and_min_tokens(server, tokenizer):
    (word,) = tokenizer.encode(" the")

    def ending(favourite, **body):
        result = choice(server, logit_bias={favourite: 100}, seed=1, max_tokens=6, **body)
        return len(result["token_ids"]), result["finish_reason"], result["stop_reason"]

    assert ending(END) == (1, "stop", None)
    assert ending(END, ignore_eos=True) == (6, "length", None)
    assert ending(END, min_tokens=3) == (4, "stop", None)
    assert ending(word, stop_token_ids=[word], ignore_eos=True) == (1, "stop", word)
    assert ending(word, stop_token_ids=[word], min_tokens=6) == (6, "length", None)
    for include, text in ((False, ""), (True, " the")):
        assert (
            choice(server, logit_bias={word: 100}, stop_token_ids=[word], include_stop_str_in_output=include)["text"]
            == text
        )


def test_seeds(server):
    def texts(**body):
        return [each["text"] for each in server.complete(PROMPT, ignore_eos=True, **body)["choices"]]

    three = texts(seed=7, n=3)
    assert three == texts(seed=7, n=3)
    assert three[:1] == texts(seed=7)
    assert len({*three, *texts(seed=8, n=3), *texts(n=2), *texts(n=2), *texts(seed=-1), *texts(seed=-1)}) == 12


@pytest.mark.parametrize("setting", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-5}])
def test_a_narrow_distribution_is_greedy(server, setting):
    assert drawn(server, seed=1, **setting) == drawn(server, temperature=0) != drawn(server, seed=1)


@pytest.mark.parametrize("setting", [{"repetition_penalty": 100}, {"presence_penalty": 2}, {"frequency_penalty": 2}])
def test_penalties_make_repeats_rarer(server, setting):
    body = {"temperature": 0, "max_tokens": 100}
    assert len(set(drawn(server, **body, **setting))) > len(set(drawn(server, **body)))


def test_bias_changes_the_draw_and_not_the_logprobs(server):
    body = {"logprobs": 1, "max_tokens": 1, "return_tokens_as_token_ids": True} | GREEDY
    plain = choice(server, **body)
    banned = choice(server, logit_bias={plain["token_ids"][0]: -1e30}, **body)
    assert banned["token_ids"] != plain["token_ids"]
    assert plain["logprobs"]["top_logprobs"][0].items() < banned["logprobs"]["top_logprobs"][0].items()
    assert choice(server, logit_bias={VOCABULARY - 1: 100}, **GREEDY)["text"] == ""  # The tokenizer lacks this id.


def test_chat_prompts_match_transformers(server, tokenizer):
    parts = [{"role": "user", "content": [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]}]
    joined = [{"role": "user", "content": "one\ntwo"}]
    started = [*MESSAGES, {"role": "assistant", "content": "A channel"}]
    for sent, seen, options in (
        (parts, joined, {"add_generation_prompt": True}),
        (started, started, {"add_generation_prompt": False}),
        (started, started, {"add_generation_prompt": False, "continue_final_message": True}),
    ):
        expected = tokenizer.apply_chat_template(seen, return_dict=False, **options)
        assert server.chat(sent, max_tokens=1, return_token_ids=True, **options)["prompt_token_ids"] == expected
        assert server.post("/tokenize", messages=sent, **options)["tokens"] == expected


def test_tokenizer_routes(server, tokenizer):
    text = 'Tab\t, "quote", \\, \x00, <|im_end|> мельница 🌊'
    reply = server.post("/tokenize", prompt=text, add_special_tokens=False, return_token_strs=True)
    ids = tokenizer.encode(text)
    assert reply == {
        "count": len(ids),
        "max_model_len": CONTEXT,
        "tokens": ids,
        "token_strs": [tokenizer.decode([each]) for each in ids],
    }
    assert server.post("/detokenize", tokens=ids) == {"prompt": text}
    assert server.post("/tokenize", prompt="")["tokens"] == []
    names = ("bos_token", "eos_token", "pad_token", "chat_template")
    assert server.get("/tokenizer_info") == {name: getattr(tokenizer, name) for name in names}


def test_request_ids(server):
    assert server.complete(PROMPT, max_tokens=1, request_id='a"b')["id"] == 'cmpl-a"b'
    response = server.client.post(
        CHAT, headers={"X-Request-Id": b"c\xff"}, json={"messages": MESSAGES, "max_tokens": 1}
    )
    assert response.json()["id"] == "chatcmpl-c\ufffd"


def test_metrics_count_what_clients_got(server):
    names = ("prompt_tokens_total", "generation_tokens_total", "request_success_total")
    names += ("time_to_first_token_seconds_count", "e2e_request_latency_seconds_count")
    before = [server.metric(f"vllm:{name}") for name in names]
    with ThreadPoolExecutor(280) as pool:  # More clients than the batch has rows.
        usages = list(
            pool.map(lambda seed: server.complete([9] * 3, seed=seed, max_tokens=6, stop="e")["usage"], range(280))
        )
    wait_until_idle(server)

    gains = [server.metric(f"vllm:{name}") - start for name, start in zip(names, before, strict=True)]
    assert gains == [840, sum(usage["completion_tokens"] for usage in usages), 280, 280, 280]
    assert 'vllm:num_requests_running{engine="0",model_name="tiny"} 0\n' in server.client.get("/metrics").text
