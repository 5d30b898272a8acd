// The attention mixers between their input and output projections. Each call appends the rows' tokens to their pages
// and attends to them. What a page holds past a row's tokens is undefined. Decoding can be captured in a graph and then
// serves any context; all its tokens lie among some Rows::count * Rows::max_row_tokens consecutive ones. No workspace
// grows with limits.context. headrace::LatentAttention and headrace::GroupedAttention have the equations and what a
// token caches.
#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/runtime/views.h"

namespace headrace::cuda {

struct KvCache {
  Arena arena;
  int64_t offset = 0;  // Of this block's array in a page, in bytes.
  // For grouped attention: tokens see only their chunk, which is in the rows' chunk pages. arena.page_tokens is theirs.
  bool chunked = false;
};

// What a decoding row's tokens see, of the cache and of each other. Prefill is always causal, with no window.
struct AttentionMask {
  bool causal = true;  // Otherwise each token sees all of its row.
  int window = 0;      // If not 0, only positions that differ from the token's own by less.
};

struct LatentAttentionArgs {
  int heads = 0;
  float scale = 0;
  Norm latent_norm;
  Matrix expand;                       // BF16 [heads * 256][512]
  const float* frequencies = nullptr;  // [32]. Without them nothing is rotated.

  AttentionMask mask;
  KvCache cache;
  PerToken<bf16> queries;           // [heads][192]. Prefill may rotate them in place.
  PerToken<const bf16> compressed;  // [576], before the norm
  PerToken<const bf16> gates;       // [heads][128], before the sigmoid. Without data there is no gate.
  PerToken<bf16> out;               // [heads][128]
  StepLimits limits;
  void* workspace = nullptr;  // Sized for `limits`, and undefined on entry.
};

size_t latent_attention_workspace_bytes(int heads, const StepLimits& limits);

void latent_attention_decode(const LatentAttentionArgs& args, const Rows& rows, cudaStream_t stream);
void latent_attention_prefill(const LatentAttentionArgs& args, const Rows& rows, cudaStream_t stream);

// Only caches the tokens, and uses neither queries nor the workspace. It takes the rows of either phase, which
// Rows::host_rows tells apart, and can be captured for decoding. No later kernel starts before it is done.
void latent_attention_append(const LatentAttentionArgs& args, const Rows& rows, cudaStream_t stream);

struct GroupedAttentionShape {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;  // 64, 128 or 256.
};

struct GroupedAttentionArgs {
  GroupedAttentionShape shape;
  float scale = 0;
  Norm query_norm, key_norm;           // Each is skipped if it has no weight.
  const float* frequencies = nullptr;  // [rotary_pairs]
  int rotary_pairs = 0;                // A multiple of 8, and at most head_size / 2.
  int temperature_interval = 0;        // With 0, queries have no temperature.
  float temperature_gain = 0;

  AttentionMask mask;
  KvCache cache;
  PerToken<const bf16> queries, keys, values;  // As projected.
  PerToken<const bf16> gates;                  // [heads][head_size], before the sigmoid. Without data there is no gate.
  PerToken<bf16> out;                          // [heads][head_size]
  StepLimits limits;
  void* workspace = nullptr;  // Sized for `limits`, and undefined on entry.
};

size_t grouped_attention_workspace_bytes(const GroupedAttentionShape& shape, const StepLimits& limits);

void grouped_attention_decode(const GroupedAttentionArgs& args, const Rows& rows, cudaStream_t stream);
void grouped_attention_prefill(const GroupedAttentionArgs& args, const Rows& rows, cudaStream_t stream);
void grouped_attention_append(const GroupedAttentionArgs& args, const Rows& rows, cudaStream_t stream);

}  // namespace headrace::cuda
