"""Tiny drafters in their published layouts, each for one of the tiny targets in configs.py."""

import json
import random
from typing import NamedTuple

import torch
from checkpoints import random_values, write_model, write_tokenizer
from configs import KIMI_K2, LARGE_FAMILIES, TINY
from layout import Role, Tensor, layer_tensors, text_config
from safetensors.torch import save_file

TARGETS = TINY | LARGE_FAMILIES
MASK_TOKEN = 500
FAVOURITE_TOKENS = [3, 4]


class Mtp(NamedTuple):
    target: str
    method = "mtp"


class Eagle3(NamedTuple):
    """The fields after `config` say what it means, apart from any reading of it."""

    target: str
    config: dict
    taps: tuple[int, ...]  # The layers whose input it reads. Without any, it reads what the target's head does.
    layer: str = "layers.0"
    own: tuple[str, ...] = ("lm_head",)  # The ends that it stores.
    method = "eagle3"


class Block(NamedTuple):
    target: str
    config: dict
    taps: tuple[int, ...]
    size: int
    anchor_drafts: bool
    layers: tuple[tuple[bool, int], ...] = ((False, 0), (False, 0))  # Whether each is causal, and its window.
    taps_mixes: bool = False
    own: tuple[str, ...] = ()
    modules: tuple[str, str, str] = ("fc", "hidden_norm", "norm")
    heads: tuple[str, str] = ("markov_head.", "confidence_head.proj")
    method = "dflash"


def settings_of(drafter):
    """All of a separate drafter's keys, wherever its dialect puts them."""
    sections = "transformer_layer_config", "eagle_config", "dflash_config"
    return drafter.config | {key: value for name in sections for key, value in drafter.config.get(name, {}).items()}


def layers_config(target, model_type, layers, **settings):
    text = text_config(TARGETS[target])
    return {
        "model_type": model_type,
        "hidden_size": text["hidden_size"],
        "vocab_size": text["vocab_size"],
        "num_hidden_layers": layers,
        "intermediate_size": 384,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 2048,
        **settings,
    }


def grouped(target, model_type, layers, heads, kv_heads, head_size, **settings):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_size, "rope_theta": 1e4}
    return layers_config(target, model_type, layers, **sizes | settings)


def latent(target, model_type, layers, **settings):
    sizes = {key: value for key, value in KIMI_K2.items() if key.endswith(("_lora_rank", "_head_dim", "_heads"))}
    return layers_config(target, model_type, layers, **sizes | settings)


def yarn(factor, **settings):
    """The original context is short, so that short prompts meet slowed channels that turn noticeably."""
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": 64, **settings}


def speculator(kind, architecture, layers, **settings):
    return {
        "architectures": [architecture],
        "speculators_model_type": kind,
        "transformer_layer_config": layers,
    } | settings


def block(architecture, layers, nested=None, **top):
    return layers | {"architectures": [architecture]} | top | ({"dflash_config": nested} if nested else {})


SPECFORGE_EAGLE = {"architectures": ["LlamaForCausalLMEagle3"]}
SLIDING, FULL = "sliding_attention", "full_attention"
MASK = {"mask_token_id": MASK_TOKEN}
HEADS = {"markov_rank": 64, "enable_confidence_head": True, "confidence_head_with_markov": True}
K3_DSPARK = MASK | HEADS | {"target_layer_ids": [0, 1, 4], "num_target_layers": 3, "target_num_hidden_layers": 5}
K3_MODULES = "context_proj", "context_norm", "final_norm"

