"""Random checkpoints in the published layout.

Heads have their real sizes. Norms, gates and biases are random too, because their usual initial values hide mistakes.
"""

import json
import math
import zlib
from concurrent.futures import ThreadPoolExecutor

import torch
from configs import LARGE_FAMILIES, TINY, TOKENIZER_SIZE
from formats import format_of
from layout import Role, shards, write_config_and_index
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # Ids 0, 1 and 2.

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

CORPUS = """A headrace is the channel that carries water from a river or a pond to the wheel of a mill. The miller opens
the gate in the morning, and the water runs along the stone walls until it falls into the buckets. The wheel turns the
shaft, the shaft turns the gears, and the gears turn the stones that grind wheat, barley and rye into flour. Below the
wheel the tailrace returns the water to the stream. In winter the channel may freeze, and in summer the level may drop
so far that the work must wait for rain. Hello, world! What is the answer to this question? The user asks, the system
listens, and the assistant replies: one, two, three, 1234567890. Café, naïve, 水车, мельница, 🌊."""


def random_values(tensor, device):
    """Values that depend only on the tensor's name and shape, and on the device."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(tensor.name.encode()))

    def normal(deviation):
        return torch.empty(tensor.shape, device=device).normal_(0, deviation, generator=generator)

    def uniform(low, high, shape=tensor.shape):
        return torch.empty(shape, device=device).uniform_(low, high, generator=generator)

    match tensor.role:
        case Role.NORM | Role.UNUSED:
            return uniform(0.5, 1.5)
        case Role.OFFSET_NORM:
            return uniform(-0.5, 0.5)
        case Role.FILTER:
            return normal(0.5)
        case Role.SELECTION_BIAS:
            return normal(0.05)
        case Role.DECAY_LOG_RATE:  # The first head forgets at once, and the second hardly ever.
            values = uniform(0, math.log(16))
            values.view(-1)[:2] = torch.tensor([5.0, -6.0])
            values[len(values) - tensor.padding :] = 0
            return values
        case Role.DECAY_BIAS:  # Some channels lie far out on both arms of the softplus.
            values = uniform(-7, -1)
            values[5::37], values[11::41] = 25, -30
            return values
        case Role.EMBEDDING:
            return normal(1)
        case Role.HEAD:
            return normal(2 / math.sqrt(tensor.shape[1]))

    # Sizes vary from tile to tile, so that an FP8 scale from the wrong block shows.
    *_, rows, cols = tensor.shape
    tiles = uniform(0.5, 1.5, (*tensor.shape[:-2], math.ceil(rows / 64), math.ceil(cols / 64)))
    values = normal(1 / math.sqrt(cols)) * tiles.repeat_interleave(64, -2).repeat_interleave(64, -1)[..., :rows, :cols]
    # Larger outputs make a model chaotic, and then no error stands out from rounding.
    values *= {Role.OUTPUT: 0.5, Role.AMPLIFIED_OUTPUT: 0.15}.get(tensor.role, 1)
    if "routed_expert_up_proj" in tensor.name:
        values *= 0.3  # K3's residual stream restarts from zero, so one swapped expert weighs more.
    if "kv_a_proj" in tensor.name or "q_a_proj" in tensor.name:
        values[:512] *= 0.01  # So small a latent shows which epsilon its norm has.
    return values


def write_model(folder, config, device="cpu", values_of=random_values):
    """Writes the config and the weights. Before any quantisation, even those stored in fp32 are exact in BF16."""
    folder.mkdir(parents=True, exist_ok=True)
    files, quantised = shards(config), format_of(config)

    def stored(tensor):
        values = values_of(tensor, device).bfloat16().cpu()
        module = tensor.name.removesuffix(".weight")
        if quantised and quantised.covers(module):
            return {f"{module}.{part}": packed for part, packed in quantised.pack(values).items()}
        return {tensor.name: values.float() if tensor.is_fp32 else values}

    def write_shard(file, tensors):
        contents = {name: values for tensor in tensors for name, values in stored(tensor).items()}
        save_file(contents, folder / file, metadata={"format": "pt"})
        return list(contents)

    with ThreadPoolExecutor() as pool:
        names = dict(zip(files, pool.map(write_shard, files, files.values()), strict=True))
    write_config_and_index(folder, config, names)
    return folder


def write_tokenizer(folder):
    """A byte-level BPE tokenizer with a ChatML template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    assert tokenizer.get_vocab_size() == TOKENIZER_SIZE
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": "<|endoftext|>",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_tiny(folder, name, **overrides):
    """A whole checkpoint of one of the tiny models, with `overrides` in its config."""
    write_model(folder, (TINY | LARGE_FAMILIES)[name] | overrides)
    write_tokenizer(folder)
    return folder
