// Decoding has two kernels, one for latency and one for bandwidth, and this file has what they are made of. A block
// owns kOwned of a head's values, with all their keys. With D the decayed state, and q and k normalised, it computes
//
//   u = beta (v - D k);   S = D + u k^T;   S q = D q + u (k . q)
//
// in which all the sums over keys can be taken at once. Every float4 is a run of four channels.
#pragma once

#include "backend/cuda/delta_rule/hopper.cuh"
#include "backend/cuda/delta_rule/mixer.cuh"

namespace headrace::cuda::delta_rule {

inline constexpr int kHeadRuns = kHeadSize / 4;

__device__ inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
__device__ inline float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ inline float4 operator*(float a, float4 b) { return {a * b.x, a * b.y, a * b.z, a * b.w}; }
__device__ inline float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// Both are null if the row is dead or does not exist.
struct RowPages {
  StatePage from, to;

  __device__ static RowPages of(const DeltaRuleArgs& args, const Rows& rows, int index) {
    const DeviceRow row = index < rows.count ? rows.rows[index] : DeviceRow{};
    const bool live = row.token_count > 0;
    return {{args, rows, live ? row.read_state : DeviceRow::kNoState},
            {args, rows, live ? row.write_state : DeviceRow::kNoState}};
  }
};

// One token's channels.
template <int kOwned>
struct alignas(16) Channels {
  float convolved[2 * kHeadSize + kOwned];  // query | key | the block's values, none of them normalised
  float projected[kHeadSize + kOwned];      // decay | the block's gates, times the norm's weight

  __device__ float4 query(int run) const { return reinterpret_cast<const float4*>(convolved)[run]; }
  __device__ float4 key(int run) const { return reinterpret_cast<const float4*>(convolved + kHeadSize)[run]; }
  __device__ float value(int index) const { return convolved[2 * kHeadSize + index]; }
  __device__ float4 decay(int run) const { return reinterpret_cast<const float4*>(projected)[run]; }
  __device__ float4 gate(int run) const { return reinterpret_cast<const float4*>(projected + kHeadSize)[run]; }
};

// A thread's share of the way from a token's projection to its Channels, with the weights for it in registers. Each
// quad projects two channels, and most threads convolve one.
template <int kOwned>
class ChannelMaker {
 public:
  static constexpr int kThreads = 2 * (kHeadSize + kOwned);

  struct Inputs {
    bf16 tokens[kWindowTokens + 1];
    bf16 beta_logit;
    uint2 low_rank;
  };

  __device__ ChannelMaker(const DeltaRuleArgs& args, int head, int first_value) : rate_(decay_rate(args, head)) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int channel = projected_index(i) + (is_gate() ? first_value - kHeadSize : 0);
      const int row = head * kHeadSize + channel;
      weights_[i] = RankFragment::load((is_gate() ? args.gate_up : args.decay_up) + row * kHeadSize);
      if (threadIdx.x % 2 == i) constant_ = *(is_gate() ? args.head_norm.weight + channel : args.decay_bias + row);
    }
    const int part = threadIdx.x / kHeadSize;
    column_ = Columns{args.heads}.of(part, head) + threadIdx.x % kHeadSize + (part == kValue ? first_value : 0);
    if (convolves()) filter_ = reinterpret_cast<const float4*>(args.filters)[column_];
  }

  __device__ Inputs load_window(const StatePage& page) const {
    Inputs inputs{};
    if (!convolves() || !page) return inputs;
#pragma unroll
    for (int token = 0; token < kWindowTokens; ++token) inputs.tokens[token] = page.window(token)[column_];
    return inputs;
  }

  // Of the low-rank vector, quads 2 i and 2 i + 1 take the even and the odd words that meet piece i of the weights.
  __device__ void load_token(const bf16* projected, Columns columns, int head, Inputs& inputs) const {
    const unsigned lane = threadIdx.x % kWarpSize;
    const bf16* low_rank = projected + (is_gate() ? columns.gate_down() : columns.decay_down());
    const uint32_t* words = reinterpret_cast<const uint32_t*>(low_rank) + lane / 8 * 16 + lane % 4 * 4 + lane / 4 % 2;
    inputs.low_rank = {words[0], words[2]};
    inputs.beta_logit = projected[columns.beta(head)];
    if (convolves()) inputs.tokens[kWindowTokens] = projected[column_];
  }

  // The block must synchronise before it reads the channels.
  __device__ void make(const Inputs& inputs, Channels<kOwned>& channels) const {
    const float sum = dot(filter_, {inputs.tokens[0], inputs.tokens[1], inputs.tokens[2], inputs.tokens[3]});
    const float convolved = sum * fast_sigmoid(sum);

    // A quad's even lanes finish its first channel and the odd ones its second.
    const float parts[2] = {project(weights_[0], inputs.low_rank), project(weights_[1], inputs.low_rank)};
    const bool odd = threadIdx.x % 2 != 0;
    float x = (odd ? parts[1] : parts[0]) + __shfl_xor_sync(kAllLanes, odd ? parts[0] : parts[1], 1);
    x += __shfl_xor_sync(kAllLanes, x, 2);
    const float result = is_gate() ? constant_ * fast_sigmoid(x) : decay_factor(x + constant_, rate_);
    if (threadIdx.x % 4 < 2) channels.projected[projected_index(odd)] = result;
    if (convolves()) channels.convolved[threadIdx.x] = convolved;
  }

  // The blocks of a head all hold the window of its queries and keys, and each stores only its own share of that.
  __device__ void store_window(const Inputs& inputs, int first_value, const StatePage& page) const {
    const unsigned past_first = threadIdx.x % kHeadSize - first_value;
    if (!convolves() || (threadIdx.x / kHeadSize != kValue && past_first >= kOwned)) return;
#pragma unroll
    for (int token = 0; token < kWindowTokens; ++token) page.window(token)[column_] = inputs.tokens[token + 1];
  }

 private:
  __device__ static bool is_gate() { return threadIdx.x >= 2 * kHeadSize; }
  __device__ static bool convolves() { return threadIdx.x < 2 * kHeadSize + kOwned; }
  __device__ static int projected_index(int i) { return threadIdx.x / 4 * 2 + i; }

  // The lane's part of the quad's dot product. Each tensor-core product multiplies a piece's even and odd words by
  // every quad's input, and the two sums that count land in lane i.
  __device__ static float project(const RankFragment& weights, uint2 input) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < RankFragment::kPieces; ++i) {
      const uint4 piece = weights.pieces[i];
      float tile[4] = {};
      mma_bf16(tile, {piece.x, piece.y, piece.z, piece.w}, input.x, input.y);
      if (threadIdx.x % 4 == i) sum = tile[0] + tile[3];
    }
    return sum;
  }

  RankFragment weights_[2];
  float constant_;  // The decay's bias or the norm's weight.
  float rate_;
  float4 filter_{};
  int column_;
};

