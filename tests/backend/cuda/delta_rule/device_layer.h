#pragma once

#include "backend/cuda/delta_rule/delta_rule.h"
#include "backend/cuda/delta_rule/reference.h"

namespace headrace::cuda {

// A reference's weights on the device.
class DeviceDeltaRule {
 public:
  explicit DeviceDeltaRule(const reference::Mixer& layer)
      : shape_(layer),
        epsilon_(layer.epsilon),
        filters_(layer.filters),
        decay_bias_(layer.decay_bias),
        decay_log_rate_(layer.decay_log_rate),
        norm_weight_(layer.norm_weight),
        decay_up_(layer.decay_up),
        gate_up_(layer.gate_up) {}

  // The caller adds the arena and the step's buffers.
  DeltaRuleArgs args() const {
    DeltaRuleArgs args;
    args.heads = shape_.heads;
    args.key_heads = shape_.key_heads;
    args.decay_lower_bound = shape_.lower_bound;
    args.silu_gate = !shape_.low_rank;
    args.filters = filters_.data();
    args.decay_up = shape_.low_rank ? decay_up_.data() : nullptr;
    args.gate_up = shape_.low_rank ? gate_up_.data() : nullptr;
    args.decay_bias = decay_bias_.data();
    args.decay_log_rate = decay_log_rate_.data();
    args.head_norm = {norm_weight_.data(), epsilon_};
    return args;
  }

 private:
  reference::MixerShape shape_;
  float epsilon_;
  DeviceArray<float> filters_, decay_bias_, decay_log_rate_, norm_weight_;
  DeviceArray<bf16> decay_up_, gate_up_;
};

}  // namespace headrace::cuda
