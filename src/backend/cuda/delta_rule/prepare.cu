// Prefill's first kernel: from a chunk's projections to its Record. chunk.cuh has the equations.
#include "backend/cuda/delta_rule/chunk.cuh"

namespace headrace::cuda::delta_rule {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlocksPerMultiprocessor = 2;

// [t][s] in the order of time, padded against bank conflicts.
using Triangle = float[kChunkTokens][kChunkTokens + 4];

struct alignas(16) Shared {
  UpProjection decay_up;
  float4 filters[kParts][kGroups][kLaneChannels][4];  // The quad's lanes come last, and so meet different banks.
  float decay_bias[kHeadSize];
  Triangle triangles[kWarps];
};

__device__ int own_pair() { return threadIdx.x % kWarpSize / 4; }
__device__ int quad_lane() { return threadIdx.x % 4; }

// The tokens that the convolution of a quad's pair reads, from the step or from the row's window.
class ConvolutionInputs {
 public:
  static constexpr int kTokens = kWindowTokens + 2;

  __device__ ConvolutionInputs(const DeltaRuleArgs& args, const Rows& rows, const Chunk& chunk) {
    const StatePage page(args, rows, chunk.first == 0 ? chunk.row->read_state : DeviceRow::kNoState);
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const int index = 2 * own_pair() - kWindowTokens + i;
      if (i >= kWindowTokens || chunk.first + index >= 0) {
        tokens_[i] = args.projected[chunk.token(index)];
      } else {
        tokens_[i] = page ? page.window(kWindowTokens + index) : nullptr;
      }
    }
  }

  __device__ const bf16* current(int token) const { return tokens_[kWindowTokens + token]; }

  __device__ void load(int column, uint4 (&inputs)[kTokens]) const {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const bool is_zero = i < kWindowTokens && tokens_[i] == nullptr;
      inputs[i] = is_zero ? uint4{} : *reinterpret_cast<const uint4*>(tokens_[i] + column);
    }
  }

 private:
  const bf16* tokens_[kTokens];
};

__device__ void convolve_pair(const uint4 (&inputs)[ConvolutionInputs::kTokens],
                              const float4 (&filters)[kLaneChannels][4], LaneValues& result) {
#pragma unroll
  for (int channel = 0; channel < kLaneChannels; ++channel) {
    const float4 filter = filters[channel][quad_lane()];
    const auto input = [&](int token) { return unpack_channel(inputs[token], channel); };
#pragma unroll
    for (int t = 0; t < 2; ++t)
      result[t][channel] = convolve(filter, input(t), input(t + 1), input(t + 2), input(t + 3));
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
    for (int part = 0; part < 2; ++part) {
      neighbours_[part] = warp_sum<4>(neighbours_[part]);
#pragma unroll
      for (float& sum : diagonal_[part]) sum = warp_sum<4>(sum);
    }
  }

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
};

// The lane's B fragments of the matrix whose entries are entry(t, column, s), indexed as in Scores::at().
template <typename Entry>
__device__ uint4 pack_matrix(const Entry& entry) {
  const auto pack = [&](int t, int s) { return pack_bf16(entry(t, 0, s), entry(t, 1, s)); };
  return {pack(0, 0), pack(0, 1), pack(1, 0), pack(1, 1)};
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

__device__ uint4 solve_for_corrections(const Scores& scores, const float (&betas)[2], Triangle& triangle) {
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
  return pack_matrix(entry);
}

// The span is the whole chunk.
__device__ void store_decayed(const LaneValues (&x)[2], const Span& span, int group, Transition& transition) {
  const int run = 4 * group + quad_lane();
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    transition.decayed[run][kKeySinceStart][t][own_pair()] = pack_product(x[kKey][t], span.since_start[t]);
    transition.decayed[run][kQuerySinceStart][t][own_pair()] = pack_product(x[kQuery][t], span.since_start[t]);
    transition.decayed[run][kKeyUntilEnd][t][own_pair()] = pack_product(x[kKey][t], span.until_end[t]);
  }
  if (own_pair() == 0) {
    auto* decay = reinterpret_cast<float4*>(transition.decay + run * kLaneChannels);
    decay[0] = {span.whole[0], span.whole[1], span.whole[2], span.whole[3]};
    decay[1] = {span.whole[4], span.whole[5], span.whole[6], span.whole[7]};
  }
}

