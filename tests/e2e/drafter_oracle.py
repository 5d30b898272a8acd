"""What each kind of drafter should predict, from the streams of the target's oracle.

An MTP head's layer is transformers' own. EAGLE-3, DFlash and DSpark are written from their equations, with
transformers' rotary embeddings. All of a sequence's proposals share one pass, in which a mask keeps them apart.
"""

import contextlib
import math
from typing import NamedTuple
from unittest import mock

import torch
from drafters import MASK_TOKEN, TARGETS, Eagle3, Mtp, settings_of
from formats import read_weights
from kimi_k3 import KimiK3, rms
from layout import mtp_names, mtp_tensors, tensors_of
from oracle import NEVER_QUANTIZED, build, by_precision, fp8_linear
from safetensors.torch import load_file
from torch.nn import functional
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding, rotate_half


class Streams(NamedTuple):
    """For each token of a sequence. The lists have the input of each layer, and then that of the last norm."""

    sums: list[torch.Tensor]
    mixes: list[torch.Tensor]  # With attention residuals.
    normed: torch.Tensor | None  # What the head reads.


def streams_of(model, tokens):
    sums, mixes = [], []
    if isinstance(model, KimiK3):
        mix = model.mix

        def recorded(norm, projection, sources):
            sums.append(sources[-1][0])
            mixes.append(mix(norm, projection, sources))
            return mixes[-1]

        with mock.patch.object(model, "mix", recorded):
            model(tokens[None], use_cache=False)
        return Streams(sums[::2], [values[0] for values in mixes[::2]], None)
    with contextlib.ExitStack() as hooks:
        for module in (*model.model.layers, model.model.norm):
            hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs: sums.append(inputs[0][0])))
        normed = model.model(tokens[None], use_cache=False).last_hidden_state[0]
    return Streams(sums, mixes, normed)


def visibility(context, anchors, slots, causal=True):
    """The positions of the context's rows and then of each proposal's slots, and which of all these each row sees."""
    own = torch.arange(context, device=anchors.device)
    offsets = torch.arange(slots, device=anchors.device)
    positions = torch.cat([own, (anchors[:, None] + offsets).flatten()])
    proposal = torch.cat([torch.full_like(own, -1), torch.arange(len(anchors)).to(own).repeat_interleave(slots)])
    horizon = torch.cat([own + 1, anchors.repeat_interleave(slots)])
    in_block = (proposal[:, None] == proposal) & ((positions[:, None] >= positions) | (not causal))
    return positions, torch.where(proposal < 0, positions < horizon[:, None], in_block)


def chain_logits(step, features, tokens, anchors, drafts):
    """`step(features, tokens, positions, visible)` gives each row's logits, and the feature that it passes on."""
    context, depth = len(tokens) - 1, drafts.shape[1]
    positions, visible = visibility(context, anchors, depth - 1)
    rows = torch.cat([tokens[1:], drafts[:, :-1].flatten()])
    later = torch.arange(context, len(rows), device=tokens.device).view(len(anchors), depth - 1)
    predictors = torch.cat([anchors[:, None] - 1, later], 1)
    features = torch.cat([features[:context], features.new_zeros(later.numel(), features.shape[1])])
    for _ in range(depth):  # Each pass settles one more row of every proposal.
        logits, passed = step(features, rows, positions, visible)
        features[later] = passed[predictors[:, :-1]]
    return logits[predictors]


class MtpOracle:
    """The head is a model of one layer, whose input is not a plain embedding."""

    def __init__(self, drafter, folder, device):
        config = TARGETS[drafter.target]
        self.names = names = mtp_names(config)
        ends = [tensor for tensor in tensors_of(config) if tensor.name.endswith(("embed_tokens.weight", "head.weight"))]
        stored = read_weights(folder, config, [*ends, *mtp_tensors(config)])
        self.own = {module: stored.pop(f"{module}.weight").to(device) for module in names[:3]}
        weights = {"model.norm.weight": stored.pop(f"{names.norm}.weight")}
        weights |= {name.replace(names.layer, "model.layers.0"): values for name, values in stored.items()}
        is_qwen = names.layer.startswith("mtp")
        layer = {"full_attention_interval": 1} if is_qwen else {"first_k_dense_replace": 0}
        self.models = by_precision(*build(config, weights, device, num_hidden_layers=1, **layer), config)
        self.quantises_join = not drafter.target.endswith("fp8")

    def predict(self, precision, target, tokens, anchors, drafts):
        model = self.models[precision]
        own = {module: values.to(model.dtype) for module, values in self.own.items()}

        def norm(module, x):
            return torch.func.functional_call(model.model.norm, {"weight": own[module]}, x)

        def step(features, rows, positions, visible):
            embeddings = norm(self.names.embedding_norm, model.model.embed_tokens(rows))
            both = torch.cat([embeddings, norm(self.names.feature_norm, features)], -1)
            z = project(both, self.own[self.names.join], precision == "fp8" and self.quantises_join)[None]
            rotation = model.model.rotary_emb(z, positions[None].expand(*self.position_shape(model), -1))
            z = model.model.layers[0](z, position_embeddings=rotation, attention_mask=visible[None, None])
            normed = model.model.norm(z[0])
            return model.lm_head(normed), normed

        return chain_logits(step, streams_of(target, tokens).normed, tokens, anchors, drafts).float(), None

    @staticmethod
    def position_shape(model):
        """Qwen3.5 has three coordinates, which are equal for text."""
        return (3, 1) if "mrope_section" in model.config.rope_parameters else (1,)


