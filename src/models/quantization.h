// The scheme that a checkpoint's quantization_config declares, and the tensors that it implies.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "blocks/weights.h"
#include "checkpoint/checkpoint.h"

namespace headrace {

struct Quantization {
  WeightFormat format = WeightFormat::kFp8Block;
  bool has_one_scale = false;  // For each tensor.
  // Each matrix has an input_scale. It is not used, since scales are taken for each token and 128 channels.
  bool has_input_scale = false;
  bool is_compressed_tensors = false;
};

// Refuses by name any scheme, or detail of one, that is not implemented.
std::optional<Quantization> read_quantization(const Config& config);

// Takes the codes and scales of a matrix, if the checkpoint stores it quantised. The config's list of modules to
// ignore has no say, because published lists are incomplete. `module` ends with a dot.
std::optional<PackedValues> take_packed(Checkpoint& checkpoint, const Quantization& scheme, const std::string& module,
                                        int rows, int cols);

}  // namespace headrace
