#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "blocks/blocks.h"
#include "blocks/drafter.h"
#include "blocks/rank_layout.h"
#include "core/dtype.h"
#include "core/ids.h"

namespace headrace {

// All that a back end knows of a model: a flat list of blocks over one residual stream.
struct Model {
  int hidden_size = 0;
  int vocabulary_size = 0;
  int max_positions = 0;              // The longest context that the checkpoint declares.
  DType dtype = DType::kBFloat16;     // Of activations and caches.
  std::vector<Token> end_tokens;      // From the config and the generation config.
  std::shared_ptr<const void> files;  // Keeps the weights' StoredValues mapped.

  Embedding embedding;
  std::vector<Block> blocks;
  Logits logits;
  std::vector<ResidualMix> mixes = {};  // None, or one before each block and a last one before the logits.
  std::optional<Drafter> drafter = {};
  RankPlace place = {};  // Whose shard this is: see blocks/shard.h.
};

}  // namespace headrace
