// Prefill's first kernel: from a chunk's projections to its Record. chunk.cuh has the equations.
#include "backend/cuda/delta_rule/chunk.cuh"

namespace headrace::cuda::delta_rule {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;

// [t][s] in the order of time, padded against bank conflicts.
using Triangle = float[kChunkTokens][kChunkTokens + 4];

__device__ unsigned own_pair() { return threadIdx.x % kWarpSize / 4; }
__device__ unsigned quad_lane() { return threadIdx.x % 4; }

// A group's inputs to the convolution: the three tokens before the chunk, and then its own.
class GroupInputs {
 public:
  // The lane's channels of the token `offset` after the first that its pair's convolution reads.
  __device__ uint4& of_pair(int part, int offset) {
    return runs_[part][offset % 2][own_pair() + offset / 2][quad_lane()];
  }

  __device__ uint4& before_chunk(int part, int token) { return runs_[part][token % 2][token / 2][quad_lane()]; }

 private:
  uint4 runs_[kParts][2][ceil_div(kWindowTokens + kChunkTokens, 2)][4];  // Even and odd apart, against bank conflicts.
};

// A warp's own shared memory. One group's inputs arrive while it works on the other's.
struct Scratch {
  GroupInputs inputs[2];
  uint4 decay_down[2][RankFragment::kPieces][kWarpSize];
  uint4 beta_logits[2][kPairs];  // Of eight heads.
  Triangle triangle;

  __device__ RankFragment own_decay_down(int t) const {
    RankFragment fragment;
#pragma unroll
    for (int i = 0; i < RankFragment::kPieces; ++i) fragment.pieces[i] = decay_down[t][i][threadIdx.x % kWarpSize];
    return fragment;
  }
};

struct Shared {
  UpProjection decay_up;
  float4 half_filters[kParts][kGroups][kLaneChannels][4];  // The quad's lanes come last, and so meet different banks.
  float decay_bias[kHeadSize];
  Scratch scratch[kWarps];
};

// Walks over a warp's chunks, one group ahead of the arithmetic, and copies their inputs. A quad fetches its own pair,
// and the first three quads also a token before the chunk, from the step or from the row's window.
class Fetcher {
 public:
  __device__ Fetcher(const DeltaRuleArgs& args, const Rows& rows, const Records& records, Scratch& scratch)
      : args_(args), rows_(rows), chunks_(records.chunks), scratch_(scratch) {
    seek(blockIdx.y * kWarps + uniform_warp_index());
    if (!done()) fetch(0);
  }

  __device__ bool done() const { return index_ >= chunks_; }
  __device__ int index() const { return index_; }
  __device__ int token_count() const { return token_count_; }

  // After the last group comes the next chunk, which overwrites decay_down but not yet beta_logits.
  __device__ void fetch_after(int group) {
    if (group == 0 && quad_lane() == 0) {
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        start_copy(scratch_.beta_logits[t][own_pair()], pair_[t] + Columns{args_.heads}.beta(blockIdx.x / 8 * 8));
      }
    }
    if (group + 1 == kGroups) seek(index_ + gridDim.y * kWarps);
    if (!done()) fetch((group + 1) % kGroups);
  }

 private:
  // To the warp's first chunk from `index` on that exists.
  __device__ void seek(int index) {
    for (index_ = index; !done(); index_ += gridDim.y * kWarps) {
      const Chunk chunk = find_chunk(rows_, index_);
      if (chunk.count > 0) return enter(chunk);
    }
  }

