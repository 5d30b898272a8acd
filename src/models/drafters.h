// What the loaders of drafters share.
#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "blocks/model.h"
#include "checkpoint/checkpoint.h"
#include "models/families.h"
#include "models/load.h"
#include "models/weight_source.h"

namespace headrace {

Drafter mtp_drafter(const Model& target, MtpHead head, const DrafterSource& source);

struct SeparateDrafter {
  Drafter drafter;
  std::shared_ptr<const Checkpoint> files;  // Null for dummy weights.
};

// Loads the drafter in the folder that `options` names.
SeparateDrafter load_drafter(const Model& target, const LoadOptions& options);

// A drafter's config.json. Its producers put the same keys in different places.
struct DrafterConfig {
  Config top;
  Config nested;  // eagle_config or dflash_config, whose keys prevail.
  Config layers;  // The settings of the drafter's own layers.

  const Config& holder(std::string_view key) const { return nested.has(key) ? nested : top; }
  bool has(std::string_view key) const { return holder(key).has(key); }
  bool flag(std::string_view key, bool fallback = false) const { return holder(key).flag(key, fallback); }
  bool has_latent_attention() const { return layers.has("kv_lora_rank"); }
  bool is_named(std::string_view part) const;  // Whether the name of its architecture contains this.
};

// What sets one kind of drafter apart. The embedding and the head are read alike for all.
struct DrafterCore {
  Features features;
  decltype(Drafter::body) body;
  RmsNorm norm;  // Before the logits.
};

DrafterCore eagle3_core(const DrafterConfig& config, const WeightSource& root, const Model& target);
DrafterCore dflash_core(const DrafterConfig& config, const WeightSource& root, const Model& target);

// Every layer of a target is a mixer and a feed-forward block.
inline constexpr int kBlocksInLayer = 2;
inline int count_layers(const Model& target) { return static_cast<int>(target.blocks.size()) / kBlocksInLayer; }

int count_head_rows(const DrafterConfig& config, const Model& target);

// The layers of the target that a drafter reads, as its config gives them under `key` or implies them.
struct TappedLayers {
  std::string_view key;
  std::vector<int> numbers;
  bool names_outputs = false;  // Otherwise the stream is read as it enters each layer.
  bool prefers_mixes = false;  // With attention residuals, unless the config says which stream it reads.
};

// `fusion` is the module that makes one stream of them.
Features tapped_features(const DrafterConfig& config, const WeightSource& root, const Model& target,
                         const TappedLayers& tapped, std::string_view fusion);

// What the target's own head reads: the last stream, after its norm.
Features final_features(const Model& target);

// Latent attention if the config describes it, and otherwise grouped-query attention.
AttentionBlock drafter_attention(const DrafterConfig& config, const WeightSource& layer, bool has_head_norms);

}  // namespace headrace
