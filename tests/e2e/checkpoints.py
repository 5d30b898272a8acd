"""Random checkpoints in the published layout.

Heads have their real sizes. Norms, gates and biases are random too, because their usual initial values hide mistakes.
"""

import json
import math
import zlib
from concurrent.futures import ThreadPoolExecutor

import torch
from layout import Role, shards, write_config_and_index
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # Ids 0, 1 and 2.
TOKENIZER_SIZE = 512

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

COMMON = {
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "vocab_size": TOKENIZER_SIZE,
}


def kimi_linear_config(mixers, heads, **sizes):
    """`mixers` has a letter for each layer: K for Kimi Delta Attention, M for latent attention."""
    return COMMON | {
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        "num_hidden_layers": len(mixers),
        "model_max_length": 2048,
        "linear_attn_config": {
            "kda_layers": [number for number, mixer in enumerate(mixers, 1) if mixer == "K"],
            "full_attn_layers": [number for number, mixer in enumerate(mixers, 1) if mixer == "M"],
            "num_heads": heads,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
        },
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "mla_use_nope": True,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 1,
        "moe_renormalize": True,
        "moe_router_activation_func": "sigmoid",
        "num_expert_group": 1,
        "topk_group": 1,
        "num_shared_experts": 1,
        "routed_scaling_factor": 2.446,
        **sizes,
    }


def dense_config(family, **settings):
    return COMMON | {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "num_hidden_layers": 2,
        "max_position_embeddings": 2048,
        **settings,
    }


def qwen_hybrid_config(model_type, layers, key_heads, value_heads, **settings):
    """Every fourth layer has attention, unless `settings` says otherwise."""
    text = COMMON | {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "full_attention_interval": 4,
        "head_dim": 256,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        **settings,
    }
    if "num_experts" in text:
        text["shared_expert_intermediate_size"] = text["moe_intermediate_size"]
    rope = {"rope_theta": 10000000, "partial_rotary_factor": 0.25}
    if model_type == "qwen3_next":
        return text | rope
    rope |= {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    return {
        "model_type": model_type,
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text | {"model_type": f"{model_type}_text", "rope_parameters": rope},
    }


TINY = {
    "kimi_linear": kimi_linear_config(
        "KKMKM",
        heads=4,
        hidden_size=256,
        intermediate_size=448,
        moe_intermediate_size=128,
        num_experts=16,
        num_experts_per_token=4,
    ),
    # The original context is short, so that short prompts meet all three bands of the scaling. The vocabulary is odd,
    # and larger than the tokenizer's.
    "llama": dense_config(
        "Llama",
        hidden_size=256,
        intermediate_size=512,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=128,
        vocab_size=TOKENIZER_SIZE + 3,
        rope_theta=500000.0,
        rope_scaling={
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    ),
    # Heads of 64, and widths that end in half an FP8 scale block.
    "llama_tied": dense_config(
        "Llama",
        hidden_size=576,
        intermediate_size=320,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        rope_theta=100000,
    ),
    "qwen3": dense_config(
        "Qwen3",
        hidden_size=192,
        intermediate_size=384,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=128,
        rms_norm_eps=1e-6,
        rope_parameters={"rope_type": "default", "rope_theta": 1000000},
    ),
    # Interleaved projections, separate experts, and a softmax that is not renormalised.
    "qwen3_next": qwen_hybrid_config(
        "qwen3_next",
        layers=3,
        key_heads=2,
        value_heads=4,
        full_attention_interval=3,
        hidden_size=256,
        num_attention_heads=16,
        num_key_value_heads=2,
        num_experts=16,
        num_experts_per_tok=5,
        moe_intermediate_size=128,
        norm_topk_prob=False,
    ),
    "qwen3_5": qwen_hybrid_config(
        "qwen3_5",
        layers=2,
        key_heads=2,
        value_heads=6,
        full_attention_interval=2,
        hidden_size=256,
        num_attention_heads=12,
        num_key_value_heads=2,
        intermediate_size=384,
        tie_word_embeddings=True,
    ),
    # Stacked experts.
    "qwen3_5_moe": qwen_hybrid_config(
        "qwen3_5_moe",
        layers=4,
        key_heads=2,
        value_heads=4,
        full_attention_interval=2,
        hidden_size=256,
        num_attention_heads=8,
        num_key_value_heads=2,
        num_experts=16,
        num_experts_per_tok=4,
        moe_intermediate_size=128,
    ),
}


def random_values(tensor, device):
    """Values that depend only on the tensor's name and shape, and on the device."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(tensor.name.encode()))

    def normal(deviation):
        return torch.empty(tensor.shape, device=device).normal_(0, deviation, generator=generator)

    def uniform(low, high, shape=tensor.shape):
        return torch.empty(shape, device=device).uniform_(low, high, generator=generator)

    match tensor.role:
        case Role.NORM:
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
    if tensor.role == Role.OUTPUT:  # Larger outputs make a model chaotic, and then no error stands out from rounding.
        values *= 0.15 if "block_sparse_moe.experts" in tensor.name else 0.5  # Kimi's router scales those up.
    if "kv_a_proj" in tensor.name:
        values[:512] *= 0.01  # So small a latent shows which epsilon its norm has.
    return values


def write_model(folder, config, device="cpu"):
    """Writes the config and the weights. Even those stored in fp32 are exact in BF16."""
    folder.mkdir(parents=True, exist_ok=True)
    files = shards(config)
    write_config_and_index(folder, config, files)

    def write_shard(file, tensors):
        values = {tensor: random_values(tensor, device).bfloat16().cpu() for tensor in tensors}
        stored = {tensor.name: value.float() if tensor.is_fp32 else value for tensor, value in values.items()}
        save_file(stored, folder / file, metadata={"format": "pt"})

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_shard, files, files.values()))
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
    """A whole checkpoint of one of the TINY models, with `overrides` in its config."""
    write_model(folder, TINY[name] | overrides)
    write_tokenizer(folder)
    return folder
