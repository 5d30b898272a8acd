"""The quantised formats of published checkpoints: how a matrix is packed, and what it is then worth."""

import re

import torch
from layout import Role, text_config
from safetensors.torch import load_file
from torch.nn import functional

FP8_MAX = 448
BLOCK = 128
LARGEST_STATIC_INPUT = 32  # Above every activation of the tiny models, as calibration would find.

# What publishers quantise, unless their config ignores it. Routers, small gates and K3's latent projections are not.
PROJECTION = re.compile(r"\.((q|k|v|o|q_a|q_b|kv_b|out|gate|up|down)_proj|kv_a_proj_with_mqa|in_proj_(qkvz?|z)|w\d)$")


def block_scales(matrix, block):
    """The fp32 scales that bring the largest value of each block to that of E4M3. Edge blocks may be partial."""
    padded = functional.pad(matrix.float().abs(), (0, -matrix.shape[1] % block[1], 0, -matrix.shape[0] % block[0]))
    return padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])).amax((1, 3)).clamp_min(1e-30) / FP8_MAX


def spread(scales, block, shape):
    """Each value's own copy of its block's scale."""
    return scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def to_fp8(matrix, scales):
    return (matrix.float() / scales).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)


def through_fp8(matrix, block):
    """The fp32 values that E4M3 keeps, with a scale for each `block` of rows x columns."""
    scales = spread(block_scales(matrix, block), block, matrix.shape)
    return to_fp8(matrix, scales).float() * scales


class BlockFp8:
    """`quant_method` "fp8", which has no library of its own."""

    has_fp8_inputs = True

    def __init__(self, settings, scale_dtype):
        self._block, self._scale_dtype = settings["weight_block_size"], scale_dtype

    def covers(self, module):
        return bool(PROJECTION.search(module))

    def pack(self, matrix):
        scales = block_scales(matrix, self._block).to(self._scale_dtype)
        return {"weight": to_fp8(matrix, spread(scales, self._block, matrix.shape)), "weight_scale_inv": scales}

    def unpack(self, parts):
        return parts["weight"].float() * spread(parts["weight_scale_inv"], self._block, parts["weight"].shape)

    def round_inputs(self, rows):
        return through_fp8(rows, (1, self._block[1]))


class CompressedTensors:
    """Scales, packs and unpacks with the library that defines these formats."""

    def __init__(self, settings):
        # The import takes seconds, which most tests need not spend.
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme
        from compressed_tensors.quantization.utils import calculate_qparams

        self._compressor = BaseCompressor.get_value_from_registry(settings["format"])
        self._scheme = QuantizationScheme.model_validate(settings["config_groups"]["group_0"])
        self._scales = lambda groups: calculate_qparams(groups.amin(-1), groups.amax(-1), self._scheme.weights)[0]
        self._ignored = [pattern.removeprefix("re:") for pattern in settings["ignore"]]
        self.has_fp8_inputs = self._scheme.input_activations is not None
        self._is_static = self.has_fp8_inputs and not self._scheme.input_activations.dynamic

    def covers(self, module):
        return bool(PROJECTION.search(module)) and not any(re.match(pattern, module) for pattern in self._ignored)

    def pack(self, matrix):
        weights = self._scheme.weights
        if weights.strategy == "tensor":
            groups = matrix.view(1, -1)
        else:
            groups = matrix.unflatten(1, (-1, weights.group_size or matrix.shape[1]))
        parts = self._compressor.compress({"weight": matrix, "weight_scale": self._scales(groups)}, self._scheme)
        if "weight_shape" in parts:
            parts["weight_shape"] = parts["weight_shape"].int()  # As in Kimi K2.5's files.
        if self._is_static:
            parts["input_scale"] = torch.tensor([LARGEST_STATIC_INPUT / FP8_MAX], dtype=matrix.dtype)
        return parts

    def unpack(self, parts):
        if parts["weight_scale"].is_floating_point():  # The library multiplies in the scale's type.
            parts = parts | {"weight_scale": parts["weight_scale"].float()}
        return self._compressor.decompress(parts, self._scheme)["weight"].float()

    def round_inputs(self, rows):
        if not self._is_static:
            return through_fp8(rows, (1, rows.shape[1]))
        scale = LARGEST_STATIC_INPUT / FP8_MAX
        return to_fp8(rows, scale).float() * scale


def format_of(config):
    """None for a checkpoint that is not quantised."""
    settings = text_config(config).get("quantization_config")
    if settings is None:
        return None
    if (
        settings["quant_method"] == "fp8"
    ):  # Scales are F32 in Kimi K2. One model has them in BF16, as other tools write.
        return BlockFp8(settings, torch.bfloat16 if config["model_type"] == "qwen3_5_moe" else torch.float32)
    return CompressedTensors(settings)


def read_weights(folder, config, tensors):
    """Those of the tensors that are used, dequantised and in fp32."""
    modules = {}
    for file in folder.glob("*.safetensors"):
        for name, values in load_file(file).items():
            module, _, part = name.rpartition(".")
            modules.setdefault(module, {})[part] = values
    quantised = format_of(config)

    def read(name):
        module, _, part = name.rpartition(".")
        if quantised and quantised.covers(module):
            return quantised.unpack(modules[module])
        return modules[module][part].float()

    return {tensor.name: read(tensor.name) for tensor in tensors if tensor.role != Role.UNUSED}
