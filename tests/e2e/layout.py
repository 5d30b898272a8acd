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
    AMPLIFIED_OUTPUT = auto()  # The same for routed experts, where the router or a norm scales their sum up.
    NORM = auto()
    OFFSET_NORM = auto()  # Stored as its difference from one.
    FILTER = auto()
    DECAY_LOG_RATE = auto()
    DECAY_BIAS = auto()
    SELECTION_BIAS = auto()
    UNUSED = auto()  # By plain text generation.


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    role: Role
    is_fp32: bool = False  # Or else BF16.
    padding: int = 0  # Zeros at the end, which the shape includes.


def text_config(config: Config) -> Config:
    """The settings of the language model, which a multimodal checkpoint nests."""
    nested: Config = config.get("text_config", {})
    return config | nested


def _is_qwen_hybrid(config: Config) -> bool:
    return "linear_num_value_heads" in config


def _is_k3(config: Config) -> bool:
    return "attn_res_block_size" in config


def _is_llama4(config: Config) -> bool:
    return "interleave_moe_layer_step" in config


def _norm(module: str, size: int, config: Config) -> Tensor:
    return Tensor(f"{module}.weight", (size,), Role.OFFSET_NORM if _is_qwen_hybrid(config) else Role.NORM)


def _mlp(
    prefix: str, hidden: int, width: int, names: str = "gate_proj up_proj down_proj", output: Role = Role.OUTPUT
) -> Iterator[Tensor]:
    gate, up, down = names.split()
    yield Tensor(f"{prefix}.{gate}.weight", (width, hidden), Role.INPUT)
    yield Tensor(f"{prefix}.{up}.weight", (width, hidden), Role.INPUT)
    yield Tensor(f"{prefix}.{down}.weight", (hidden, width), output)


def _delta_attention(prefix: str, config: Config) -> Iterator[Tensor]:
    hidden, linear, is_k3 = config["hidden_size"], config["linear_attn_config"], _is_k3(config)
    heads, size, taps = linear["num_heads"], linear["head_dim"], linear["short_conv_kernel_size"]
    for part in "qkv":
        yield Tensor(f"{prefix}.{part}_proj.weight", (heads * size, hidden), Role.INPUT)
        yield Tensor(f"{prefix}.{part}_conv1d.weight", (heads * size, 1, taps), Role.FILTER, is_fp32=is_k3)
    for part in "f" if is_k3 else "fg":
        yield Tensor(f"{prefix}.{part}_a_proj.weight", (size, hidden), Role.INPUT)
        yield Tensor(f"{prefix}.{part}_b_proj.weight", (heads * size, size), Role.INPUT)
    if is_k3:
        yield Tensor(f"{prefix}.g_proj.weight", (heads * size, hidden), Role.INPUT)
        yield Tensor(f"{prefix}.A_log", (size,), Role.DECAY_LOG_RATE, is_fp32=True, padding=size - heads)
    else:
        yield Tensor(f"{prefix}.A_log", (1, 1, heads, 1), Role.DECAY_LOG_RATE, is_fp32=True)
    yield Tensor(f"{prefix}.dt_bias", (heads * size,), Role.DECAY_BIAS, is_fp32=True)
    yield Tensor(f"{prefix}.b_proj.weight", (heads, hidden), Role.INPUT)
    yield Tensor(f"{prefix}.o_norm.weight", (size,), Role.NORM, is_fp32=is_k3)
    yield Tensor(f"{prefix}.o_proj.weight", (hidden, heads * size), Role.OUTPUT)


def _latent_attention(prefix: str, config: Config) -> Iterator[Tensor]:
    hidden, heads, latent = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    key, shared, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    if rank := config["q_lora_rank"]:
        yield Tensor(f"{prefix}.q_a_proj.weight", (rank, hidden), Role.INPUT)
        yield Tensor(f"{prefix}.q_a_layernorm.weight", (rank,), Role.NORM)
        yield Tensor(f"{prefix}.q_b_proj.weight", (heads * (key + shared), rank), Role.INPUT)
    else:
        yield Tensor(f"{prefix}.q_proj.weight", (heads * (key + shared), hidden), Role.INPUT)
    yield Tensor(f"{prefix}.kv_a_proj_with_mqa.weight", (latent + shared, hidden), Role.INPUT)
    yield Tensor(f"{prefix}.kv_a_layernorm.weight", (latent,), Role.NORM)
    yield Tensor(f"{prefix}.kv_b_proj.weight", (heads * (key + value), latent), Role.INPUT)
    yield Tensor(f"{prefix}.o_proj.weight", (hidden, heads * value), Role.OUTPUT)
    if config.get("mla_use_output_gate"):
        yield Tensor(f"{prefix}.g_proj.weight", (heads * value, hidden), Role.INPUT)
    if config["model_type"] == "kimi_k2" and "text_config" not in config:
        yield Tensor(f"{prefix}.rotary_emb.inv_freq", (56,), Role.UNUSED)


