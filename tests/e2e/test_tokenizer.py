"""/tokenize and /detokenize agree with `tokenizers` and `tiktoken`."""

import random

import pytest
import reference_tokenizers
from reference_tokenizers import random_texts

from server import Server

KIMI_FOLDER = "tokenizers/kimi-k2.6"


def serve(tiny_checkpoint, tokenizer_folder):
    return Server(tiny_checkpoint("llama"), "--device", "cpu", "--tokenizer", tokenizer_folder)


def encode(server, text, **body):
    return server.post("/tokenize", prompt=text, **body)["tokens"]


def decode(server, tokens):
    return server.post("/detokenize", tokens=tokens)["prompt"]


@pytest.mark.parametrize("layout", reference_tokenizers.LAYOUTS)
def test_tokenizer_json(tiny_checkpoint, tmp_path, layout):
    reference = layout()
    reference.save(str(tmp_path / "tokenizer.json"))
    added = [token.content for token in reference.get_added_tokens_decoder().values()]
    texts = [*random_texts(200, added), *(run * 3000 for run in ["a", " ", "\n", "7", "e\u0301"])]
    with serve(tiny_checkpoint, tmp_path) as server:
        for index, text in enumerate(texts):
            add = index % 2 == 0
            tokens = reference.encode(text, add_special_tokens=add).ids
            assert encode(server, text, add_special_tokens=add) == tokens, ascii(text)
            assert decode(server, tokens) == reference.decode(tokens, skip_special_tokens=False)


def test_broken_characters_decode_as_in_the_reference(tiny_checkpoint, tmp_path):
    reference = reference_tokenizers.qwen()
    reference.save(str(tmp_path / "tokenizer.json"))
    tokens = random.Random(0).choices(range(300), k=20_000)
    with serve(tiny_checkpoint, tmp_path) as server:
        assert decode(server, tokens) == reference.decode(tokens, skip_special_tokens=False)


@pytest.fixture(scope="module")
def tiktoken(shared_dir):
    return reference_tokenizers.kimi(shared_dir / KIMI_FOLDER)


@pytest.fixture(scope="module")
def kimi(tiny_checkpoint, shared_dir):
    with serve(tiny_checkpoint, shared_dir / KIMI_FOLDER) as server:
        yield server


def test_kimi_known_ids(kimi):
    assert encode(kimi, "parseHTTPResponse 12345") == [11714, 17819, 4323, 220, 6694, 2899]
    assert encode(kimi, "北京 weather[EOS]") == [3372, 10666, 163585]


def test_kimi_random_texts(kimi, tiktoken):
    for text in random_texts(400, ["[EOS]", "<|im_end|>", "<think>", "<|reserved_token_163700|>"]):
        tokens = tiktoken.encode(text, allowed_special="all")
        assert encode(kimi, text) == tokens, ascii(text)
        assert decode(kimi, tokens) == text


@pytest.mark.parametrize(
    "parts",
    [
        ["x " + "1" * 25_000, "1" * 25_000, "11"],
        ["x" + " \x1c" * 12_500, "\x1cx"],
        ["é " * 199_999 + "we", "ather"],
    ],
    ids=["digits", "whitespace", "interval"],
)
def test_long_text_is_cut_where_kimi_cuts_it(kimi, tiktoken, parts):
    assert encode(kimi, "".join(parts)) == [token for part in parts for token in tiktoken.encode(part)]