def project(x, weight, in_fp8):
    return fp8_linear(x, weight, None) if in_fp8 else functional.linear(x, weight.to(x.dtype))


class Network:
    """A separate drafter's modules by name, in one precision. The ends that it lacks are the target's."""

    def __init__(self, settings, weights, precision, target):
        self.settings, self.precision = settings, precision
        ends = {"embed_tokens.weight": target.model.embed_tokens.weight, "lm_head.weight": target.lm_head.weight}
        self.weights = ends | weights
        self.dtype = target.lm_head.weight.dtype

    def has(self, module):
        return f"{module}.weight" in self.weights

    def embed(self, module, tokens):
        return self.weights[f"{module}.weight"][tokens].to(self.dtype)

    def linear(self, module, x):
        is_exact = module.endswith(NEVER_QUANTIZED) or module.startswith(("markov", "confidence"))
        product = project(x, self.weights[f"{module}.weight"], self.precision == "fp8" and not is_exact)
        return product + self.weights.get(f"{module}.bias", 0)

    def norm(self, module, x):
        return self.weights[f"{module}.weight"] * rms(x, self.settings["rms_norm_eps"]).to(x.dtype)

    def fuse(self, module, taps):
        if self.settings.get("fc_norm"):
            taps = [self.norm(f"fc_norm.{index}", tap) for index, tap in enumerate(taps)]
        joined = torch.cat(taps, -1)
        return self.linear(module, self.norm("input_norm", joined) if self.settings.get("norm_before_fc") else joined)

    def rotate(self, x, positions):
        """Turns channels i and i + n / 2 of [head, token, n]."""
        rope = {"rope_type": "default", "rope_theta": self.settings.get("rope_theta")}
        rope |= self.settings.get("rope_scaling", self.settings.get("rope_parameters", {}))
        rope["rope_type"] = rope.pop("type", rope["rope_type"])
        amplitude = rope.pop("attn_factor", 1)
        context = int(rope.get("factor", 1) * rope.get("original_max_position_embeddings", 2048))
        config = Qwen3Config(head_dim=x.shape[-1], rope_parameters=rope, max_position_embeddings=context)
        cos, sin = (
            amplitude * table for table in Qwen3RotaryEmbedding(config).to(x.device)(x.float(), positions[None])
        )
        return x * cos.to(x.dtype) + rotate_half(x) * sin.to(x.dtype)

    def grouped_heads(self, mixer, x, positions):
        def heads(part):
            values = self.linear(f"{mixer}.{part}_proj", x).unflatten(-1, (-1, self.settings["head_dim"]))
            norm = f"{mixer}.{part}_norm"
            return (self.norm(norm, values) if self.has(norm) else values).transpose(0, 1)

        return self.rotate(heads("q"), positions), self.rotate(heads("k"), positions), heads("v"), None

    def latent_heads(self, mixer, x, positions):
        count, own = self.settings["num_attention_heads"], self.settings["qk_nope_head_dim"]

        def expand(part, latent):
            values = self.linear(f"{mixer}.{part}_b_proj", self.norm(f"{mixer}.{part}_a_layernorm", latent))
            return values.unflatten(-1, (count, -1)).transpose(0, 1).tensor_split([own], -1)

        def rotate_adjacent(values):
            return self.rotate(torch.cat([values[..., ::2], values[..., 1::2]], -1), positions)

        q, turning = expand("q", self.linear(f"{mixer}.q_a_proj", x))
        latent, shared = self.linear(f"{mixer}.kv_a_proj_with_mqa", x).tensor_split([self.settings["kv_lora_rank"]], -1)
        k, v = expand("kv", latent)
        q = torch.cat([q, rotate_adjacent(turning)], -1)
        k = torch.cat([k, rotate_adjacent(shared.expand(count, -1, -1))], -1)
        rope = self.settings.get("rope_scaling") or self.settings["rope_parameters"]
        return q, k, v, (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2 / math.sqrt(q.shape[-1])

    def layer(self, name, stream, inputs, positions, visible):
        """`inputs` has every row that gives keys and values, and `stream` the last ones, which the layer changes."""
        mixer, count = f"{name}.self_attn", len(stream)
        heads = self.latent_heads if "kv_lora_rank" in self.settings else self.grouped_heads
        q, k, v, scale = heads(mixer, inputs, positions)
        mixed = functional.scaled_dot_product_attention(
            q[None, :, -count:], k[None], v[None], visible[-count:], scale=scale, enable_gqa=True
        )
        stream = stream + self.linear(f"{mixer}.o_proj", mixed[0].transpose(0, 1).flatten(1))
        x = self.norm(f"{name}.post_attention_layernorm", stream)
        gated = functional.silu(self.linear(f"{name}.mlp.gate_proj", x)) * self.linear(f"{name}.mlp.up_proj", x)
        return stream + self.linear(f"{name}.mlp.down_proj", gated)

    def over_all_tokens(self, logits):
        rows = torch.arange(logits.shape[-1], device=logits.device)
        spread = logits.new_full((*logits.shape[:-1], self.settings["vocab_size"]), -math.inf, dtype=torch.float32)
        return spread.index_copy(-1, rows + self.weights.get("d2t", 0), logits.float())


def eagle3_logits(drafter, net, streams, tokens, anchors, drafts):
    def step(features, rows, positions, visible):
        normed = net.norm(f"{drafter.layer}.hidden_norm", features)
        both = torch.cat([net.norm(f"{drafter.layer}.input_layernorm", net.embed("embed_tokens", rows)), normed], -1)
        start = normed if net.settings.get("norm_before_residual") else features
        z = net.layer(drafter.layer, start, both, positions, visible)
        output = net.norm("norm", z)
        return net.linear("lm_head", output), output if net.settings.get("norm_output") else z

    features = net.fuse("fc", [streams.sums[tap] for tap in drafter.taps]) if drafter.taps else streams.normed
    return chain_logits(step, features, tokens, anchors, drafts), None


def block_logits(drafter, net, streams, tokens, anchors, drafts):
    (fusion, context_norm, final_norm), (markov, confidence) = drafter.modules, drafter.heads
    taps = [(streams.mixes if drafter.taps_mixes else streams.sums)[tap] for tap in drafter.taps]
    context = net.norm(context_norm, net.fuse(fusion, taps))
    blocks = functional.pad(tokens[anchors, None], (0, drafter.size - 1), value=MASK_TOKEN)
    stream = net.embed("embed_tokens", blocks.flatten())
    for index, (causal, window) in enumerate(drafter.layers):
        positions, visible = visibility(len(context), anchors, drafter.size, causal)
        if window:
            visible &= (positions[:, None] - positions).abs() < window
        inputs = torch.cat([context, net.norm(f"layers.{index}.input_layernorm", stream)])
        stream = net.layer(f"layers.{index}", stream, inputs, positions, visible)

    first = 0 if drafter.anchor_drafts else 1
    hidden = net.norm(final_norm, stream).unflatten(0, blocks.shape)[:, first : first + drafts.shape[1]]
    logits = net.linear("lm_head", hidden)
    if not net.has(f"{markov}markov_w1"):
        return logits, None
    before = net.embed(f"{markov}markov_w1", torch.cat([tokens[anchors, None], drafts[:, :-1]], 1))
    both = torch.cat([hidden, before], -1)
    gate = net.linear(f"{markov}gate_proj", both).sigmoid() if net.has(f"{markov}gate_proj") else 1
    rating = net.linear(confidence, both if net.settings.get("confidence_head_with_markov") else hidden)
    return logits + net.linear(f"{markov}markov_w2", gate * before), rating[..., 0].float()


class SeparateOracle:
    def __init__(self, drafter, folder, device):
        self.drafter, self.weights = drafter, load_file(folder / "model.safetensors", device)

    def predict(self, precision, target, tokens, anchors, drafts):
        net = Network(settings_of(self.drafter), self.weights, precision, target)
        equations = eagle3_logits if isinstance(self.drafter, Eagle3) else block_logits
        logits, ratings = equations(self.drafter, net, streams_of(target, tokens), tokens, anchors, drafts)
        return net.over_all_tokens(logits), ratings


def drafter_oracle(drafter, folder, device):
    """Its `predict` takes the target's model in that precision, a sequence, the positions of the anchors in it, and
    for each of those the drafts that were drawn. It gives each draft's logits, and those of its confidence or None."""
    return (MtpOracle if isinstance(drafter, Mtp) else SeparateOracle)(drafter, folder, device)
