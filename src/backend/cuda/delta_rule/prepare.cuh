// Prefill's second kernel: from a chunk's tokens to its ChunkRecord. chunk.cuh has the equations.
//
// A front end supplies the tokens, one group ahead of the arithmetic. It is made by each warp from its Arguments, the
// plan, the block's Weights (which its load_weights() fills) and the warp's Staging, and has:
//
//   enter(chunk)                        turns to the next chunk, and starts to fetch what it needs once
//   fetch(group)                        starts the copies of a group into shared memory
//   decay_inputs(group, inputs)         with their bias; the last use of the chunk before enter() may come
//   read(group, query_and_key, values)  the values as BF16
//   beta(t), decay_form(), normalizer()
#pragma once

#include "backend/cuda/delta_rule/plan.cuh"

namespace headrace::cuda::delta_rule {

// [t][s] in the order of time, padded against bank conflicts.
using Triangle = float[kChunkTokens][kChunkTokens + 4];

// The decay of a lane's channels within a span of tokens: at first the quad's pair, and in the end the chunk.
struct Span {
  LaneValues since_start;  // a(start, t]
  LaneValues until_end;    // a(t, end]
  float whole[kLaneChannels];

  __device__ explicit Span(const LaneValues& factors) {
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
      since_start[0][c] = factors[0][c];
      since_start[1][c] = whole[c] = factors[0][c] * factors[1][c];
      until_end[0][c] = factors[1][c];
      until_end[1][c] = 1;
    }
  }

  // Whether the span is the later of the two that doubling number `level` joins.
  __device__ static bool is_later(int level) { return (own_pair() >> level & 1) != 0; }

  __device__ void join(int level) {
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
      const float other = __shfl_xor_sync(kAllLanes, whole[c], 4 << level);
      whole[c] *= other;
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        if (is_later(level)) {
          since_start[t][c] *= other;
        } else {
          until_end[t][c] *= other;
        }
      }
    }
  }
};

__device__ inline uint4 pack_product(const float (&a)[kLaneChannels], const float (&b)[kLaneChannels]) {
  float product[kLaneChannels];
#pragma unroll
  for (int c = 0; c < kLaneChannels; ++c) product[c] = a[c] * b[c];
  return pack_channels(product);
}

// x_t . k_s a(s, t] for all s <= t, where x is the query or the key, summed over the groups.
//
// No one point in time can split a(s, t] into a factor of t and a factor of s that are both at most 1 for all s and t.
// But each two tokens first meet when two spans are joined, and the boundary between those spans does split it. So each
// doubling is one matrix product, of which only the entries that straddle a boundary are kept.
class Scores {
 public:
  static constexpr int kLevels = 3;

  __device__ void add_within_pair(const LaneValues (&x)[2], const LaneValues& factors) {
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
      const float earlier_key = x[kKey][0][c] * factors[1][c];
#pragma unroll
      for (int t = 0; t < 2; ++t) query_squares_[t] += x[kQuery][t][c] * x[kQuery][t][c];
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        neighbours_[part] += x[part][1][c] * earlier_key;
#pragma unroll
        for (int t = 0; t < 2; ++t) diagonal_[part][t] += x[part][t][c] * x[kKey][t][c];
      }
    }
  }

  __device__ void add_across_boundary(int level, const LaneValues (&x)[2], const Span& span) {
    uint4 decayed[2][2];
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      float to_boundary[kLaneChannels];
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c) {
        to_boundary[c] = Span::is_later(level) ? span.since_start[t][c] : span.until_end[t][c];
      }
#pragma unroll
      for (int part = 0; part < 2; ++part) decayed[part][t] = pack_product(x[part][t], to_boundary);
    }