  __device__ void enter(const Chunk& chunk) {
    token_count_ = chunk.count;
    const int earlier = min(own_pair(), kWindowTokens - 1);
    if (chunk.first > 0) {
      earlier_ = args_.projected[chunk.token(earlier - kWindowTokens)];
    } else {
      const StatePage page(args_, rows_, chunk.row->read_state);
      earlier_ = page ? page.window(earlier) : nullptr;
    }
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      pair_[t] = args_.projected[chunk.token(2 * own_pair() + t)];
      const auto* pieces = reinterpret_cast<const uint4*>(pair_[t] + Columns{args_.heads}.decay_down()) + quad_lane();
#pragma unroll
      for (int i = 0; i < RankFragment::kPieces; ++i) {
        start_copy(scratch_.decay_down[t][i][threadIdx.x % kWarpSize], pieces + 4 * i);
      }
    }
  }

  __device__ void fetch(unsigned group) const {
    GroupInputs& inputs = scratch_.inputs[group % 2];
    const bool no_window = earlier_ == nullptr;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int column =
          Columns{args_.heads}.of(part, blockIdx.x) + group * kGroupChannels + quad_lane() * kLaneChannels;
#pragma unroll
      for (int t = 0; t < 2; ++t) start_copy(inputs.of_pair(part, kWindowTokens + t), pair_[t] + column);
      if (own_pair() < kWindowTokens) {
        start_copy(inputs.before_chunk(part, own_pair()), (no_window ? pair_[0] : earlier_) + column, no_window);
      }
    }
  }

  const DeltaRuleArgs& args_;
  const Rows& rows_;
  int chunks_;
  Scratch& scratch_;
  int index_ = 0;
  int token_count_ = 0;
  const bf16* pair_[2] = {};
  const bf16* earlier_ = nullptr;
};

// silu(2 h) = h tanh(h) + h. The approximation's error is well below that of the BF16 that the results become.
__device__ void convolve(GroupInputs& inputs, Part part, const float4 (&half_filters)[kLaneChannels][4],
                         LaneValues& result) {
  uint4 tokens[kWindowTokens + 2];
#pragma unroll
  for (int i = 0; i < kWindowTokens + 2; ++i) tokens[i] = inputs.of_pair(part, i);
#pragma unroll
  for (int c = 0; c < kLaneChannels; ++c) {
    const float4 filter = half_filters[c][quad_lane()];
    const auto input = [&](int token) { return unpack_channel(tokens[token], c); };
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const float half =
          filter.x * input(t) + filter.y * input(t + 1) + filter.z * input(t + 2) + filter.w * input(t + 3);
      result[t][c] = half * fast_tanh(half) + half;
    }
  }
}

// The decay of a lane's channels within a span of tokens: at first the quad's pair, and after three doublings the
// chunk.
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