DRAFTERS = {
    **{
        f"mtp_{target}": Mtp(target)
        for target in ("qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_fp8", "deepseek_v3", "deepseek_v3_fp8")
    },
    "eagle3_specforge": Eagle3(
        "qwen3_next",
        grouped("qwen3_next", "llama", 1, 8, 2, 256, draft_vocab_size=384)
        | SPECFORGE_EAGLE
        | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}},
        taps=(1, 2, 3),
        layer="midlayer",
    ),
    "eagle3_torchspec": Eagle3(
        "kimi_k25",
        grouped("kimi_k25", "llama", 1, 4, 4, 128, eagle_aux_hidden_state_layer_ids=[0, 1, 2])
        | SPECFORGE_EAGLE
        | {"rope_scaling": yarn(64.0, beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0)},
        taps=(0, 1, 2),
        layer="midlayer",
        own=("embed_tokens", "lm_head"),
    ),
    "eagle3_speculators": Eagle3(
        "kimi_linear",
        speculator(
            "eagle3",
            "Eagle3Speculator",
            grouped("kimi_linear", "qwen3", 1, 4, 2, 128),
            draft_vocab_size=256,
            eagle_aux_hidden_state_layer_ids=[1, 2, 4],
            norm_before_residual=True,
            norm_before_fc=True,
        ),
        taps=(1, 2, 4),
        own=("embed_tokens", "lm_head"),
    ),
    "eagle3_untapped": Eagle3(
        "llama",
        grouped("llama", "llama", 1, 4, 1, 64, rope_scaling=TINY["llama"]["rope_scaling"])
        | SPECFORGE_EAGLE
        | {"eagle_config": {"use_aux_hidden_state": False}},
        taps=(),
        own=(),
    ),
    "eagle3_mla": Eagle3(
        "kimi_k25",
        latent("kimi_k25", "kimi_k2", 1, rope_theta=5e4, fc_norm=True, norm_output=True)
        | {"architectures": ["Eagle3DeepseekV2ForCausalLM"], "rope_scaling": KIMI_K2["rope_scaling"]}
        | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2], "use_aux_hidden_state": True}},
        taps=(1, 2, 3),
        own=("embed_tokens", "lm_head"),
    ),
    "dflash": Block(
        "qwen3_5_moe",
        block(
            "DFlashDraftModel",
            grouped("qwen3_5_moe", "qwen3", 2, 8, 2, 128, layer_types=[FULL, FULL]),
            MASK | {"target_layer_ids": [0, 2]},
            block_size=16,
            num_target_layers=4,
        ),
        taps=(1, 3),
        size=16,
        anchor_drafts=False,
    ),
    "dflash_sliding": Block(
        "kimi_k25",
        block(
            "DFlashDraftModel",
            grouped("kimi_k25", "qwen3", 2, 8, 1, 128, layer_types=[SLIDING, FULL], sliding_window=24),
            MASK | {"target_layer_ids": [0, 1], "block_size": 5},
            use_sliding_window=True,
            num_target_layers=3,
        ),
        taps=(1, 2),
        size=5,
        anchor_drafts=False,
        layers=((True, 24), (False, 0)),
    ),
    "dspark_specforge": Block(
        "kimi_k3",
        block(
            "DSparkDraftModel",
            grouped("kimi_k3", "qwen3", 2, 8, 2, 64, rope_parameters=yarn(16.0, rope_theta=1e4)),
            MASK | HEADS | {"target_layer_ids": [0, 1, 4], "projector_type": "dspark", "markov_head_type": "gated"},
            block_size=7,
            num_target_layers=5,
        ),
        taps=(1, 2, 5),
        size=7,
        anchor_drafts=True,
        taps_mixes=True,
    ),
    # Like Nemotron's: causal, with windows, and without a draft from the anchor's slot.
    "dspark_deepspec": Block(
        "kimi_linear",
        block(
            "Qwen3DSparkModel",
            grouped("kimi_linear", "qwen3", 2, 16, 1, 128, **MASK, **HEADS),
            {"causal": True, "use_swa": True, "swa_window_size": 70, "sample_from_anchor": False},
            block_size=8,
            target_layer_ids=[0, 2, 3],
        ),
        taps=(1, 3, 4),
        size=8,
        anchor_drafts=False,
        layers=((True, 70), (True, 70)),
        own=("embed_tokens", "lm_head"),
    ),
    # The window is shorter than the block.
    "dspark_speculators": Block(
        "qwen3_5",
        speculator(
            "dspark",
            "DSparkSpeculator",
            grouped(
                "qwen3_5", "qwen3", 2, 4, 2, 256, layer_types=[FULL, SLIDING], sliding_window=5, use_sliding_window=True
            ),
            **MASK | HEADS,
            draft_vocab_size=320,
            aux_hidden_state_layer_ids=[1, 2],
            block_size=8,
            sliding_window_non_causal=True,
        ),
        taps=(1, 2),
        size=8,
        anchor_drafts=True,
        layers=((False, 0), (False, 5)),
        own=("lm_head",),
    ),
    "dspark_tensorrt": Block(
        "qwen3",
        block(
            "DFlashDraftModel",
            grouped("qwen3", "qwen3", 1, 4, 2, 64),
            MASK | {"target_layer_ids": [0], "shift_label": True, "markov_rank": 128, "use_confidence_head": True},
            block_size=4,
        ),
        taps=(1,),
        size=4,
        anchor_drafts=True,
        layers=((False, 0),),
        heads=("", "confidence_proj"),
    ),
    "dspark_mla": Block(
        "kimi_k3",
        block(
            "K3DSparkModel",
            latent("kimi_k3", "k3_dspark", 2, **K3_DSPARK),
            rope_parameters=yarn(32.0, rope_theta=5e4, mscale=1.0, mscale_all_dim=1.0),
        ),
        taps=(1, 2, 5),
        size=7,
        anchor_drafts=True,
        own=("embed_tokens",),
        modules=K3_MODULES,
    ),
    "dspark_mla_causal": Block(
        "kimi_k3",
        block(
            "K3DSparkModel",
            latent("kimi_k3", "k3_dspark", 2, **K3_DSPARK, fc_norm=True, aux_hidden_stream="attn_res"),
            {"causal": True},
            block_size=5,
            rope_parameters=yarn(32.0, rope_theta=1e6, mscale=1.0, mscale_all_dim=0.0, attn_factor=0.7426255848312643),
        ),
        taps=(1, 2, 5),
        size=5,
        anchor_drafts=True,
        layers=((True, 0), (True, 0)),
        taps_mixes=True,
        modules=K3_MODULES,
    ),
}


