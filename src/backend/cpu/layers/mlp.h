#pragma once

#include <optional>

#include "backend/cpu/layers/layer.h"

namespace headrace::cpu {

struct Mlp {
  Mlp(const GatedMlp& mlp, WeightStore& weights)
      : gate(weights.add(mlp.gate)), up(weights.add(mlp.up)), down(weights.add(mlp.down)), situ(mlp.situ) {}

  // Leaves the input of `down` in `up_out`.
  GatedProduct first_half(Rows in, Rows gate_out, Rows up_out, int tokens, const int* gather = nullptr) const {
    return {.gate = {.matrix = gate, .in = in, .out = gate_out, .tokens = tokens, .gather = gather},
            .up = {.matrix = up, .in = in, .out = up_out, .tokens = tokens, .gather = gather},
            .situ = situ};
  }

  const Matrix *gate, *up, *down;
  std::optional<Situ> situ;
};

// An MLP that every token goes through. With an `output_gate`, its output is weighted by sigmoid(output_gate(x)).
class DenseMlp {
 public:
  DenseMlp(const GatedMlp& mlp, const std::optional<Weight>& output_gate, LayerSetup& setup);

  // Only this rank's part of it.
  void add_output(const Pass& pass, Executor& executor) const;

 private:
  void weigh(const Pass& pass, Executor& executor, Rows hidden) const;

  Mlp mlp_;
  std::optional<Projection> output_gate_;
  Buffer gate_, up_;
};

}  // namespace headrace::cpu