// A thread's part of the state. Each kLanes of the block's first threads share kValues consecutive values.
template <int kValues>
class StateTile {
 public:
  static constexpr int kLanes = 16;

  // Among the block's values.
  __device__ static unsigned first_value() { return threadIdx.x / kLanes * kValues; }
  __device__ static unsigned lane() { return threadIdx.x % kLanes; }

  // `state` is that of the block's values, or null for zeros.
  __device__ void load(const float* state) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
#pragma unroll
      for (int j = 0; j < kRuns; ++j) {
        keys_[i][j] = state != nullptr ? reinterpret_cast<const float4*>(state + offset())[step(i, j)] : float4{};
      }
    }
  }

  // Every lane gets the outputs of its values.
  template <int kOwned>
  __device__ void advance(const Channels<kOwned>& channels, float beta, float (&outputs)[kValues]) {
    float4 key[kRuns];
    float query_squares = 0;
    float key_squares = 0;
    float query_dot_key = 0;
    float state_dots[kValues][2] = {};
#pragma unroll
    for (int j = 0; j < kRuns; ++j) {
      const int run = j * kLanes + lane();
      const float4 query = channels.query(run);
      key[j] = channels.key(run);
      query_squares += dot(query, query);
      key_squares += dot(key[j], key[j]);
      query_dot_key += dot(query, key[j]);
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        keys_[i][j] = keys_[i][j] * channels.decay(run);
        state_dots[i][kQuery] += dot(keys_[i][j], query);
        state_dots[i][kKey] += dot(keys_[i][j], key[j]);
      }
    }
    const auto total = [](float part) { return warp_sum<kLanes>(part); };
    const float query_norm = query_scale(total(query_squares));
    const float key_norm = key_scale(total(key_squares));
    query_dot_key = total(query_dot_key);
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const float error = channels.value(first_value() + i) - key_norm * total(state_dots[i][kKey]);
      const float correction = beta * key_norm * error;
      outputs[i] = query_norm * (total(state_dots[i][kQuery]) + query_dot_key * correction);
#pragma unroll
      for (int j = 0; j < kRuns; ++j) keys_[i][j] = keys_[i][j] + correction * key[j];
    }
  }

  __device__ void store(float* state) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
#pragma unroll
      for (int j = 0; j < kRuns; ++j) reinterpret_cast<float4*>(state + offset())[step(i, j)] = keys_[i][j];
    }
  }

 private:
  static constexpr int kRuns = kHeadRuns / kLanes;

  __device__ static unsigned offset() { return first_value() * kHeadSize + 4 * lane(); }
  __device__ static int step(int i, int j) { return i * kHeadRuns + j * kLanes; }

  float4 keys_[kValues][kRuns];
};

// By a warp that holds a head's output. The result is the lane's run in BF16.
__device__ inline uint2 gated_norm(float4 output, float4 gate, float epsilon) {
  const float4 result = fast_rsqrt(warp_sum(dot(output, output)) / kHeadSize + epsilon) * (output * gate);
  return {pack_bf16(result.x, result.y), pack_bf16(result.z, result.w)};
}

inline constexpr int kFewRowsCluster = 4;

void decode_few_rows(const DeltaRuleArgs& args, const Rows& rows, cudaStream_t stream);
void decode_many_rows(const DeltaRuleArgs& args, const Rows& rows, cudaStream_t stream);

}  // namespace headrace::cuda::delta_rule