__device__ uint4 pack_product(const float (&a)[kLaneChannels], const float (&b)[kLaneChannels]) {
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
      for (int s = 0; s < 2; ++s)
        add_dot_products(tiles_[part][level][s], decayed[part][0], decayed[part][1], decayed[kKey][s]);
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
__device__ void store_matrix(TokenMatrix matrix, const Entry& entry, Transition& transition) {
#pragma unroll
  for (int t = 0; t < 2; ++t) {
#pragma unroll
    for (int s = 0; s < 2; ++s) transition.entries(matrix, t, s) = pack_bf16(entry(t, 0, s), entry(t, 1, s));
  }
}

// Replaces a strictly lower triangle L and a diagonal D by (I + L)^-1 D. Substitution in fp32 stays accurate when keys
// repeat, where a series in powers of L cancels catastrophically. A lane takes a column.
__device__ void solve(Triangle& triangle) {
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

__device__ void store_solution(const Scores& scores, const float (&betas)[2], Triangle& triangle,
                               Transition& transition) {
  const auto entry = [&](int t, int column, int s) -> float& {
    return triangle[2 * own_pair() + t][4 * quad_lane() + 2 * column + s];
  };
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    const float scale = key_scale(scores.key_squares(t));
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
__device__ void store_decayed(const LaneValues (&x)[2], const Span& span, int group, Transition& transition) {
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

__device__ void store_token_matrices(const Scores& scores, const float (&betas)[2], Triangle& triangle,
                                     Transition& transition) {
  store_matrix(kScores, [&](int t, int column, int s) { return scores.at(kQuery, t, column, s); }, transition);
  store_solution(scores, betas, triangle, transition);
  if (quad_lane() != 0) return;
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    transition.key_scales[t][own_pair()] = key_scale(scores.key_squares(t));
    transition.query_scales[t][own_pair()] = query_scale(scores.query_squares(t));
  }
}

__device__ void find_decay_factors(const Shared& shared, const Scratch& scratch, int group, const float (&rates)[2],
                                   LaneValues& factors) {
  shared.decay_up.apply({scratch.own_decay_down(0), scratch.own_decay_down(1)}, group, factors);
  const float* bias = shared.decay_bias + group * kGroupChannels + quad_lane() * kLaneChannels;
#pragma unroll
  for (int c = 0; c < kLaneChannels; ++c) {
#pragma unroll
    for (int t = 0; t < 2; ++t) factors[t][c] = decay_factor(factors[t][c] + bias[c], rates[t]);
  }
}

// Takes the fetcher's chunk, and leaves it at the next. Tokens past the row's end neither decay nor correct the state.
__device__ void prepare_chunk(Fetcher& fetcher, const Records& records, float rate, const Shared& shared,
                              Scratch& scratch) {
  Record& record = records.at(fetcher.index(), blockIdx.x);
  const int own_tokens = fetcher.token_count() - 2 * own_pair();
  Scores scores;
#pragma unroll 1
  for (int group = 0; group < kGroups; ++group) {
    wait_for_copies();
    __syncwarp();
    LaneValues factors;
    find_decay_factors(shared, scratch, group, {own_tokens > 0 ? rate : 0.0F, own_tokens > 1 ? rate : 0.0F}, factors);
    fetcher.fetch_after(group);

    LaneValues x[2];
    LaneValues values;
    GroupInputs& inputs = scratch.inputs[group % 2];
    convolve(inputs, kValue, shared.half_filters[kValue][group], values);
    store_values(record, group, pack_channels(values[0]), pack_channels(values[1]));
    convolve(inputs, kQuery, shared.half_filters[kQuery][group], x[kQuery]);
    convolve(inputs, kKey, shared.half_filters[kKey][group], x[kKey]);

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
  const auto beta = [&](int t) {
    const bf16 logit = reinterpret_cast<const bf16*>(&scratch.beta_logits[t][own_pair()])[blockIdx.x % 8];
    return t < own_tokens ? fast_sigmoid(logit) : 0.0F;
  };
  store_token_matrices(scores, {beta(0), beta(1)}, scratch.triangle, record.transition);
}

__device__ void load_weights(const DeltaRuleArgs& args, int head, Shared& shared) {
  shared.decay_up.load(args.decay_up, head);
  const int channel = threadIdx.x;
  if (channel >= kHeadSize) return;
  shared.decay_bias[channel] = args.decay_bias[head * kHeadSize + channel];
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const float4 filter = reinterpret_cast<const float4*>(args.filters)[Columns{args.heads}.of(part, head) + channel];
    shared.half_filters[part][channel / kGroupChannels][channel % kLaneChannels][channel / kLaneChannels % 4] = {
        filter.x / 2, filter.y / 2, filter.z / 2, filter.w / 2};
  }
}

__global__ void __launch_bounds__(kThreads, 1) prepare(DeltaRuleArgs args, Rows rows, Records records) {
  extern __shared__ Shared dynamic_shared[];
  Shared& shared = dynamic_shared[0];
  let_next_kernel_start();
  load_weights(args, blockIdx.x, shared);
  const float rate = decay_rate(args, blockIdx.x);
  __syncthreads();
  wait_for_earlier_kernels();

  Scratch& scratch = shared.scratch[uniform_warp_index()];
  for (Fetcher fetcher(args, rows, records, scratch); !fetcher.done();) {
    prepare_chunk(fetcher, records, rate, shared, scratch);
  }
}

}  // namespace

void prepare_chunks(const DeltaRuleArgs& args, const Rows& rows, const Records& records, cudaStream_t stream) {
  launch(prepare, {.grid = chunk_grid(records, kWarps, 1), .block = kThreads, .shared_bytes = sizeof(Shared)}, stream,
         args, rows, records);
}

}  // namespace headrace::cuda::delta_rule
