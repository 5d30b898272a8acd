// --speculative-config, which is a JSON object with vLLM's keys.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "blocks/model.h"
#include "engine/speculation.h"
#include "models/load.h"

namespace headrace {

// By default, guesses and no drafter.
struct SpeculativeConfig {
  struct Neural {
    std::optional<DraftMethod> method;
    std::optional<std::string> model;  // A folder or a Hugging Face id. Without it, the target's MTP head.
    std::string revision = "main";
  };

  bool enabled = true;
  std::optional<Neural> drafter;
  std::optional<int> max_drafts;
  std::optional<int> min_match;
  float min_chance = Speculation().min_chance;
  bool adaptive = true;
  std::vector<std::string> idle_keys;  // Given, but without effect.
};

// Throws a SetupError that names the key at fault.
SpeculativeConfig parse_speculative_config(std::string_view text);

// Downloads the drafter if need be.
std::optional<DrafterSource> find_drafter(const SpeculativeConfig& config, bool needs_weights);

// For a model that was loaded with that drafter. Logs what is in effect.
Speculation plan_speculation(const SpeculativeConfig& config, const Model& model);

}  // namespace headrace