def _sigmoid_router(prefix: str, count: int, hidden: int, bias_is_fp32: bool) -> Iterator[Tensor]:
    yield Tensor(f"{prefix}.gate.weight", (count, hidden), Role.INPUT)
    yield Tensor(f"{prefix}.gate.e_score_correction_bias", (count,), Role.SELECTION_BIAS, is_fp32=bias_is_fp32)


def _kimi_experts(prefix: str, config: Config) -> Iterator[Tensor]:
    hidden, count, width = config["hidden_size"], config["num_experts"], config["moe_intermediate_size"]
    latent = config.get("routed_expert_hidden_size")
    yield from _sigmoid_router(prefix, count, hidden, bias_is_fp32=_is_k3(config))
    for expert in range(count):
        yield from _mlp(f"{prefix}.experts.{expert}", latent or hidden, width, "w1 w3 w2", Role.AMPLIFIED_OUTPUT)
    if latent:
        yield Tensor(f"{prefix}.routed_expert_down_proj.weight", (latent, hidden), Role.INPUT)
        yield Tensor(f"{prefix}.routed_expert_norm.weight", (latent,), Role.NORM)
        yield Tensor(f"{prefix}.routed_expert_up_proj.weight", (hidden, latent), Role.AMPLIFIED_OUTPUT)
    yield from _mlp(f"{prefix}.shared_experts", hidden, width * config["num_shared_experts"])


def _deepseek_experts(prefix: str, config: Config) -> Iterator[Tensor]:
    hidden, count, width = config["hidden_size"], config["n_routed_experts"], config["moe_intermediate_size"]
    yield from _sigmoid_router(prefix, count, hidden, bias_is_fp32=True)
    for expert in range(count):
        yield from _mlp(f"{prefix}.experts.{expert}", hidden, width, output=Role.AMPLIFIED_OUTPUT)
    yield from _mlp(f"{prefix}.shared_experts", hidden, width * config["n_shared_experts"])


def _llama4_experts(prefix: str, config: Config) -> Iterator[Tensor]:
    hidden, count, width = config["hidden_size"], config["num_local_experts"], config["intermediate_size"]
    yield Tensor(f"{prefix}.router.weight", (count, hidden), Role.INPUT)
    if "quantization_config" in config:
        for expert in range(count):
            yield from _mlp(f"{prefix}.experts.{expert}", hidden, width)
    else:  # These stacks are transposed.
        yield Tensor(f"{prefix}.experts.gate_up_proj", (count, hidden, 2 * width), Role.INPUT)
        yield Tensor(f"{prefix}.experts.down_proj", (count, width, hidden), Role.OUTPUT)
    yield from _mlp(f"{prefix}.shared_expert", hidden, width)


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
    if config["model_type"] == "qwen3_next" or "quantization_config" in config:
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
    if config["model_type"].startswith("qwen"):
        for part in "qk":
            yield _norm(f"{prefix}.{part}_norm", size, config)
    yield Tensor(f"{prefix}.o_proj.weight", (hidden, heads * size), Role.OUTPUT)


def _mixer(prefix: str, index: int, config: Config) -> Iterator[Tensor]:
    if config["model_type"] == "kimi_linear":
        is_linear = index + 1 in config["linear_attn_config"]["kda_layers"]
        return (_delta_attention if is_linear else _latent_attention)(f"{prefix}.self_attn", config)
    if "kv_lora_rank" in config:
        return _latent_attention(f"{prefix}.self_attn", config)
    if (index + 1) % config.get("full_attention_interval", 1):
        return _gated_delta_net(f"{prefix}.linear_attn", config)
    return _grouped_attention(f"{prefix}.self_attn", config)


def _feed_forward(prefix: str, index: int, config: Config) -> Iterator[Tensor]:
    if _is_llama4(config):
        if (index + 1) % config["interleave_moe_layer_step"]:
            return _mlp(f"{prefix}.feed_forward", config["hidden_size"], config["intermediate_size_mlp"])
        return _llama4_experts(f"{prefix}.feed_forward", config)
    if "moe_intermediate_size" not in config or index < config.get("first_k_dense_replace", 0):
        return _mlp(f"{prefix}.mlp", config["hidden_size"], config["intermediate_size"])
    if _is_qwen_hybrid(config):
        return _softmax_experts(f"{prefix}.mlp", config)
    if "n_routed_experts" in config:
        return _deepseek_experts(f"{prefix}.mlp", config)
    return _kimi_experts(f"{prefix}.block_sparse_moe", config)