#pragma unroll
    for (int part = 0; part < 2; ++part) {
#pragma unroll
      for (int s = 0; s < 2; ++s) {
        add_dot_products(tiles_[part][level][s], decayed[part][0], decayed[part][1], decayed[kKey][s]);
      }
    }
  }

  // After the last group.
  __device__ void sum_over_quad() {
#pragma unroll
    for (float& sum : query_squares_) sum = warp_sum<4>(sum);
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      neighbours_[part] = warp_sum<4>(neighbours_[part]);
#pragma unroll
      for (float& sum : diagonal_[part]) sum = warp_sum<4>(sum);
    }
  }

  __device__ float query_squares(int t) const { return query_squares_[t]; }
  __device__ float key_squares(int t) const { return diagonal_[kKey][t]; }

  // Between token t of this quad's pair and token s of the pair 2 * quad_lane() + column; 0 if that is the later one.
  __device__ float at(Part part, int t, int column, int s) const {
    const int pair = 2 * quad_lane() + column;
    float score = t == s ? diagonal_[part][t] : (t > s ? neighbours_[part] : 0.0F);
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      if ((own_pair() ^ pair) >> level == 1) score = tiles_[part][level][s][2 * t + column];
    }
    return pair <= own_pair() ? score : 0.0F;
  }

 private:
  float tiles_[2][kLevels][2][4] = {};  // [part][level][s]
  float neighbours_[2] = {};
  float diagonal_[2][2] = {};
  float query_squares_[2] = {};
};

// The lane's entries are entry(t, column, s), indexed as in Scores::at().
template <typename Entry>
__device__ inline void store_matrix(TokenMatrix matrix, const Entry& entry, Transition& transition) {
#pragma unroll
  for (int t = 0; t < 2; ++t) {
#pragma unroll
    for (int s = 0; s < 2; ++s) transition.entries(matrix, t, s) = pack_bf16(entry(t, 0, s), entry(t, 1, s));
  }
}

// Replaces a strictly lower triangle L and a diagonal D by (I + L)^-1 D. Substitution in fp32 stays accurate when keys
// repeat, where a series in powers of L cancels catastrophically. A lane takes a column.
__device__ inline void solve(Triangle& triangle) {
  const int column = threadIdx.x % kChunkTokens;
  float solution[kChunkTokens];
  __syncwarp();
#pragma unroll
  for (int t = 0; t < kChunkTokens; ++t) {
    solution[t] = t == column ? triangle[t][t] : 0.0F;
#pragma unroll
    for (int s = 0; s < t; ++s) solution[t] -= triangle[t][s] * solution[s];
  }
  __syncwarp();
  if (threadIdx.x % kWarpSize < kChunkTokens) {
#pragma unroll
    for (int t = 0; t < kChunkTokens; ++t) triangle[t][column] = solution[t];
  }
  __syncwarp();
}

__device__ inline void store_solution(const Scores& scores, const float (&betas)[2], Normalizer normalizer,
                                      Triangle& triangle, Transition& transition) {
  const auto entry = [&](int t, int column, int s) -> float& {
    return triangle[2 * own_pair() + t][4 * quad_lane() + 2 * column + s];
  };
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    const float scale = normalizer.key(scores.key_squares(t));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool on_diagonal = 4 * quad_lane() + i == 2 * own_pair() + t;
      entry(t, i / 2, i % 2) = betas[t] * scale * (on_diagonal ? 1.0F : scale * scores.at(kKey, t, i / 2, i % 2));
    }
  }
  solve(triangle);
  store_matrix(kSolution, entry, transition);
}

// The span is the whole chunk.
__device__ inline void store_decayed(const LaneValues (&x)[2], const Span& span, int group, Transition& transition) {
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    const auto store = [&](Decayed kind, uint4 run) {
      transition.decayed[group][kind][t].at(own_pair(), quad_lane()) = run;
    };
    store(kKeySinceStart, pack_product(x[kKey][t], span.since_start[t]));
    store(kQuerySinceStart, pack_product(x[kQuery][t], span.since_start[t]));
    store(kKeyUntilEnd, pack_product(x[kKey][t], span.until_end[t]));
  }
  if (own_pair() == 0) {
    auto* decay = reinterpret_cast<float4*>(transition.decay + group * kGroupChannels + quad_lane() * kLaneChannels);
    decay[0] = {span.whole[0], span.whole[1], span.whole[2], span.whole[3]};
    decay[1] = {span.whole[4], span.whole[5], span.whole[6], span.whole[7]};
  }
}

__device__ inline void store_token_matrices(const Scores& scores, const float (&betas)[2], Normalizer normalizer,
                                            Triangle& triangle, Transition& transition) {
  store_matrix(kScores, [&](int t, int column, int s) { return scores.at(kQuery, t, column, s); }, transition);
  store_solution(scores, betas, normalizer, triangle, transition);
  if (quad_lane() != 0) return;
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    transition.key_scales[t][own_pair()] = normalizer.key(scores.key_squares(t));
    transition.query_scales[t][own_pair()] = normalizer.query(scores.query_squares(t));
  }
}

