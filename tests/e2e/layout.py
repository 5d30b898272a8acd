"""The tensors of a checkpoint, as its publishers name and shape them on disk."""

import json
import math
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

Config = dict[str, Any]


class Role(Enum):
    EMBEDDING = auto()
    HEAD = auto()
    INPUT = auto()  # A matrix whose output stays inside its block.
    OUTPUT = auto()  # A matrix that writes to the residual stream.
    NORM = auto()
    OFFSET_NORM = auto()  # Stored as its difference from one.
    FILTER = auto()
    DECAY_LOG_RATE = auto()
    DECAY_BIAS = auto()
    SELECTION_BIAS = auto()


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    role: Role
    is_fp32: bool = False  # Or else BF16.


def text_config(config: Config) -> Config:
    """The settings of the language model, which a multimodal checkpoint nests."""
    nested: Config = config.get("text_config", {})
    return config | nested


def _is_qwen_hybrid(config: Config) -> bool:
    return "linear_num_value_heads" in config


def _norm(module: str, size: int, config: Config) -> Tensor:
    return Tensor(f"{module}.weight", (size,), Role.OFFSET_NORM if _is_qwen_hybrid(config) else Role.NORM)


def _mlp(prefix: str, hidden: int, width: int, names: str = "gate_proj up_proj down_proj") -> Iterator[Tensor]:
    gate, up, down = names.split()
    yield Tensor(f"{prefix}.{gate}.weight", (width, hidden), Role.INPUT)
    yield Tensor(f"{prefix}.{up}.weight", (width, hidden), Role.INPUT)
    yield Tensor(f"{prefix}.{down}.weight", (hidden, width), Role.OUTPUT)


def _delta_attention(prefix: str, config: Config) -> Iterator[Tensor]:
    hidden, linear = config["hidden_size"], config["linear_attn_config"]
    heads, size = linear["num_heads"], linear["head_dim"]
    for part in "qkv":
        yield Tensor(f"{prefix}.{part}_proj.weight", (heads * size, hidden), Role.INPUT)
        yield Tensor(f"{prefix}.{part}_conv1d.weight", (heads * size, 1, linear["short_conv_kernel_size"]), Role.FILTER)
    for part in "fg":
        yield Tensor(f"{prefix}.{part}_a_proj.weight", (size, hidden), Role.INPUT)
        yield Tensor(f"{prefix}.{part}_b_proj.weight", (heads * size, size), Role.INPUT)
    yield Tensor(f"{prefix}.A_log", (1, 1, heads, 1), Role.DECAY_LOG_RATE, is_fp32=True)
    yield Tensor(f"{prefix}.dt_bias", (heads * size,), Role.DECAY_BIAS, is_fp32=True)
    yield Tensor(f"{prefix}.b_proj.weight", (heads, hidden), Role.INPUT)
    yield Tensor(f"{prefix}.o_norm.weight", (size,), Role.NORM)
    yield Tensor(f"{prefix}.o_proj.weight", (hidden, heads * size), Role.OUTPUT)


def _latent_attention(prefix: str, config: Config) -> Iterator[Tensor]:
    hidden, heads, latent = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    key, shared, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    yield Tensor(f"{prefix}.q_proj.weight", (heads * (key + shared), hidden), Role.INPUT)
    yield Tensor(f"{prefix}.kv_a_proj_with_mqa.weight", (latent + shared, hidden), Role.INPUT)
    yield Tensor(f"{prefix}.kv_a_layernorm.weight", (latent,), Role.NORM)
    yield Tensor(f"{prefix}.kv_b_proj.weight", (heads * (key + value), latent), Role.INPUT)
    yield Tensor(f"{prefix}.o_proj.weight", (hidden, heads * value), Role.OUTPUT)


def _sigmoid_experts(prefix: str, config: Config) -> Iterator[Tensor]:
    hidden, count, width = config["hidden_size"], config["num_experts"], config["moe_intermediate_size"]
    yield Tensor(f"{prefix}.gate.weight", (count, hidden), Role.INPUT)
    yield Tensor(f"{prefix}.gate.e_score_correction_bias", (count,), Role.SELECTION_BIAS)
    for expert in range(count):
        yield from _mlp(f"{prefix}.experts.{expert}", hidden, width, "w1 w3 w2")
    yield from _mlp(f"{prefix}.shared_experts", hidden, width)


def _gated_delta_net(prefix: str, config: Config) -> Iterator[Tensor]:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = heads * config["linear_value_head_dim"]
    is_next = config["model_type"] == "qwen3_next"
    if is_next:
        projections = {"qkvz": 2 * keys + 2 * values, "ba": 2 * heads}
    else:
        projections = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
    for name, rows in projections.items():
        yield Tensor(f"{prefix}.in_proj_{name}.weight", (rows, hidden), Role.INPUT)
    yield Tensor(f"{prefix}.conv1d.weight", (2 * keys + values, 1, config["linear_conv_kernel_dim"]), Role.FILTER)
    yield Tensor(f"{prefix}.A_log", (heads,), Role.DECAY_LOG_RATE, is_fp32=not is_next)
    yield Tensor(f"{prefix}.dt_bias", (heads,), Role.DECAY_BIAS)
    yield Tensor(f"{prefix}.norm.weight", (config["linear_value_head_dim"],), Role.NORM, is_fp32=not is_next)
    yield Tensor(f"{prefix}.out_proj.weight", (hidden, values), Role.OUTPUT)


