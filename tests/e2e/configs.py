"""The configs of tiny models, with the published keys."""

TOKENIZER_SIZE = 512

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


def multimodal(model_type, text):
    return {"model_type": model_type, "tie_word_embeddings": False, "text_config": text}


def kimi_k3_config(**settings):
    """Three vectors are saved. SiTU's bounds are tighter than the published ones, so that small values meet them."""
    text = kimi_linear_config(
        "KMKMM",
        heads=12,
        hidden_size=384,
        intermediate_size=256,
        q_lora_rank=256,
        mla_use_output_gate=True,
        hidden_act="situ",
        activation_situ_beta=1.5,
        activation_situ_linear_beta=2.5,
        attn_res_block_size=2,
        routed_expert_hidden_size=256,
        latent_moe_use_norm=True,
        moe_intermediate_size=128,
        num_experts=14,
        num_experts_per_token=4,
        num_shared_experts=2,
        routed_scaling_factor=1.0,
        topk_method="noaux_tc",
        use_grouped_topk=True,
        **settings,
    )
    text["max_position_embeddings"] = text.pop("model_max_length")
    text["linear_attn_config"] |= {"gate_lower_bound": -5.0, "use_full_rank_gate": True}
    return multimodal("kimi_k3", text)


def deepseek_config(model_type, factor, beta_fast, **settings):
    """Kimi K2's settings, unless `settings` says otherwise. `factor` and `beta_fast` are YaRN's."""
    return COMMON | {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": model_type,
        "num_hidden_layers": 3,
        "num_nextn_predict_layers": 0,
        "hidden_size": 256,
        "intermediate_size": 384,
        "rms_norm_eps": 1e-6,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "q_lora_rank": 384,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "max_position_embeddings": 4096 * factor,
        "rope_theta": 50000.0,
        "rope_scaling": {
            "type": "yarn",
            "factor": factor,
            "beta_fast": beta_fast,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 4096,
        },
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "moe_intermediate_size": 128,
        "n_routed_experts": 12,
        "n_shared_experts": 1,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.827,
        **settings,
    }


def kimi_k25_config(**settings):
    text = deepseek_config("kimi_k2", 64, 32.0, rms_norm_eps=1e-5, moe_intermediate_size=256, **settings)
    return multimodal("kimi_k25", text)


def llama4_config(**settings):
    """The fourth layer has no RoPE. Short prompts cross chunks, and meet several of the query's temperatures."""
    text = COMMON | {
        "model_type": "llama4_text",
        "num_hidden_layers": 4,
        "max_position_embeddings": 2048,
        "hidden_size": 256,
        "intermediate_size": 256,
        "intermediate_size_mlp": 384,
        "num_attention_heads": 10,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rope_theta": 500000.0,
        "floor_scale": 24,
        "num_experts_per_tok": 1,
        **settings,
    }
    return multimodal("llama4", text)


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


def compressed_tensors(format_name, weights, activations=None, ignore=()):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations, "output_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": format_name,
        "config_groups": {"group_0": group},
        "ignore": ["re:.*lm_head", *ignore],
        "kv_cache_scheme": None,
    }


FP8 = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False}
FOUR_BITS = {"num_bits": 4, "symmetric": True, "dynamic": False, "strategy": "group", "group_size": 32}
ALL_BUT_EXPERTS = ["re:.*self_attn.*", "re:.*shared_expert.*", r"re:.*(mlp|feed_forward)\.(gate|up|down)_proj.*"]

BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
TENSOR_FP8 = compressed_tensors("float-quantized", FP8 | {"strategy": "tensor"}, FP8 | {"strategy": "tensor"})
CHANNEL_FP8 = compressed_tensors(
    "float-quantized", FP8 | {"strategy": "channel"}, FP8 | {"strategy": "token", "dynamic": True}
)
INT4 = compressed_tensors("pack-quantized", FOUR_BITS | {"type": "int"}, ignore=ALL_BUT_EXPERTS)
MXFP4 = compressed_tensors(
    "mxfp4-pack-quantized", FOUR_BITS | {"type": "float", "scale_dtype": "torch.uint8"}, ignore=ALL_BUT_EXPERTS
)

KIMI_K2 = deepseek_config("kimi_k2", 32, 1.0)
DEEPSEEK_V3 = deepseek_config(
    "deepseek_v3",
    40,
    32.0,
    rope_theta=10000,
    first_k_dense_replace=2,
    num_nextn_predict_layers=1,
    n_routed_experts=32,
    n_group=8,
    topk_group=2,
    routed_scaling_factor=2.5,
)
MAVERICK = llama4_config(
    attention_chunk_size=128, interleave_moe_layer_step=2, num_local_experts=8, use_qk_norm=False, rope_scaling=None
)
SCOUT = llama4_config(
    attention_chunk_size=64,
    interleave_moe_layer_step=1,
    num_local_experts=4,
    use_qk_norm=True,
    attn_scale=1.0,  # The effect of the default, 0.1, is no larger than that of rounding to BF16.
    no_rope_layers=[],
    rope_scaling=TINY["llama"]["rope_scaling"] | {"factor": 16.0, "high_freq_factor": 1.0},
)

# The models that are published in quantised form, with and without it. `quantization_config` is where they keep it.
LARGE_FAMILIES = {
    "kimi_k3": kimi_k3_config(),
    "kimi_k3_mxfp4": kimi_k3_config(quantization_config=MXFP4),
    "kimi_k2": KIMI_K2,
    "kimi_k2_fp8": KIMI_K2 | {"quantization_config": BLOCK_FP8},
    "kimi_k25": kimi_k25_config(),
    "kimi_k25_int4": kimi_k25_config(quantization_config=INT4),
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v3_fp8": DEEPSEEK_V3 | {"quantization_config": BLOCK_FP8},
    "maverick": MAVERICK,
    "maverick_fp8": MAVERICK | {"quantization_config": CHANNEL_FP8 | {"ignore": ["re:.*lm_head", *ALL_BUT_EXPERTS]}},
    "scout": SCOUT,
    "llama_tensor_fp8": TINY["llama"] | {"quantization_config": TENSOR_FP8},
    "llama_channel_fp8": TINY["llama"] | {"quantization_config": CHANNEL_FP8},
    "qwen3_next_fp8": TINY["qwen3_next"] | {"quantization_config": BLOCK_FP8},
    "qwen3_5_moe_fp8": TINY["qwen3_5_moe"] | {"quantization_config": BLOCK_FP8},
}