def _residual_mix(site: str, config: Config) -> Iterator[Tensor]:
    if _is_k3(config):
        yield Tensor(f"{site}_res_norm.weight", (config["hidden_size"],), Role.NORM)
        yield Tensor(f"{site}_res_proj.weight", (1, config["hidden_size"]), Role.INPUT)


def layer_tensors(prefix: str, index: int, config: Config) -> Iterator[Tensor]:
    hidden = config["hidden_size"]
    yield from _residual_mix(f"{prefix}.self_attention", config)
    yield _norm(f"{prefix}.input_layernorm", hidden, config)
    yield from _mixer(prefix, index, config)
    yield from _residual_mix(f"{prefix}.mlp", config)
    yield _norm(f"{prefix}.post_attention_layernorm", hidden, config)
    yield from _feed_forward(prefix, index, config)


class MtpNames(NamedTuple):
    """The modules of a head for multi-token prediction."""

    embedding_norm: str
    feature_norm: str
    join: str
    layer: str
    norm: str


def mtp_names(config: Config) -> MtpNames:
    if _is_qwen_hybrid(text_config(config)):
        parts = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0", "norm"
        return MtpNames(*(f"mtp.{part}" for part in parts))
    layer = f"model.layers.{config['num_hidden_layers']}"
    return MtpNames(f"{layer}.enorm", f"{layer}.hnorm", f"{layer}.eh_proj", layer, f"{layer}.shared_head.norm")


def mtp_tensors(config: Config) -> Iterator[Tensor]:
    """Nothing, for a model without such a head."""
    config = text_config(config)
    is_qwen, hidden = _is_qwen_hybrid(config), config["hidden_size"]
    if not config.get("mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers", is_qwen):
        return
    names = mtp_names(config)
    for module in names.embedding_norm, names.feature_norm, names.norm:
        yield _norm(module, hidden, config)
    yield Tensor(f"{names.join}.weight", (hidden, 2 * hidden), Role.INPUT)
    yield from layer_tensors(names.layer, config["num_hidden_layers"], config | {"full_attention_interval": 1})
    if not is_qwen:
        for copy in "embed_tokens", "shared_head.head":
            yield Tensor(f"{names.layer}.{copy}.weight", (config["vocab_size"], hidden), Role.UNUSED)


def _unused(config: Config) -> Iterator[Tensor]:
    """One tensor stands for each part that reads images."""
    hidden = config["hidden_size"]
    vectors = []
    if _is_qwen_hybrid(config):
        vectors += ["model.visual.merger.norm"] if "text_config" in config else []
    elif _is_llama4(config):
        vectors += ["vision_model.layernorm_pre", "multi_modal_projector.linear_1"]
    elif "text_config" in config:
        vectors += ["vision_tower.encoder.final_layernorm", "mm_projector.pre_norm"]
    yield from (Tensor(f"{module}.weight", (hidden,), Role.UNUSED) for module in vectors)


def _tensors(config: Config) -> Iterator[Tensor]:
    body, head = "model", "lm_head"
    if "text_config" in config and _is_qwen_hybrid(config):
        body = "model.language_model"
    elif "text_config" in config:
        body, head = "language_model.model", "language_model.lm_head"
    table, tied = (config["vocab_size"], config["hidden_size"]), config.get("tie_word_embeddings", False)
    yield Tensor(f"{body}.embed_tokens.weight", table, Role.HEAD if tied else Role.EMBEDDING)
    if not tied:
        yield Tensor(f"{head}.weight", table, Role.HEAD)
    for index in range(config["num_hidden_layers"]):
        yield from layer_tensors(f"{body}.layers.{index}", index, config)
    yield from _residual_mix(f"{body}.output_attn", config)
    yield _norm(f"{body}.norm", config["hidden_size"], config)
    yield from _unused(config)


def tensors_of(config: Config) -> list[Tensor]:
    """Without those of an MTP head. Quantised matrices appear as they are before packing."""
    return list(_tensors(text_config(config)))


def shards(config: Config, most: int = 20) -> dict[str, list[Tensor]]:
    """The tensors in files of about equal size."""
    tensors = [*tensors_of(config), *mtp_tensors(config)]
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


def write_config_and_index(folder: Path, config: Config, files: dict[str, list[str]]) -> None:
    weight_map = {name: file for file, names in files.items() for name in names}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
