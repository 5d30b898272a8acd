"""transformers as the oracle: in fp32 for the truth, and in BF16 or emulated FP8 for the error that a format costs."""

import copy
import functools
import inspect
import itertools
import math
import sys

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

FP8_MAX = 448
SCALE_BLOCK = 128
NEVER_QUANTIZED = ("lm_head", "f_b_proj", "g_b_proj", "kv_b_proj", "shared_expert_gate")  # Nor embedding or router.
BATCH_TOKENS = {"cpu": 512, "cuda": 16384}
LENGTH_MULTIPLE = {"cpu": 16, "cuda": 256}  # A CPU pays for padding, and a GPU for each batch.

# cuDNN would take fp32 convolutions in TF32, and would compile attention anew for each length.
torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)


def through_fp8(matrix, block_rows):
    """The fp32 values that E4M3 keeps, with a scale for each block of `block_rows` x 128."""
    rows, cols = matrix.shape
    padded = functional.pad(matrix.float(), (0, -cols % SCALE_BLOCK, 0, -rows % block_rows))
    blocks = padded.unflatten(1, (-1, SCALE_BLOCK)).unflatten(0, (-1, block_rows))
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp_min(1e-30) / FP8_MAX
    rounded = (blocks / scales).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float() * scales
    return rounded.view(padded.shape)[:rows, :cols]


def fp8_linear(inputs, weight):
    """Weights have a scale for each 128 x 128 block, and activations for each token and 128 channels."""
    product = through_fp8(inputs.flatten(0, -2), 1) @ through_fp8(weight, SCALE_BLOCK).T
    return product.unflatten(0, inputs.shape[:-1]).to(inputs.dtype)


def fp8_experts(module, inputs, picked, weights):
    total = torch.zeros_like(inputs, dtype=torch.float32)
    for expert in picked.unique().tolist():
        tokens, ranks = torch.where(picked == expert)
        gate, up = (fp8_linear(inputs[tokens], half) for half in module.gate_up_proj[expert].chunk(2))
        outputs = fp8_linear(functional.silu(gate) * up, module.down_proj[expert])
        total.index_add_(0, tokens, outputs.float() * weights[tokens, ranks, None])
    return total.to(inputs.dtype)


def emulate_fp8(model):
    """A view of a BF16 model, on the same weights, whose matrix products go through FP8."""
    emulation = copy.deepcopy(model, memo={id(weight): weight for weight in model.parameters()})
    for name, module in emulation.named_modules():
        if isinstance(module, torch.nn.Linear) and not name.endswith(NEVER_QUANTIZED):
            module.forward = functools.partial(fp8_linear, weight=module.weight)
        elif name.endswith(".experts"):
            module.forward = functools.partial(fp8_experts, module)
    return emulation


def use_plain_recurrences(model):
    """transformers would call FLA if it is installed. Small chunks make its own code for KDA much cheaper."""
    module = sys.modules[type(model).__module__]
    for name, chunk_size in (("chunk_kimi_delta_attention", 16), ("torch_chunk_gated_delta_rule", 64)):
        function = getattr(module, name, None)
        if inspect.isfunction(function):
            setattr(module, name, functools.partial(inspect.unwrap(function), chunk_size=chunk_size))


class Oracle:
    """For checkpoints whose values are all exact in BF16."""

    def __init__(self, folder, device):
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.bfloat16, device_map=device, experts_implementation="eager", output_loading_info=True
        )
        assert not any(report.values()), f"transformers disagrees with the checkpoint's layout: {report}"
        use_plain_recurrences(model)
        self._device = device
        self._models = {"fp32": copy.deepcopy(model).float(), "bf16": model, "fp8": emulate_fp8(model)}

    @torch.inference_mode()
    def logprobs(self, precision, sequences, questions):
        """For each sequence, the logprob of each (position, token) in its list of questions."""
        answers = [None] * len(sequences)
        for length, batch in _batches(sequences, self._device):
            # Padding at the end changes no earlier position.
            padded = [sequences[index] + [0] * (length - len(sequences[index])) for index in batch]
            logits = self._models[precision](torch.tensor(padded, device=self._device), use_cache=False).logits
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
