#include "backend/cpu/kernels/delta_rule.h"

#include <cmath>

#include "blocks/blocks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/delta_rule.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

constexpr int kSize = DeltaRule::kHeadSize;
constexpr int kTaps = DeltaRule::kFilterTaps;

// The causal convolution of one head's queries, keys or values. Inputs are rounded to the window's type T at once, so
// that the result does not depend on where a chunk ends.
template <typename T>
class Convolution {
 public:
  // `stride` separates the taps of `window`, which is null at the start of a sequence.
  void restore(const T* window, int stride) {
    for (int tap = 0; tap < kTaps - 1; ++tap) {
      for (int i = 0; i < kSize; ++i)
        past_[tap][i] = window ? hwy::ConvertScalarTo<float>(window[tap * stride + i]) : 0;
    }
  }

  void save(T* window, int stride) const {
    for (int tap = 0; tap < kTaps - 1; ++tap) {
      for (int i = 0; i < kSize; ++i) window[tap * stride + i] = hwy::ConvertScalarTo<T>(past_[tap][i]);
    }
  }

  void step(const float* input, const float* filter, int filter_stride, float* out) {
    for (int i = 0; i < kSize; i += kLanes) {
      Vector later = load(input + i);
      if constexpr (!std::is_same_v<T, float>)
        later = hn::PromoteTo(Floats(), hn::DemoteTo(hn::Rebind<T, Floats>(), later));
      Vector sum = hn::Mul(later, load(filter + (kTaps - 1) * filter_stride + i));
      for (int tap = kTaps - 2; tap >= 0; --tap) {
        const Vector earlier = load(past_[tap] + i);
        sum = hn::MulAdd(earlier, load(filter + tap * filter_stride + i), sum);
        store(later, past_[tap] + i);
        later = earlier;
      }
      store(silu(sum), out + i);
    }
  }

 private:
  alignas(64) float past_[kTaps - 1][kSize];
};

struct alignas(64) Update {
  float query[kSize], key[kSize], value[kSize], decay[kSize];
  float beta;
};

void scale_to_length(float* x, float length) {
  const Vector factor = splat(length / std::sqrt(sum_of_squares(x, kSize) + 1e-6F));
  for (int i = 0; i < kSize; i += kLanes) store(hn::Mul(load(x + i), factor), x + i);
}

void compute_decay(const float* input, const float* bias, float rate, float* decay) {
  for (int i = 0; i < kSize; i += kLanes) {
    const Vector x = hn::Add(load(input + i), load(bias + i));
    const Vector softplus = hn::IfThenElse(hn::Gt(x, splat(20)), x, hn::Log1p(Floats(), exponential(x)));
    store(exponential(hn::Mul(softplus, splat(-rate))), decay + i);
  }
}

// Decays and corrects the state, and reads it with the query.
void apply(const Update& update, float* state, float* out) {
  constexpr int kVectors = 4;
  for (int first = 0; first < kSize; first += kVectors * kLanes) {
    float* columns = state + first / kPanelWidth * kSize * kPanelWidth + first % kPanelWidth;
    Vector error[kVectors];
    Vector result[kVectors];
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) error[v] = load(update.value + first + v * kLanes);
    for (int key = 0; key < kSize; ++key) {
      const Vector weight = splat(update.key[key] * update.decay[key]);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        error[v] = hn::NegMulAdd(weight, load(columns + key * kPanelWidth + v * kLanes), error[v]);
      }
    }
    HWY_UNROLL(4)
    for (Vector& sum : result) sum = splat(0);
    for (int key = 0; key < kSize; ++key) {
      const Vector weight = splat(update.key[key] * update.beta);
      const Vector decay = splat(update.decay[key]);
      const Vector query = splat(update.query[key]);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        float* cell = columns + key * kPanelWidth + v * kLanes;
        const Vector updated = hn::MulAdd(weight, error[v], hn::Mul(decay, load(cell)));
        store(updated, cell);
        result[v] = hn::MulAdd(query, updated, result[v]);
      }
    }
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) store(result[v], out + first + v * kLanes);
  }
}

void gated_norm(const DeltaRuleWeights& weights, const float* gate, float* x) {
  const Vector factor = splat(1 / std::sqrt(sum_of_squares(x, kSize) / kSize + weights.epsilon));
  for (int i = 0; i < kSize; i += kLanes) {
    const Vector normalized = hn::Mul(hn::Mul(load(x + i), factor), load(&weights.head_norm[i]));
    store(hn::Mul(normalized, sigmoid(load(gate + i))), x + i);
  }
}

template <typename T>
void advance_head_as(const DeltaRuleWeights& weights, const DeltaRuleRun& run, int head) {
  const int width = weights.heads * kSize;
  const int channel = head * kSize;
  const auto window_offset = [&](int part) {
    return sizeof(float) * width * kSize + sizeof(T) * (part * width + channel);
  };

  float* state = reinterpret_cast<float*>(run.write_page) + channel * kSize;
  if (run.read_page == nullptr) {
    std::fill_n(state, kSize * kSize, 0.0F);
  } else if (run.read_page != run.write_page) {
    std::copy_n(reinterpret_cast<const float*>(run.read_page) + channel * kSize, kSize * kSize, state);
  }
  Convolution<T> convolutions[3];
  for (int part = 0; part < 3; ++part) {
    const std::byte* window = run.read_page ? run.read_page + window_offset(part) : nullptr;
    convolutions[part].restore(reinterpret_cast<const T*>(window), 3 * width);
  }

  const float rate = std::exp(weights.decay_log_rate[head]);
  Update update;
  float* const convolved[] = {update.query, update.key, update.value};
  for (int token = 0; token < run.tokens; ++token) {
    for (int part = 0; part < 3; ++part) {
      convolutions[part].step(run.inputs[part][token] + channel, &weights.filters[part][channel], width,
                              convolved[part]);
    }
    scale_to_length(update.query, 1 / std::sqrt(float{kSize}));
    scale_to_length(update.key, 1);
    compute_decay(run.decay[token] + channel, &weights.decay_bias[channel], rate, update.decay);
    update.beta = hn::GetLane(sigmoid(splat(run.beta[token][head])));
    apply(update, state, run.out[token] + channel);
    gated_norm(weights, run.gate[token] + channel, run.out[token] + channel);
  }

  for (int part = 0; part < 3; ++part) {
    convolutions[part].save(reinterpret_cast<T*>(run.write_page + window_offset(part)), 3 * width);
  }
}

void advance_head(const DeltaRuleWeights& weights, const DeltaRuleRun& run, int head) {
  (weights.dtype == DType::kFloat32 ? advance_head_as<float> : advance_head_as<BFloat16>)(weights, run, head);
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(advance_head);

void advance_head(const DeltaRuleWeights& weights, const DeltaRuleRun& run, int head) {
  HWY_DYNAMIC_DISPATCH(advance_head)(weights, run, head);
}

}  // namespace headrace::cpu
#endif
