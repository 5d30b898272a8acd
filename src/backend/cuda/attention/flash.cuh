// A warpgroup's attention of 64 queries over one tile of keys after another, with an online softmax.
#pragma once

#include <cmath>
#include <numbers>

#include "backend/cuda/attention/tiles.cuh"
#include "backend/cuda/runtime/wgmma.cuh"

namespace headrace::cuda::attention {

// The maximum of no scores. Being finite, it can be subtracted from itself.
inline constexpr float kLowestScore = -1e30F;

// Scores, their maxima and the logarithms of their sums are all in base 2.
inline float scale_in_base_two(float scale) { return scale * std::numbers::log2e_v<float>; }

__device__ inline float power_of_two(float exponent) {
  float power = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// Lane t of each four gives word i to lane i, as its word t.
__device__ inline uint4 transpose_in_quad(uint4 words) {
  const auto trade = [](uint32_t& low, uint32_t& high, int distance) {
    const bool upper = (lane_index() & distance) != 0;
    const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
    low = upper ? received : low;
    high = upper ? high : received;
  };
  trade(words.x, words.y, 1);
  trade(words.z, words.w, 1);
  trade(words.x, words.z, 2);
  trade(words.y, words.w, 2);
  return words;
}

struct KeyRange {
  int first;
  int count;
};

// What one warpgroup's softmax tells another that has other columns of the same values.
template <int kKeys>
struct SharedSoftmax {
  uint4 weights[kKeys / 16][kWarpgroupSize];
  float4 decays_and_sums[kWarpgroupSize / 4];
};

// For each tile: start_scores() and finish_scores(); mask() if need be; exponentiate(), round_weights() and
// decay_values(); start_values() and finish_values(). One tile's values may run during the next one's exponentiate().
//
// A thread works on two queries, which `half` tells apart, and four neighbouring lanes share them.
template <int kKeys, int kValues>
class Flash {
 public:
  static constexpr int kPieces = kValues / (4 * kPieceValues);  // Of results, for each thread and query.

  // What suspend() writes for each thread.
  static constexpr int kSavedVectors = kValues / 8 + 1;

  __device__ static int query(int half) { return thread() / kWarpSize * 16 + lane_index() / 4 + 8 * half; }

  template <int kQueries, int kKeySize>
  __device__ void start_scores(const Tile<kQueries, kKeySize>& queries, int first_query,
                               const Tile<kKeys, kKeySize>& keys) {
    const auto a = SharedOperand::at(queries.panels[0][first_query]);
    const auto b = SharedOperand::at(&keys);
    wgmma_begin();
#pragma unroll
    for (int column = 0; column < kKeySize; column += 16) {
      const int panel = column / kPanelColumns;
      const int bytes = column % kPanelColumns * sizeof(bf16);
      wgmma_bf16(scores_, a + (panel * Tile<kQueries, kKeySize>::kPanelBytes + bytes),
                 b + (panel * kPanelBytes + bytes), column > 0);
    }
    wgmma_commit();
  }

  // kLater products were started after this one.
  template <int kLater = 0>
  __device__ void finish_scores() {
    wgmma_wait<kLater>();
    pin(scores_);
  }

  // Hides from each query all keys but the tile's rows visible(query), which may be none.
  template <typename Visible>
  __device__ void mask(const Visible& visible) {
    const KeyRange ranges[] = {visible(query(0)), visible(query(1))};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const KeyRange& range = ranges[half_of(i)];
      const unsigned key = 2 * (lane_index() % 4) - range.first + i / 4 * 8 + i % 2;
      if (key >= static_cast<unsigned>(max(range.count, 0))) scores_[i] = -INFINITY;
    }
  }

  __device__ void exponentiate(float scale) {
    float largest[] = {scores_[0], scores_[2]};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) largest[half_of(i)] = fmaxf(largest[half_of(i)], scores_[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float next = fmaxf(max_[half], warp_max<4>(largest[half]) * scale);
      decay_[half] = power_of_two(max_[half] - next);
      max_[half] = next;
      sum_[half] *= decay_[half];
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      scores_[i] = power_of_two(fmaf(scores_[i], scale, -max_[half_of(i)]));
      sum_[half_of(i)] += scores_[i];
    }
    pin(scores_);
  }

  __device__ void round_weights() {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) weights_[i / 4][i % 4] = pack_bf16(scores_[2 * i], scores_[2 * i + 1]);
  }

