"""Tokenizers in the layouts that models publish, built by the reference libraries, and texts that try them hard."""

import base64
import json
import random
from pathlib import Path

import tiktoken
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_PATTERN = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")

FRAGMENTS = [
    *["the", "quick", "Brown", "FOX", "parseHTTPResponse", "don't", "WE'LL", "it's", "7", "42", "123456", "3.14"],
    *["x_y", "...", "!?", "<|", "|>", "<s", "[EO"],
    *[" "] * 8,
    *["  ", "    ", "\n", "\n\n", "\r\n", "\t", "\x00", "\x0b", "\x1c", "\x85", "\xa0", "\xad"],
    *["\u180e", "\u2003", "\u200b", "\u2028", "\u3000", "\ufeff", "\ufffd", "\u2581"],
    # Composed and decomposed accents, marks out of order, Hangul in parts, and letters that NFC replaces.
    *["caf\xe9", "e\u0301", "a\u0301\u0316", "\u1112\u1161\u11ab", "\u212b", "\u0958", "\u0344"],
    # Han with its punctuation, other scripts, a title-case letter, a long s, and numbers that are not digits.
    *[
        "北京",
        "天气",
        "。",
        "、",
        "々",
        "ひらがなー",
        "Жизнь",
        "مرحبا",
        "हिन्दी",
        "\u01c5",
        "'\u017f",
        "\xb2\u2167\u0663",
    ],
    *["\U0001f600", "\U0001f469\u200d\U0001f4bb", "\U00020000"],
]


def random_texts(count, extra=(), seed=0):
    generator = random.Random(seed)
    fragments = [*FRAGMENTS, *extra]
    return ["".join(generator.choices(fragments, k=generator.randrange(30))) for _ in range(count)]


def train(tokenizer, specials, alphabet=(), alphabet_size=1000):
    trainer = trainers.BpeTrainer(
        vocab_size=1000,
        special_tokens=specials,
        initial_alphabet=list(alphabet),
        limit_alphabet=alphabet_size,
        show_progress=False,
    )
    tokenizer.train_from_iterator(random_texts(1000, seed=1), trainer)


def byte_level(splits, specials, normalizer=None, **model_options):
    tokenizer = Tokenizer(models.BPE(**model_options))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    tokenizer.decoder = decoders.ByteLevel()
    train(tokenizer, specials, pre_tokenizers.ByteLevel.alphabet())
    return tokenizer


def split_by(pattern):
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return [pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes]


def start_with(tokenizer, token):
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{token} $A", special_tokens=[(token, tokenizer.token_to_id(token))]
    )


def smollm():
    splits = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    return byte_level(splits, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"])


def qwen():
    tokenizer = byte_level(split_by(QWEN_PATTERN), ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], normalizers.NFC())
    tags = ["think", "/think", "tool_call", "/tool_call", "tool_response", "/tool_response"]
    tokenizer.add_tokens([AddedToken(f"<{tag}>", normalized=False) for tag in tags])
    return tokenizer


def llama3():
    tokenizer = byte_level(split_by(LLAMA3_PATTERN), ["<|begin_of_text|>", "<|eot_id|>"], ignore_merges=True)
    start_with(tokenizer, "<|begin_of_text|>")
    return tokenizer


def odd_added_tokens():
    tokenizer = byte_level([pre_tokenizers.ByteLevel(add_prefix_space=True)], ["<a>", "<a><b>"], normalizers.NFC())
    tokenizer.add_tokens([AddedToken("<l>", lstrip=True), AddedToken("<r>", rstrip=True, normalized=False), "北京天"])
    return tokenizer


def sentencepiece(normalizer=None, pre_tokenizer=None):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    train(tokenizer, ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))], alphabet_size=60)
    start_with(tokenizer, "<s>")
    layout = json.loads(tokenizer.to_str())
    del layout["added_tokens"][3:]  # The bytes belong to the vocabulary only.
    return Tokenizer.from_str(json.dumps(layout))


def llama2():
    return sentencepiece(normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]))


def metaspace():
    return sentencepiece(pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first", split=False))


LAYOUTS = [smollm, qwen, llama3, odd_added_tokens, llama2, metaspace]


def kimi(folder: Path):
    """tiktoken, set up as Kimi's tokenizer class sets it up."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
    lead, suffix = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    alternatives = [
        r"[\p{Han}]+",
        f"{lead}{upper}*{lower}+{suffix}",
        f"{lead}{upper}+{lower}*{suffix}",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
    lines = map(str.split, (folder / "tiktoken.model").read_text().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    named = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    ids = range(len(ranks), len(ranks) + 256)
    controls = {named.get(str(id_), {"content": f"<|reserved_token_{id_}|>"})["content"]: id_ for id_ in ids}
    return tiktoken.Encoding("kimi", pat_str="|".join(alternatives), mergeable_ranks=ranks, special_tokens=controls)
