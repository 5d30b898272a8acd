// Turns a tensor's name, shape and purpose into a Weight. The purpose decides its format, its split, and the values
// that stand in for it under --load-format dummy.
#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>
#include <vector>

#include "blocks/blocks.h"
#include "checkpoint/checkpoint.h"
#include "models/load.h"

namespace headrace {

// Dummy values are uniform in center +- spread.
struct Range {
  float center = 0;
  float spread = 0;

  static Range with_deviation(double deviation);
};

struct NormStyle {
  float epsilon = 0;
  float offset = 0;  // What to add to the stored weights.
  Range dummy = {.center = 1, .spread = 0.1F};
};

// The settings that all families spell alike.
struct Trunk {
  int hidden_size = 0;
  int layers = 0;
  NormStyle norm;
};

// Divides a matrix that lies in one piece. Its rows are one or more groups, each of which has `sizes[i]` rows of part
// i.
std::vector<Weight> split_rows(const Weight& whole, const std::vector<int>& sizes);

// The tensors whose names begin with one prefix.
class WeightSource {
 public:
  // Without a checkpoint, all weights are random.
  WeightSource(Checkpoint* checkpoint, const LoadOptions& options, const Trunk& trunk);

  // The source of the names that continue with `part` and a dot.
  template <typename Part>
  WeightSource operator/(const Part& part) const {
    WeightSource inner = *this;
    inner.prefix_ += fmt::format("{}.", part);
    return inner;
  }

  const Trunk& trunk() const { return trunk_; }

  // These take the name of a module, whose tensor is "<module>.weight".

  // A matrix that reads the residual stream, and one that writes to it. Both follow --quantization.
  Weight input(std::string_view module, int rows, Split split = Split::kRows) const;
  Weight output(std::string_view module, int cols) const;

  // A matrix that is never quantised. As dummy, it multiplies its input's size by `gain`.
  Weight exact(std::string_view module, int rows, int cols, Split split, double gain = 1) const;

  Weight filter(std::string_view module, int channels, int taps) const;
  RmsNorm norm(std::string_view module) const { return norm(module, trunk_.hidden_size); }
  RmsNorm norm(std::string_view module, int size) const { return norm(module, size, trunk_.norm); }
  RmsNorm norm(std::string_view module, int size, const NormStyle& style) const;

  // The modules gate_proj, up_proj and down_proj.
  GatedMlp mlp(int width) const;

  // These take the name of a tensor.

  Weight vector(std::string_view tensor, const Shape& shape, Split split, Range dummy) const;
  // The `count` matrices of a three-dimensional tensor, which follow --quantization.
  std::vector<Weight> stack(std::string_view tensor, int count, int rows, int cols, Split split) const;
  bool stores(std::string_view tensor) const;
  void spare(std::string_view tensor) const;

 private:
  Weight matrix(std::string_view module, int rows, int cols, WeightFormat format, Split split, double gain) const;
  Weight fill(Weight weight, const Shape& shape, Range dummy) const;
  std::string weight_name(std::string_view module) const { return fmt::format("{}{}.weight", prefix_, module); }

  Checkpoint* checkpoint_;
  Trunk trunk_;
  WeightFormat exact_format_;
  WeightFormat projection_format_;
  std::string prefix_;
};

}  // namespace headrace
