// What a block keeps in the cache.
#pragma once

#include <concepts>
#include <cstdint>

#include "blocks/drafter.h"
#include "core/dtype.h"
#include "delta_rule/page.h"

namespace headrace {

// For each token. It is 0 unless the block is an attention block.
inline int64_t kv_bytes(const Block& block, DType dtype) {
  if (const auto* grouped = std::get_if<GroupedAttention>(&block)) return grouped->cached_values() * size_of(dtype);
  return std::holds_alternative<LatentAttention>(block) ? LatentAttention::cached_values() * size_of(dtype) : 0;
}

template <std::same_as<AttentionBlock> Attention>
int64_t kv_bytes(const Attention& block, DType dtype) {
  return std::visit([](const auto& kind) { return kind.cached_values(); }, block) * size_of(dtype);
}

// For each sequence. It is 0 unless the block is a delta rule.
inline int64_t state_bytes(const Block& block, DType dtype) {
  const auto* rule = std::get_if<DeltaRule>(&block);
  if (rule == nullptr) return 0;
  return delta_rule::PageLayout{rule->heads, rule->key_heads}.bytes(size_of(dtype));
}

}  // namespace headrace