  __device__ void share(SharedSoftmax<kKeys>& to) const {
    const float4 rows{decay_[0], decay_[1], sum(0), sum(1)};
    if (lane_index() % 4 == 0) to.decays_and_sums[thread() / 4] = rows;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      to.weights[step][thread()] = {weights_[step][0], weights_[step][1], weights_[step][2], weights_[step][3]};
    }
  }

  // Takes the place of all steps up to round_weights(). log_sum() then means nothing.
  __device__ void adopt(const SharedSoftmax<kKeys>& from) {
    spread(from.decays_and_sums[thread() / 4], decay_[0], decay_[1], sum_[0], sum_[1]);
    if (lane_index() % 4 != 0) sum_[0] = sum_[1] = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      spread(from.weights[step][thread()], weights_[step][0], weights_[step][1], weights_[step][2], weights_[step][3]);
    }
  }

  __device__ void decay_values() {
    if (__all_sync(kAllLanes, decay_[0] == 1 && decay_[1] == 1)) return;  // Most tiles bring no new maximum.
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i) out_[i] *= decay_[half_of(i)];
  }

  template <int kColumns>
  __device__ void start_values(const Tile<kKeys, kColumns>& values, int first_column = 0) {
    const auto b = SharedOperand::at(values.panels[first_column / kPanelColumns], kPanelBytes);
    pin(out_);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      wgmma_bf16<true>(out_, weights_[step], b + step * (kPanelBytes / kSteps), true);
    }
    wgmma_commit();
  }

  __device__ void finish_values() {
    wgmma_wait();
    pin(out_);
  }

  // Of the weights of query(half). Whole warps call it.
  __device__ float sum(int half) const { return warp_sum<4>(sum_[half]); }

  __device__ float log_sum(int half, float sum) const { return max_[half] + __log2f(sum); }

  // Piece `n` of this thread's share of the results of query(half), times `factor`. It belongs at column(n) once it has
  // gone through transpose_in_quad().
  __device__ uint4 piece(int half, int n, float factor) const {
    const auto word = [&](int j) {
      const int i = 16 * n + 4 * j + 2 * half;
      return pack_bf16(out_[i] * factor, out_[i + 1] * factor);
    };
    return {word(0), word(1), word(2), word(3)};
  }

  __device__ static int column(int n) { return (4 * n + lane_index() % 4) * kPieceValues; }

  // Saves this thread's state between tiles in every `stride`-th vector, from where a later kernel can resume it.
  __device__ void suspend(float4* to, int stride) const {
    to[0] = {max_[0], max_[1], sum_[0], sum_[1]};
#pragma unroll
    for (int i = 0; i < kValues / 2; i += 4)
      to[(i / 4 + 1) * stride] = {out_[i], out_[i + 1], out_[i + 2], out_[i + 3]};
  }

  __device__ void resume(const float4* from, int stride) {
    spread(from[0], max_[0], max_[1], sum_[0], sum_[1]);
#pragma unroll
    for (int i = 0; i < kValues / 2; i += 4) {
      spread(from[(i / 4 + 1) * stride], out_[i], out_[i + 1], out_[i + 2], out_[i + 3]);
    }
  }

 private:
  static constexpr int kSteps = kKeys / 16;
  static constexpr int kPanelBytes = Tile<kKeys, kPanelColumns>::kPanelBytes;

  __device__ static int thread() { return static_cast<int>(threadIdx.x % kWarpgroupSize); }

  template <typename Vector, typename T>
  __device__ static void spread(Vector vector, T& x, T& y, T& z, T& w) {
    x = vector.x;
    y = vector.y;
    z = vector.z;
    w = vector.w;
  }

  __device__ static constexpr int half_of(int accumulator) { return accumulator / 2 % 2; }

  float scores_[kKeys / 2];
  uint32_t weights_[kSteps][4];
  float out_[kValues / 2] = {};
  float max_[2] = {kLowestScore, kLowestScore};
  float sum_[2] = {};  // Over this thread's keys.
  float decay_[2];     // What the latest tile's maximum does to the earlier weights.
};

}  // namespace headrace::cuda::attention
