#pragma once

#include <filesystem>
#include <optional>

#include "blocks/model.h"

namespace headrace {

struct LoadOptions {
  DType dtype = DType::kBFloat16;  // Of activations, caches and unquantised matrices; fp32 or BF16.
  bool quantize_fp8 = false;
  bool dummy_weights = false;  // Needs only config.json.
};

// Reads the config and the tensors' headers, but no weights. Every weight is found, with its shape, and every stored
// tensor is used or known to be spare; otherwise a SetupError names the file or tensor and what was expected.
Model load_model(const std::filesystem::path& folder, const LoadOptions& options);

// The sampling defaults in generation_config.json.
struct GenerationDefaults {
  std::optional<float> temperature, top_p, min_p, repetition_penalty;
  std::optional<int> top_k, max_new_tokens;
};

GenerationDefaults load_generation_defaults(const std::filesystem::path& folder);

}  // namespace headrace
