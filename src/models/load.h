#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "blocks/model.h"

namespace headrace {

enum class DraftMethod : uint8_t { kMtp, kEagle3, kDflash, kDspark };

// Where the model's neural drafter comes from.
struct DrafterSource {
  std::optional<DraftMethod> method = {};  // If given, the drafter must be of this kind. DFlash and DSpark are one.
  std::filesystem::path folder = {};       // Empty, or the model's own folder, for its MTP head.
  // At least 1. The drafter makes no more than kMaxDrafts, or than its block gives. By default a block drafter makes
  // all of those, and the others make 3.
  std::optional<int> max_drafts = {};
};

struct LoadOptions {
  DType dtype = DType::kBFloat16;  // Of activations, caches and unquantised matrices; fp32 or BF16.
  bool quantize_fp8 = false;
  bool dummy_weights = false;                 // Needs only config.json.
  std::optional<DrafterSource> drafter = {};  // The other options hold for it too, but for `overrides`.
  std::string overrides = "{}";               // A JSON object to merge into config.json.
};

// Reads the config and the tensors' headers, but no weights. Every weight is found, with its shape, and every stored
// tensor is used or known to be spare; otherwise a SetupError names the file or tensor and what was expected.
Model load_model(const std::filesystem::path& folder, const LoadOptions& options);

// The sampling defaults in generation_config.json.
struct GenerationDefaults {
  std::optional<float> temperature, top_p, min_p, repetition_penalty;
  std::optional<int> top_k, max_new_tokens;
};

// Without a folder there are only the overrides, which are a JSON object.
GenerationDefaults load_generation_defaults(const std::optional<std::filesystem::path>& folder,
                                            std::string_view overrides = "{}");

}  // namespace headrace
