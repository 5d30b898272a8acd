"""Kimi K3's text model in plain PyTorch, written from its equations, because transformers has none.

In BF16, what passes from one operation to the next is rounded. Norms, gates, the recurrence, the router, the activation
and the residual mix compute in fp32.
"""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

LATENT_EPSILON = 1e-6
KEPT_IN_FP32 = ("A_log", "dt_bias", "conv1d.weight", "o_norm.weight", "e_score_correction_bias")


def rms(x, epsilon):
    x = x.float()
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()


def l2(x):
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def norm(module, x, epsilon):
    return module.weight * rms(x, epsilon).to(x.dtype)


def convolve(module, x):
    """The last tap meets the current token."""
    taps, length = module.weight[:, 0].T, x.shape[1]
    padded = functional.pad(x.float(), (0, 0, len(taps) - 1, 0))
    return functional.silu(sum(tap * padded[:, at : at + length] for at, tap in enumerate(taps))).to(x.dtype)


def delta_rule(q, k, v, log_decay, beta):
    """Token by token. Arguments are [sequence, token, head, channel], and a head's state is [key, value]."""
    sequences, _, heads, size = q.shape
    by_token = (x.transpose(0, 1).flatten(1, 2).unsqueeze(2) for x in (q, k, v, log_decay.exp(), beta))
    state, outputs = q.new_zeros(sequences * heads, size, size), []
    for query, key, value, decay, rate in zip(*by_token, strict=True):
        state *= decay.mT
        state.addcmul_(key.mT, rate * (value - key @ state))
        outputs.append(query @ state)
    return torch.cat(outputs, 1).unflatten(0, (sequences, heads)).transpose(1, 2)


class KimiK3(nn.Module):
    """Its modules mirror the names of `weights`, which are the published ones without `language_model.`."""

    def __init__(self, config, weights, dtype):
        super().__init__()
        self.config, self.epsilon = config, config["rms_norm_eps"]
        for name, values in weights.items():
            *path, part = name.split(".")
            module = self
            for step in path:
                if not hasattr(module, step):
                    is_product = "_proj" in step or step in ("w1", "w2", "w3", "lm_head")
                    module.add_module(step, nn.Linear(1, 1, bias=False) if is_product else nn.Module())
                module = getattr(module, step)
            setattr(module, part, nn.Parameter(values if name.endswith(KEPT_IN_FP32) else values.to(dtype)))

    def forward(self, tokens, use_cache):
        assert not use_cache
        saved, running = [], self.model.embed_tokens.weight[tokens]
        for index in range(self.config["num_hidden_layers"]):
            layer = self.model.layers.get_submodule(str(index))
            x = self.mix(layer.self_attention_res_norm, layer.self_attention_res_proj, [*saved, running])
            if index % self.config["attn_res_block_size"] == 0:
                saved, running = [*saved, running], 0
            is_linear = index + 1 in self.config["linear_attn_config"]["kda_layers"]
            mixer = self.delta_attention if is_linear else self.latent_attention
            running = running + mixer(layer.self_attn, norm(layer.input_layernorm, x, self.epsilon))

            x = self.mix(layer.mlp_res_norm, layer.mlp_res_proj, [*saved, running])
            x = norm(layer.post_attention_layernorm, x, self.epsilon)
            is_dense = index < self.config["first_k_dense_replace"]
            running = running + (self.mlp(layer.mlp, x) if is_dense else self.experts(layer.block_sparse_moe, x))
        x = self.mix(self.model.output_attn_res_norm, self.model.output_attn_res_proj, [*saved, running])
        return SimpleNamespace(logits=self.lm_head(norm(self.model.norm, x, self.epsilon)))

    def mix(self, site_norm, site_proj, sources):
        stacked = torch.stack(sources)
        scores = rms(stacked, self.epsilon) @ (site_norm.weight.float() * site_proj.weight.float()).T
        return (scores.softmax(0) * stacked).sum(0).to(stacked.dtype)

    def delta_attention(self, block, x):
        linear = self.config["linear_attn_config"]
        heads, size = linear["num_heads"], linear["head_dim"]

        def by_head(values):
            return values.float().unflatten(-1, (heads, -1))

        q = by_head(convolve(block.q_conv1d, block.q_proj(x)))
        k = by_head(convolve(block.k_conv1d, block.k_proj(x)))
        v = by_head(convolve(block.v_conv1d, block.v_proj(x)))
        a = by_head(block.f_b_proj(block.f_a_proj(x)) + block.dt_bias)
        log_decay = linear["gate_lower_bound"] * (block.A_log[:heads, None].exp() * a).sigmoid()
        o = delta_rule(l2(q) * size**-0.5, l2(k), v, log_decay, by_head(block.b_proj(x)).sigmoid()).to(x.dtype)
        gated = block.o_norm.weight * rms(o, self.epsilon) * by_head(block.g_proj(x)).sigmoid()
        return block.o_proj(gated.flatten(-2).to(x.dtype))

    def latent_attention(self, block, x):
        heads, own = self.config["num_attention_heads"], self.config["qk_nope_head_dim"]

        def by_head(values):
            return values.unflatten(-1, (heads, -1)).transpose(1, 2)

        q = by_head(block.q_b_proj(norm(block.q_a_layernorm, block.q_a_proj(x), LATENT_EPSILON)))
        latent, shared_key = block.kv_a_proj_with_mqa(x).tensor_split([self.config["kv_lora_rank"]], -1)
        k, v = by_head(block.kv_b_proj(norm(block.kv_a_layernorm, latent, LATENT_EPSILON))).tensor_split([own], -1)
        k = torch.cat([k, shared_key[:, None].expand(-1, heads, -1, -1)], -1)
        o = functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(-2)
        return block.o_proj(o * block.g_proj(x).sigmoid())

    def situ(self, gate, up):
        gate_bound, up_bound = self.config["activation_situ_beta"], self.config["activation_situ_linear_beta"]
        gated = gate_bound * (gate.float() / gate_bound).tanh() * gate.float().sigmoid()
        return (gated * up_bound * (up.float() / up_bound).tanh()).to(gate.dtype)

    def mlp(self, block, x):
        return block.down_proj(self.situ(block.gate_proj(x), block.up_proj(x)))

    def experts(self, block, x):
        rows = x.flatten(0, 1)
        scores = (rows.float() @ block.gate.weight.float().T).sigmoid()
        picked = (scores + block.gate.e_score_correction_bias).topk(self.config["num_experts_per_token"]).indices
        weights = scores.gather(1, picked)
        weights = self.config["routed_scaling_factor"] * weights / (weights.sum(1, keepdim=True) + 1e-20)

        latent = block.routed_expert_down_proj(rows)
        total = torch.zeros_like(latent, dtype=torch.float32)
        for index in picked.unique().tolist():
            expert, (tokens, ranks) = block.experts.get_submodule(str(index)), torch.where(picked == index)
            outputs = expert.w2(self.situ(expert.w1(latent[tokens]), expert.w3(latent[tokens])))
            total.index_add_(0, tokens, outputs * weights[tokens, ranks, None])
        routed = block.routed_expert_up_proj(norm(block.routed_expert_norm, total.to(x.dtype), self.epsilon))
        return routed.view_as(x) + self.mlp(block.shared_experts, x)
