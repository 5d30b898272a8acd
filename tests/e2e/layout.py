"""The tensors of a checkpoint, as its publishers name and shape them on disk."""

import json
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
    FILTER = auto()
    DECAY_LOG_RATE = auto()
    DECAY_BIAS = auto()
    SELECTION_BIAS = auto()


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    role: Role

    @property
    def is_fp32(self) -> bool:
        """All others are BF16."""
        return self.role in (Role.DECAY_LOG_RATE, Role.DECAY_BIAS)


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
    yield Tensor(f"{prefix}.A_log", (1, 1, heads, 1), Role.DECAY_LOG_RATE)
    yield Tensor(f"{prefix}.dt_bias", (heads * size,), Role.DECAY_BIAS)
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


def _experts(prefix: str, config: Config) -> Iterator[Tensor]:
    hidden, count, width = config["hidden_size"], config["num_experts"], config["moe_intermediate_size"]
    yield Tensor(f"{prefix}.gate.weight", (count, hidden), Role.INPUT)
    yield Tensor(f"{prefix}.gate.e_score_correction_bias", (count,), Role.SELECTION_BIAS)
    for expert in range(count):
        yield from _mlp(f"{prefix}.experts.{expert}", hidden, width, "w1 w3 w2")
    yield from _mlp(f"{prefix}.shared_experts", hidden, width)


def _grouped_attention(prefix: str, config: Config) -> Iterator[Tensor]:
    hidden, heads, kv_heads = config["hidden_size"], config["num_attention_heads"], config["num_key_value_heads"]
    size = config.get("head_dim", hidden // heads)
    yield Tensor(f"{prefix}.q_proj.weight", (heads * size, hidden), Role.INPUT)
    for part in "kv":
        yield Tensor(f"{prefix}.{part}_proj.weight", (kv_heads * size, hidden), Role.INPUT)
    if config["model_type"] == "qwen3":
        for part in "qk":
            yield Tensor(f"{prefix}.{part}_norm.weight", (size,), Role.NORM)
    yield Tensor(f"{prefix}.o_proj.weight", (hidden, heads * size), Role.OUTPUT)


def _layer(index: int, config: Config) -> Iterator[Tensor]:
    prefix, hidden = f"model.layers.{index}", config["hidden_size"]
    yield Tensor(f"{prefix}.input_layernorm.weight", (hidden,), Role.NORM)
    yield Tensor(f"{prefix}.post_attention_layernorm.weight", (hidden,), Role.NORM)
    if config["model_type"] != "kimi_linear":
        yield from _grouped_attention(f"{prefix}.self_attn", config)
    elif index + 1 in config["linear_attn_config"]["kda_layers"]:
        yield from _delta_attention(f"{prefix}.self_attn", config)
    else:
        yield from _latent_attention(f"{prefix}.self_attn", config)
    if "num_experts" in config and index >= config["first_k_dense_replace"]:
        yield from _experts(f"{prefix}.block_sparse_moe", config)
    else:
        yield from _mlp(f"{prefix}.mlp", hidden, config["intermediate_size"])


def shards(config: Config, tensors_per_file: int) -> dict[str, list[Tensor]]:
    """The tensors by file, in the model's order."""
    table = (config["vocab_size"], config["hidden_size"])
    tied = config["tie_word_embeddings"]
    tensors = [Tensor("model.embed_tokens.weight", table, Role.HEAD if tied else Role.EMBEDDING)]
    if not tied:
        tensors.append(Tensor("lm_head.weight", table, Role.HEAD))
    for index in range(config["num_hidden_layers"]):
        tensors.extend(_layer(index, config))
    tensors.append(Tensor("model.norm.weight", table[1:], Role.NORM))
    groups = [tensors[start : start + tensors_per_file] for start in range(0, len(tensors), tensors_per_file)]
    return {f"model-{number:05}-of-{len(groups):05}.safetensors": group for number, group in enumerate(groups, 1)}


def write_config_and_index(folder: Path, config: Config, files: dict[str, list[Tensor]]) -> None:
    weight_map = {tensor.name: file for file, tensors in files.items() for tensor in tensors}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
