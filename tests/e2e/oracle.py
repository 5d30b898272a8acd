"""transformers as the oracle: in fp32 for the truth, and in BF16 or emulated FP8 for the error that a format costs."""

import copy
import functools
import inspect
import itertools
import json
import math
import sys

import torch
from formats import BLOCK, format_of, read_weights, through_fp8
from kimi_k3 import KimiK3
from layout import tensors_of
from torch.nn import functional
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

# Nor is the embedding, or a router that is no Linear.
NEVER_QUANTIZED = ("lm_head", "f_b_proj", "g_b_proj", "kv_b_proj", "shared_expert_gate", "router")
# transformers reads the others only with their vision towers, or with code from the checkpoint.
READ_AS_PUBLISHED = ("kimi_linear", "llama", "qwen3", "qwen3_next", "qwen3_5", "qwen3_5_moe")
BATCH_TOKENS = {"cpu": 512, "cuda": 16384}
LENGTH_MULTIPLE = {"cpu": 16, "cuda": 256}  # A CPU pays for padding, and a GPU for each batch.

# cuDNN would take fp32 convolutions in TF32, and would compile attention anew for each length.
torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)


def fp8_linear(inputs, weight, stored):
    """A product in the `stored` format, whose weights are already rounded, or else in that of --quantization fp8."""
    rows = inputs.flatten(0, -2)
    if stored:
        product = stored.round_inputs(rows) @ weight.T
    else:
        product = through_fp8(rows, (1, BLOCK)) @ through_fp8(weight, (BLOCK, BLOCK)).T
    return product.unflatten(0, inputs.shape[:-1]).to(inputs.dtype)


def expert_output(linear, inputs, gate_up, down):
    gate, up = (linear(inputs, half) for half in gate_up.chunk(2))
    return linear(functional.silu(gate) * up, down)


def picked_experts(linear, module, inputs, picked, weights):
    total = torch.zeros_like(inputs, dtype=torch.float32)
    for expert in picked.unique().tolist():
        tokens, ranks = torch.where(picked == expert)
        outputs = expert_output(linear, inputs[tokens], module.gate_up_proj[expert], module.down_proj[expert])
        total.index_add_(0, tokens, outputs.float() * weights[tokens, ranks, None])
    return total.to(inputs.dtype)


def llama4_experts(linear, module, inputs):
    """Every expert gets a row for every token, which is zero unless it was picked."""
    experts = zip(inputs.chunk(module.num_experts), module.gate_up_proj, module.down_proj, strict=True)
    return torch.cat([expert_output(linear, rows, gate_up.T, down.T) for rows, gate_up, down in experts])


def emulate_fp8(model, exact, stored):
    """A view of a BF16 model whose matrix products go through FP8, with the weights of `exact`, its fp32 twin."""
    linear = functools.partial(fp8_linear, stored=stored)
    emulation = copy.deepcopy(model, memo={id(weight): weight for weight in model.parameters()})
    for (name, module), twin in zip(emulation.named_modules(), exact.modules(), strict=True):
        is_quantised = stored.covers(name) if stored else not name.endswith(NEVER_QUANTIZED)
        if hasattr(module, "gate_up_proj"):
            experts = llama4_experts if "feed_forward" in name else picked_experts
            module.forward = functools.partial(experts, linear, twin)
        elif isinstance(module, torch.nn.Linear) and is_quantised:
            module.forward = functools.partial(linear, weight=twin.weight)
    return emulation


def use_plain_recurrences(model):
    """transformers would call FLA if it is installed. Small chunks make its own code for KDA much cheaper."""
    module = sys.modules[type(model).__module__]
    for name, chunk_size in (("chunk_kimi_delta_attention", 16), ("torch_chunk_gated_delta_rule", 64)):
        function = getattr(module, name, None)
        if inspect.isfunction(function):
            setattr(module, name, functools.partial(inspect.unwrap(function), chunk_size=chunk_size))


def stack_llama4_experts(weights, count):
    """Joins separate experts into the transposed stacks, the only form that transformers' plain Llama 4 has."""
    first = ".0.down_proj.weight"
    for prefix in [name.removesuffix(first) for name in weights if name.endswith(f".experts{first}")]:
        gate, up, down = (
            torch.stack([weights.pop(f"{prefix}.{expert}.{part}_proj.weight").T for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        weights |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], -1), f"{prefix}.down_proj": down}


def from_pretrained(model_class, source, **options):
    model, report = model_class.from_pretrained(
        source, experts_implementation="eager", output_loading_info=True, **options
    )
    assert not any(report.values()), f"transformers disagrees with the checkpoint's layout: {report}"
    use_plain_recurrences(model)
    return model


def load(folder, config, device):
    """The language model in fp32 and in BF16, with quantised matrices dequantised."""
    if config["model_type"] in READ_AS_PUBLISHED and not format_of(config):
        model = from_pretrained(AutoModelForCausalLM, folder, dtype=torch.bfloat16, device_map=device)
        return copy.deepcopy(model).float(), model

    return build(config, read_weights(folder, config, tensors_of(config)), device)


def build(config, weights, device, **overrides):
    """The same from tensors under their published names, with `overrides` in the language model's config."""
    dtypes = torch.float32, torch.bfloat16
    weights = {name.replace("language_model.", ""): values for name, values in weights.items()}
    text = {key: value for key, value in config.get("text_config", config).items() if key != "quantization_config"}
    text |= overrides
    if config["model_type"] == "kimi_k3":
        return [KimiK3(text, weights, dtype).to(device) for dtype in dtypes]
    if config["model_type"] == "llama4":
        stack_llama4_experts(weights, text["num_local_experts"])
    model_type = text.pop("model_type").replace("kimi_k2", "deepseek_v3")

    def in_dtype(dtype):
        settings = AutoConfig.for_model(model_type, **copy.deepcopy(text))
        model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)]
        return from_pretrained(model_class, None, config=settings, state_dict=dict(weights), dtype=dtype).to(device)

    return [in_dtype(dtype) for dtype in dtypes]


def by_precision(exact, model, config):
    return {"fp32": exact, "bf16": model, "fp8": emulate_fp8(model, exact, format_of(config))}


class Oracle:
    """For checkpoints whose unquantised values are all exact in BF16."""

    def __init__(self, folder, device):
        config = json.loads((folder / "config.json").read_text())
        self._device = device
        self.models = by_precision(*load(folder, config, device), config)

    @torch.inference_mode()
    def logprobs(self, precision, sequences, questions):
        """For each sequence, the logprob of each (position, token) in its list of questions."""
        answers = [None] * len(sequences)
        for length, batch in _batches(sequences, self._device):
            # Padding at the end changes no earlier position.
            padded = [sequences[index] + [0] * (length - len(sequences[index])) for index in batch]
            logits = self.models[precision](torch.tensor(padded, device=self._device), use_cache=False).logits
            for index, row in zip(batch, logits, strict=True):
                positions, tokens = torch.tensor(questions[index], device=self._device).T
                answers[index] = row.float().log_softmax(-1)[positions - 1, tokens].cpu()
        return answers


def _batches(sequences, device):
    """Groups of indices of sequences with one padded length."""

    def padded_length(index):
        return math.ceil(len(sequences[index]) / LENGTH_MULTIPLE[device]) * LENGTH_MULTIPLE[device]

    for length, group in itertools.groupby(sorted(range(len(sequences)), key=padded_length), padded_length):
        indices, size = list(group), max(1, BATCH_TOKENS[device] // length)
        for start in range(0, len(indices), size):
            yield length, indices[start : start + size]
