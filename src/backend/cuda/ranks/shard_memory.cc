#include "backend/cuda/ranks/shard_memory.h"

#include <algorithm>

#include "backend/cuda/narrow/narrow_stream.h"

namespace headrace::cuda {
namespace {

constexpr int64_t kCountBytes = 16;  // Which keeps the records aligned.

int64_t logit_bytes(const ExpertWeights& experts) { return experts.router.rows * int64_t{sizeof(float)}; }

// With room for a product's padding.
int64_t input_bytes(const ExpertWeights& experts) {
  return (experts.latent ? experts.latent->down.rows : routed_width(experts)) * int64_t{sizeof(bf16)};
}

template <typename T>
PerToken<T> field(std::byte* first, int64_t record_bytes) {
  return {reinterpret_cast<T*>(first), record_bytes / int64_t{sizeof(T)}};
}

}  // namespace

int64_t ExpertRecords::bytes_each(const ExpertWeights& experts) {
  return logit_bytes(experts) + input_bytes(experts) + kCountBytes;
}

ExpertRecords::ExpertRecords(std::byte* base, const ExpertWeights& experts, int first) {
  const int64_t bytes = bytes_each(experts);
  std::byte* const record = base + first * bytes;
  logits = field<float>(record, bytes);
  inputs = field<bf16>(record + logit_bytes(experts), bytes);
  live_counts = field<int>(record + bytes - kCountBytes, bytes);
}

void ShardMemory::Shape::add(const ExpertWeights& experts) {
  if (!runs_in_stages(experts, sharing.groups > 1)) return;
  routed_width = std::max(routed_width, cuda::routed_width(experts));
  record_bytes = std::max(record_bytes, ExpertRecords::bytes_each(experts));
}

ShardMemory ShardMemory::carve(Carver& carver, const Shape& shape) {
  const auto [members, groups] = shape.sharing;
  if (!shape.sharing.exists()) return {};
  const int64_t tile = shape.group_tokens;
  const auto state_bytes = static_cast<int64_t>(NarrowStream::state_bytes({shape.routed_width, 1}));
  ShardMemory memory{
      .parts = carver.take<float>(int64_t{shape.tokens} * (shape.hidden + shape.routed_width)),
      .logit_parts = carver.take<float>(members > 1 ? shape.logits : 0),
      .records = carver.take<std::byte>(std::max<int64_t>(shape.tokens, groups * tile) * shape.record_bytes),
      .routed_state = carver.take<std::byte>(state_bytes)};
  if (groups == 1) return memory;
  memory.peers = {.tile_tokens = shape.group_tokens,
                  .places = carver.take<int>(groups * tile),
                  .tile_counts = carver.take<int>(groups),
                  .tile_records = carver.take<std::byte>(tile * shape.record_bytes),
                  .tile_sums = carver.take<float>(tile * shape.routed_width),
                  .sums = carver.take<float>(groups * tile * shape.routed_width)};
  return memory;
}

}  // namespace headrace::cuda
