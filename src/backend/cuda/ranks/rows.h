// The small kernels on either side of a collective. Each covers `width` channels, a multiple of 8, of the live tokens.
#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/runtime/views.h"

namespace headrace::cuda {

struct RowWork {
  int width = 0;
  TokenCount tokens;
  cudaStream_t stream = nullptr;
};

void clear_rows(PerToken<float> rows, const RowWork& work);

// to += from;   from = 0
void drain_rows(PerToken<float> from, PerToken<float> to, const RowWork& work);

// rows *= sigmoid(*logits)
void gate_rows(PerToken<float> rows, PerToken<const float> logits, const RowWork& work);

// to[places[token]] = from[token]
void scatter_rows(PerToken<const float> from, const int* places, PerToken<float> to, const RowWork& work);

// `parts` has work.tokens.padded rows for each of `count` parts in turn. A row of `to` gets them side by side.
void join_rows(PerToken<const float> parts, int count, PerToken<float> to, const RowWork& work);

// *count = the number of live tokens
void write_live_count(TokenCount tokens, int* count, cudaStream_t stream);

// Each of `groups` groups has `group_tokens` places in a row, of which the first few are live.
struct PeerPlaces {
  PerToken<const int> live_counts;  // At each group's first place.
  int groups = 0;
  int group_tokens = 0;
};

// Lists the live places in order, and counts them in each of `groups` tiles of that list. A fence must follow.
void list_live_places(const PeerPlaces& peers, int* list, int tile_tokens, int* tile_counts, cudaStream_t stream);

}  // namespace headrace::cuda
