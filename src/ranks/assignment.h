// All that a follower needs to load its shard. It reads no flags, so the ranks cannot disagree about them.
#pragma once

#include <filesystem>
#include <tuple>

#include "backend/backend.h"
#include "models/load.h"
#include "ranks/ranks.h"
#include "ranks/wire.h"

namespace headrace::ranks {

struct Assignment {
  ModelSource source;
  Device device{};
  BackendOptions options;
};

template <>
struct Fields<DrafterSource> {
  static auto of(auto& drafter) {
    auto& [method, folder, max_drafts] = drafter;
    return std::tie(method, folder, max_drafts);
  }
};

template <>
struct Fields<LoadOptions> {
  static auto of(auto& options) {
    auto& [dtype, quantize_fp8, dummy_weights, drafter, overrides] = options;
    return std::tie(dtype, quantize_fp8, dummy_weights, drafter, overrides);
  }
};

template <>
struct Fields<ModelSource> {
  static auto of(auto& source) {
    auto& [folder, options, least_positions] = source;
    return std::tie(folder, options, least_positions);
  }
};

// The last four are each rank's own.
template <>
struct Fields<BackendOptions> {
  static auto of(auto& options) {
    auto& [max_num_seqs, max_num_batched_tokens, max_model_len, gpu_memory_utilization, free_memory_fraction, pages,
           spill_bytes, max_drafts, trace_drafts, enforce_eager, poison, on_progress, collectives, ranks_on_host,
           index_on_host] = options;
    return std::tie(max_num_seqs, max_num_batched_tokens, max_model_len, gpu_memory_utilization, free_memory_fraction,
                    pages, spill_bytes, max_drafts, trace_drafts, enforce_eager, poison);
  }
};

template <>
struct Fields<Assignment> {
  static auto of(auto& assignment) { return std::tie(assignment.source, assignment.device, assignment.options); }
};

}  // namespace headrace::ranks