__device__ void prepare_chunk(const DeltaRuleArgs& args, const Rows& rows, const Chunk& chunk, float rate,
                              Shared& shared, Record& record) {
  const int head = blockIdx.x;
  const Columns columns{args.heads};
  const ConvolutionInputs tokens(args, rows, chunk);
  RankFragment decay_down[2];
  float rates[2];
  float betas[2];
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    const bool exists = 2 * own_pair() + t < chunk.count;  // Otherwise it neither decays nor corrects the state.
    decay_down[t] = RankFragment::load(tokens.current(t) + columns.decay_down());
    rates[t] = exists ? rate : 0.0F;
    betas[t] = exists ? fast_sigmoid(tokens.current(t)[columns.beta(head)]) : 0.0F;
  }

  Scores scores;
  float query_squares[2] = {};
#pragma unroll 1
  for (int group = 0; group < kGroups; ++group) {
    const int channel = group * kGroupChannels + quad_lane() * kLaneChannels;
    uint4 inputs[kParts][ConvolutionInputs::kTokens];
#pragma unroll
    for (int part = 0; part < kParts; ++part) tokens.load(columns.of(part, head) + channel, inputs[part]);

    LaneValues factors;
    shared.decay_up.apply(decay_down, group, factors);
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
#pragma unroll
      for (int t = 0; t < 2; ++t)
        factors[t][c] = decay_factor(factors[t][c] + shared.decay_bias[channel + c], rates[t]);
    }

    LaneValues x[2];
    LaneValues values;
    convolve_pair(inputs[kValue], shared.filters[kValue][group], values);
    store_values(record, group, pack_channels(values[0]), pack_channels(values[1]));
    convolve_pair(inputs[kQuery], shared.filters[kQuery][group], x[kQuery]);
    convolve_pair(inputs[kKey], shared.filters[kKey][group], x[kKey]);
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
#pragma unroll
      for (int t = 0; t < 2; ++t) query_squares[t] += x[kQuery][t][c] * x[kQuery][t][c];
    }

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
  Transition& transition = record.transition;
  const int lane = threadIdx.x % kWarpSize;
  transition.scores[lane] = pack_matrix([&](int t, int column, int s) { return scores.at(kQuery, t, column, s); });
  transition.solution[lane] = solve_for_corrections(scores, betas, shared.triangles[threadIdx.x / kWarpSize]);
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    const float squares = warp_sum<4>(query_squares[t]);
    if (quad_lane() == 0) {
      transition.key_scales[t][own_pair()] = key_scale(scores.key_squares(t));
      transition.query_scales[t][own_pair()] = query_scale(squares);
    }
  }
}

// Few warps fit a multiprocessor, too few to hide the latency of device memory by themselves.
__device__ void prefetch_chunk(const DeltaRuleArgs& args, const Chunk& chunk) {
  if (chunk.count <= 0) return;
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    const bf16* token = args.projected[chunk.token(2 * own_pair() + t)] + quad_lane() * kGroupChannels;
#pragma unroll
    for (int part = 0; part < kParts; ++part) prefetch_to_l2(token + Columns{args.heads}.of(part, blockIdx.x));
    prefetch_to_l2(token + Columns{args.heads}.decay_down());
  }
}

__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    prepare(DeltaRuleArgs args, Rows rows, Records records) {
  __shared__ Shared shared;
  let_next_kernel_start();
  const int head = blockIdx.x;
  static_assert(kThreads == kHeadSize);
  const int channel = threadIdx.x;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    shared.filters[part][channel / kGroupChannels][channel % kLaneChannels][channel / kLaneChannels % 4] =
        reinterpret_cast<const float4*>(args.filters)[Columns{args.heads}.of(part, head) + channel];
  }
  shared.decay_bias[channel] = args.decay_bias[head * kHeadSize + channel];
  shared.decay_up.load<kThreads>(args.decay_up, head);
  const float rate = expf(args.decay_log_rate[head]);
  __syncthreads();
  wait_for_earlier_kernels();

  const int stride = gridDim.y * kWarps;
  for (int index = blockIdx.y * kWarps + threadIdx.x / kWarpSize; index < records.chunks; index += stride) {
    prefetch_chunk(args, find_chunk(rows, index + stride));
    const Chunk chunk = find_chunk(rows, index);
    if (chunk.count > 0) prepare_chunk(args, rows, chunk, rate, shared, records.at(index, head));
  }
}

}  // namespace

void prepare_chunks(const DeltaRuleArgs& args, const Rows& rows, const Records& records, cudaStream_t stream) {
  launch(prepare, {.grid = chunk_grid(records, kWarps, kBlocksPerMultiprocessor), .block = kThreads}, stream, args,
         rows, records);
}

}  // namespace headrace::cuda::delta_rule
