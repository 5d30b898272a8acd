#include "models/quantization.h"

#include <fmt/format.h>

#include <vector>

#include "core/error.h"

namespace headrace {
namespace {

using enum WeightFormat;

void expect_square_blocks(const Config& config, std::string_view key) {
  if (config.get<std::vector<int>>(key) != std::vector{kScaleBlock, kScaleBlock}) {
    config.refuse(key, "but Headrace supports only blocks of [128, 128]");
  }
}

Quantization read_fp8(const Config& config) {
  config.expect("fmt", "e4m3");
  const bool has_blocks = config.has("weight_block_size");
  if (has_blocks) expect_square_blocks(config, "weight_block_size");
  const bool is_static = config.choice("activation_scheme", {"dynamic", "static"}, "dynamic") == "static";
  return {.format = kFp8Block, .has_one_scale = !has_blocks, .has_input_scale = is_static};
}

Quantization read_fp8_group(const Config& group) {
  const Config weights = group.section("weights");
  weights.expect("num_bits", 8);
  weights.expect("type", "float");
  const std::string strategy = weights.choice("strategy", {"tensor", "channel", "block"});
  if (strategy == "block") expect_square_blocks(weights, "block_structure");

  const Config inputs = group.section("input_activations");
  inputs.expect("num_bits", 8);
  inputs.expect("type", "float");
  inputs.expect("symmetric", true);
  return {.format = strategy == "channel" ? kFp8Channel : kFp8Block,
          .has_one_scale = strategy == "tensor",
          .has_input_scale = group.has("input_activations") && !inputs.find<bool>("dynamic").value_or(false),
          .is_compressed_tensors = true};
}

Quantization read_4bit_group(const Config& group, WeightFormat format) {
  const Config weights = group.section("weights");
  weights.expect("num_bits", 4);
  weights.expect("type", format == kInt4 ? "int" : "float");
  weights.expect("strategy", "group");
  weights.expect("group_size", kScaleGroup);
  group.expect_absent("input_activations");
  return {.format = format, .is_compressed_tensors = true};
}

Quantization read_compressed_tensors(const Config& config) {
  config.expect_absent("kv_cache_scheme");
  config.section("sparsity_config").expect("format", "dense");
  if (!config.section("transform_config").keys().empty()) config.expect_absent("transform_config");
  const std::vector<std::string> names = config.section("config_groups").keys();
  if (names.size() != 1) config.refuse("config_groups", "but must hold exactly one scheme");

  const Config group = config.section("config_groups").section(names.front());
  group.expect_absent("output_activations");
  const Config weights = group.section("weights");
  weights.expect("symmetric", true);
  weights.expect("dynamic", false);
  weights.choice("actorder", {"weight", "static"}, "weight");  // These leave the columns in order.
  const std::string format =
      (group.has("format") ? group : config)
          .choice("format", {"float-quantized", "naive-quantized", "pack-quantized", "mxfp4-pack-quantized"});
  if (format == "pack-quantized") return read_4bit_group(group, kInt4);
  return format == "mxfp4-pack-quantized" ? read_4bit_group(group, kMxfp4) : read_fp8_group(group);
}

// Stored with the shape [] or [1].
const StoredTensor& take_scalar(Checkpoint& checkpoint, const std::string& name) {
  const StoredTensor* tensor = checkpoint.find(name);
  return checkpoint.take(name, tensor != nullptr && tensor->shape.empty() ? Shape{} : Shape{1});
}

PackedValues take_fp8(Checkpoint& checkpoint, const Quantization& scheme, const std::string& module, int rows,
                      int cols) {
  const StoredTensor& codes = checkpoint.take(module + "weight", {rows, cols}, "F8_E4M3");
  // Despite that name, it multiplies too.
  const bool is_named_inverse = !scheme.is_compressed_tensors && !scheme.has_one_scale;
  const std::string name = module + (is_named_inverse ? "weight_scale_inv" : "weight_scale");
  const Shape shape =
      scheme.format == kFp8Channel ? Shape{rows, 1} : Shape{ceil_div(rows, kScaleBlock), ceil_div(cols, kScaleBlock)};
  const StoredTensor& scales = scheme.has_one_scale ? take_scalar(checkpoint, name) : checkpoint.take(name, shape);
  if (scheme.has_input_scale) take_scalar(checkpoint, module + "input_scale");
  return {scheme.format, codes.data, scales.data, *scales.dtype, scheme.has_one_scale};
}

// INT4 also stores its shape before packing.
void take_shape(Checkpoint& checkpoint, const std::string& name, int rows, int cols) {
  const std::vector<int64_t> stored = checkpoint.take_integers(name, 2);
  if (stored[0] != rows || stored[1] != cols) {
    throw SetupError(fmt::format("tensor {:?} holds [{}, {}], but config.json calls for [{}, {}]", name, stored[0],
                                 stored[1], rows, cols));
  }
}

PackedValues take_4bit(Checkpoint& checkpoint, WeightFormat format, const std::string& module, int rows, int cols) {
  const bool is_int = format == kInt4;
  const StoredTensor& codes =
      checkpoint.take(module + "weight_packed", {rows, cols / (is_int ? 8 : 2)}, is_int ? "I32" : "U8");
  const StoredTensor& scales =
      checkpoint.take(module + "weight_scale", {rows, cols / kScaleGroup}, is_int ? "BF16" : "U8");
  if (is_int) take_shape(checkpoint, module + "weight_shape", rows, cols);
  return {format, codes.data, scales.data};
}

}  // namespace

std::optional<Quantization> read_quantization(const Config& config) {
  config.expect_absent("compression_config");
  config.expect_absent("quantization");
  if (!config.has("quantization_config")) return std::nullopt;
  const Config scheme = config.section("quantization_config");
  if (scheme.find<std::string>("quant_method") == "modelopt")
    scheme.expect_absent("quant_algo");  // It names the format.
  return scheme.choice("quant_method", {"fp8", "compressed-tensors"}) == "fp8" ? read_fp8(scheme)
                                                                               : read_compressed_tensors(scheme);
}

std::optional<PackedValues> take_packed(Checkpoint& checkpoint, const Quantization& scheme, const std::string& module,
                                        int rows, int cols) {
  const StoredTensor* plain = checkpoint.find(module + "weight");
  if (is_fp8(scheme.format)) {
    if (plain == nullptr || plain->dtype) return std::nullopt;
    return take_fp8(checkpoint, scheme, module, rows, cols);
  }
  if (plain != nullptr ||
      !(checkpoint.contains(module + "weight_packed") || checkpoint.contains(module + "weight_scale"))) {
    return std::nullopt;
  }
  return take_4bit(checkpoint, scheme.format, module, rows, cols);
}

}  // namespace headrace