def _softmax_experts(prefix: str, config: Config) -> Iterator[Tensor]:
    hidden, count, width = config["hidden_size"], config["num_experts"], config["moe_intermediate_size"]
    yield Tensor(f"{prefix}.gate.weight", (count, hidden), Role.INPUT)
    if config["model_type"] == "qwen3_next":
        for expert in range(count):
            yield from _mlp(f"{prefix}.experts.{expert}", hidden, width)
    else:
        yield Tensor(f"{prefix}.experts.gate_up_proj", (count, 2 * width, hidden), Role.INPUT)
        yield Tensor(f"{prefix}.experts.down_proj", (count, hidden, width), Role.OUTPUT)
    yield from _mlp(f"{prefix}.shared_expert", hidden, config["shared_expert_intermediate_size"])
    yield Tensor(f"{prefix}.shared_expert_gate.weight", (1, hidden), Role.INPUT)


def _grouped_attention(prefix: str, config: Config) -> Iterator[Tensor]:
    hidden, heads, kv_heads = config["hidden_size"], config["num_attention_heads"], config["num_key_value_heads"]
    size = config.get("head_dim", hidden // heads)
    yield Tensor(f"{prefix}.q_proj.weight", (heads * size * (2 if _is_qwen_hybrid(config) else 1), hidden), Role.INPUT)
    for part in "kv":
        yield Tensor(f"{prefix}.{part}_proj.weight", (kv_heads * size, hidden), Role.INPUT)
    if config["model_type"] != "llama":
        for part in "qk":
            yield _norm(f"{prefix}.{part}_norm", size, config)
    yield Tensor(f"{prefix}.o_proj.weight", (hidden, heads * size), Role.OUTPUT)


def _mixer(prefix: str, index: int, config: Config) -> Iterator[Tensor]:
    if config["model_type"] == "kimi_linear":
        is_linear = index + 1 in config["linear_attn_config"]["kda_layers"]
        return (_delta_attention if is_linear else _latent_attention)(f"{prefix}.self_attn", config)
    if (index + 1) % config.get("full_attention_interval", 1):
        return _gated_delta_net(f"{prefix}.linear_attn", config)
    return _grouped_attention(f"{prefix}.self_attn", config)


def _feed_forward(prefix: str, index: int, config: Config) -> Iterator[Tensor]:
    if "num_experts" not in config or index < config.get("first_k_dense_replace", 0):
        return _mlp(f"{prefix}.mlp", config["hidden_size"], config["intermediate_size"])
    if _is_qwen_hybrid(config):
        return _softmax_experts(f"{prefix}.mlp", config)
    return _sigmoid_experts(f"{prefix}.block_sparse_moe", config)


def _tensors(config: Config) -> Iterator[Tensor]:
    body, hidden = "model.language_model" if "text_config" in config else "model", config["hidden_size"]
    table, tied = (config["vocab_size"], hidden), config["tie_word_embeddings"]
    yield Tensor(f"{body}.embed_tokens.weight", table, Role.HEAD if tied else Role.EMBEDDING)
    if not tied:
        yield Tensor("lm_head.weight", table, Role.HEAD)
    for index in range(config["num_hidden_layers"]):
        prefix = f"{body}.layers.{index}"
        yield _norm(f"{prefix}.input_layernorm", hidden, config)
        yield from _mixer(prefix, index, config)
        yield _norm(f"{prefix}.post_attention_layernorm", hidden, config)
        yield from _feed_forward(prefix, index, config)
    yield _norm(f"{body}.norm", hidden, config)

    # One tensor stands for each part that plain text generation leaves unused.
    if _is_qwen_hybrid(config):
        yield _norm("mtp.norm", hidden, config)
    if "text_config" in config:
        yield Tensor("model.visual.merger.norm.weight", (hidden,), Role.NORM)


def tensors_of(config: Config) -> list[Tensor]:
    return list(_tensors(text_config(config)))


def shards(config: Config, most: int = 20) -> dict[str, list[Tensor]]:
    """The tensors in files of about equal size."""
    tensors = tensors_of(config)
    share = sum(math.prod(tensor.shape) for tensor in tensors) / most
    groups: list[list[Tensor]] = [[]]
    filled = 0
    for tensor in tensors:
        if filled >= share:
            groups.append([])
            filled = 0
        groups[-1].append(tensor)
        filled += math.prod(tensor.shape)
    return {f"model-{number:05}-of-{len(groups):05}.safetensors": group for number, group in enumerate(groups, 1)}


def write_config_and_index(folder: Path, config: Config, files: dict[str, list[Tensor]]) -> None:
    weight_map = {tensor.name: file for file, tensors in files.items() for tensor in tensors}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