inline constexpr int kPrepareWarps = 8;

// Walks over a warp's chunks, and keeps its front end one group ahead.
template <typename Front>
class ChunkWalk {
 public:
  __device__ ChunkWalk(const Plan& plan, Front& front) : plan_(plan), front_(front) {
    seek(blockIdx.y * kPrepareWarps + uniform_warp_index());
    if (!done()) front_.fetch(0);
  }

  __device__ bool done() const { return index_ >= plan_.chunk_count; }
  __device__ int token_count() const { return token_count_; }
  __device__ ChunkRecord& record() const { return plan_.record(index_, blockIdx.x); }

  __device__ void fetch_after(int group) {
    if (group + 1 == kGroups) seek(index_ + stride());
    if (!done()) front_.fetch((group + 1) % kGroups);
  }

 private:
  __device__ static int stride() { return gridDim.y * kPrepareWarps; }

  // To the warp's first chunk from `index` on that exists.
  __device__ void seek(int index) {
    for (index_ = index; !done(); index_ += stride()) {
      const Chunk chunk = plan_.chunks[index_];
      token_count_ = chunk.count;
      if (chunk.count > 0) return front_.enter(chunk);
    }
  }

  const Plan& plan_;
  Front& front_;
  int index_ = 0;
  int token_count_ = 0;
};

// Takes the walk's chunk, and leaves it at the next. Tokens past the chunk's end neither decay nor correct the state.
template <typename Front>
__device__ void prepare_chunk(ChunkWalk<Front>& walk, Front& front, Triangle& triangle) {
  ChunkRecord& record = walk.record();
  const int own_tokens = walk.token_count() - 2 * own_pair();
  const float betas[2] = {own_tokens > 0 ? front.beta(0) : 0.0F, own_tokens > 1 ? front.beta(1) : 0.0F};

  Scores scores;
#pragma unroll 1
  for (int group = 0; group < kGroups; ++group) {
    wait_for_copies();
    __syncwarp();
    LaneValues factors;
    front.decay_inputs(group, factors);
    walk.fetch_after(group);
    front.decay_form().apply(reinterpret_cast<float (&)[2 * kLaneChannels]>(factors));
#pragma unroll
    for (int i = 0; i < 2 * kLaneChannels; ++i) {
      if (i / kLaneChannels >= own_tokens) factors[i / kLaneChannels][i % kLaneChannels] = 1;
    }

    LaneValues x[2];
    uint4 values[2];
    front.read(group, x, values);
    store_values(record, group, values[0], values[1]);
    scores.add_within_pair(x, factors);
    Span span(factors);
#pragma unroll
    for (int level = 0; level < Scores::kLevels; ++level) {
      scores.add_across_boundary(level, x, span);
      span.join(level);
    }
    store_decayed(x, span, group, record.transition);
  }
  scores.sum_over_quad();
  store_token_matrices(scores, betas, front.normalizer(), triangle, record.transition);
}

template <typename Front>
struct PrepareShared {
  typename Front::Weights weights;
  typename Front::Staging staging[kPrepareWarps];
  alignas(16) Triangle triangles[kPrepareWarps];
};

// The plan's kernel lets this one start only when the kernels before it have ended, so weights may be loaded at once.
template <typename Front>
__global__ void __launch_bounds__(kPrepareWarps* kWarpSize, 1)
    prepare(const __grid_constant__ typename Front::Arguments arguments, const __grid_constant__ Plan plan) {
  auto& shared = dynamic_shared<PrepareShared<Front>>();
  let_next_kernel_start();
  Front::load_weights(arguments, shared.weights);
  const int warp = uniform_warp_index();
  Front front(arguments, plan, shared.weights, shared.staging[warp]);
  __syncthreads();
  wait_for_earlier_kernels();
  for (ChunkWalk<Front> walk(plan, front); !walk.done();) prepare_chunk(walk, front, shared.triangles[warp]);
}

template <typename Front>
void prepare_chunks(const typename Front::Arguments& arguments, const Plan& plan, cudaStream_t stream) {
  launch(prepare<Front>,
         {.grid = plan.grid(kPrepareWarps, 1),
          .block = kPrepareWarps * kWarpSize,
          .shared_bytes = sizeof(PrepareShared<Front>)},
         stream, arguments, plan);
}

}  // namespace headrace::cuda::delta_rule