def _norm(module, size):
    return Tensor(f"{module}.weight", (size,), Role.NORM)


def _linear_with_bias(module, rows, cols):
    return [Tensor(f"{module}.weight", (rows, cols), Role.INPUT), Tensor(f"{module}.bias", (rows,), Role.NORM)]


def _fusion(module, taps, settings):
    hidden = settings["hidden_size"]
    yield Tensor(f"{module}.weight", (hidden, taps * hidden), Role.INPUT)
    if settings.get("fc_norm"):
        yield from (_norm(f"fc_norm.{tap}", hidden) for tap in range(taps))
    if settings.get("norm_before_fc"):
        yield _norm("input_norm", taps * hidden)


def _eagle3_tensors(drafter, settings):
    hidden = settings["hidden_size"]
    if drafter.taps:
        yield from _fusion("fc", len(drafter.taps), settings)
    for tensor in layer_tensors(drafter.layer, 0, settings):
        reads_both = tensor.name.split(".")[-2] in ("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa")
        yield tensor._replace(shape=(tensor.shape[0], 2 * hidden)) if reads_both else tensor
    yield from (_norm(module, hidden) for module in (f"{drafter.layer}.hidden_norm", "norm"))


def _block_tensors(drafter, settings, head_rows):
    hidden, rank = settings["hidden_size"], settings.get("markov_rank", 0)
    (fusion, *norms), (markov, confidence) = drafter.modules, drafter.heads
    yield from _fusion(fusion, len(drafter.taps), settings)
    yield from (_norm(module, hidden) for module in norms)
    for index in range(settings["num_hidden_layers"]):
        yield from layer_tensors(f"layers.{index}", index, settings)
    if rank:
        yield Tensor(f"{markov}markov_w1.weight", (settings["vocab_size"], rank), Role.EMBEDDING)
        yield Tensor(f"{markov}markov_w2.weight", (head_rows, rank), Role.INPUT)
    if settings.get("markov_head_type") == "gated":
        yield from _linear_with_bias(f"{markov}gate_proj", rank, hidden + rank)
    if settings.get("enable_confidence_head") or settings.get("use_confidence_head"):
        yield from _linear_with_bias(confidence, 1, hidden + rank * settings.get("confidence_head_with_markov", 0))


def _vocabulary_maps(rows, vocabulary):
    """The rows of a reduced head stand for the first few tokens, and then for a sample of the others."""
    kept = max(FAVOURITE_TOKENS) + 1
    tokens = torch.tensor([*range(kept), *sorted(random.Random(0).sample(range(kept, vocabulary), rows - kept))])
    return {"d2t": tokens - torch.arange(rows), "t2d": torch.isin(torch.arange(vocabulary), tokens)}


def write_drafter(folder, drafter, values_of=random_values):
    """Writes an EAGLE-3, DFlash or DSpark drafter."""
    settings = settings_of(drafter)
    hidden, vocabulary = settings["hidden_size"], settings["vocab_size"]
    rows = settings.get("draft_vocab_size", vocabulary)
    ends = {"embed_tokens": ((vocabulary, hidden), Role.EMBEDDING), "lm_head": ((rows, hidden), Role.HEAD)}
    tensors = [Tensor(f"{end}.weight", *ends[end]) for end in drafter.own]
    is_eagle = isinstance(drafter, Eagle3)
    tensors += _eagle3_tensors(drafter, settings) if is_eagle else _block_tensors(drafter, settings, rows)
    # Values follow from names, and must differ from those of the target's tensors.
    contents = {t.name: values_of(t._replace(name=f"drafter.{t.name}"), "cpu").bfloat16() for t in tensors}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        contents | (_vocabulary_maps(rows, vocabulary) if rows < vocabulary else {}), folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(drafter.config))
    return folder


def agreeable_values(tensor, device):
    """Heads that mostly choose between two tokens, by the sign of one product."""
    values = random_values(tensor, device)
    if tensor.role == Role.HEAD:
        values[FAVOURITE_TOKENS] = 20 * torch.stack([values[0], -values[0]])
        values *= 0.1
    return values


def write_pair(folder, name, agreeable=False):
    """Writes a drafter's target with its tokenizer, and the drafter. Returns the former, and a --speculative-config.

    Random drafters hardly ever guess a greedy token. If the pair is `agreeable`, they guess about four in ten. At a
    temperature of 8 most drafts pass in any case, since drafter and target draw with the same noise.
    """
    drafter, values_of = DRAFTERS[name], agreeable_values if agreeable else random_values
    target = write_model(folder / "target", TARGETS[drafter.target], values_of=values_of)
    write_tokenizer(target)
    if isinstance(drafter, Mtp):
        return target, {"method": "mtp"}
    return target, {"method": drafter.method, "model": str(write_drafter(folder / "drafter", drafter, values_of))}
