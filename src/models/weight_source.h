// Turns a tensor's name, shape and purpose into a Weight. The purpose decides its format and the values
// that stand in for it under --load-format dummy.
#pragma once

#include <fmt/format.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "blocks/blocks.h"
#include "checkpoint/checkpoint.h"
#include "models/load.h"
#include "models/quantization.h"

namespace headrace {

// Dummy values are uniform in center +- spread.
struct Range {
  float center = 0;
  float spread = 0;

  static Range with_deviation(double deviation);
};

// It makes sampling from a dummy model neither uniform nor certain.
inline constexpr double kDummyLogitDeviation = 3;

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
  std::optional<Situ> situ;
  std::optional<Quantization> quantization;
  bool quantizes_only_experts = false;  // In the family's releases, which dummy weights imitate.
};

// How a family stores its routed experts: each as the three modules, or all in gate_up_proj and down_proj.
struct ExpertLayout {
  std::string_view gate = "gate_proj", up = "up_proj", down = "down_proj";
  bool has_transposed_stacks = false;  // They are [expert, in, out].
};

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

  // The source for matrices that read and write a latent of this size in place of the residual stream.
  WeightSource over(int size) const;

  // The source for a block whose input has this size, but which still writes to the residual stream.
  WeightSource reading(int size) const;

  // The source whose weights have `label` before their stored names, to keep them apart from another checkpoint's.
  WeightSource labelled(std::string_view label) const;

  // The source for projections that quantised releases leave as they are, which dummy weights imitate.
  WeightSource left_unquantized() const;

  const Trunk& trunk() const { return trunk_; }

  // These take the name of a module, whose tensor is "<module>.weight".

  // A matrix that reads the residual stream, and one that writes to it. Both stay quantised if they are stored so, and
  // otherwise follow --quantization.
  Weight input(std::string_view module, int rows) const;
  Weight output(std::string_view module, int cols) const;

  // A drafter's matrix that makes one stream of so many, laid side by side. Releases leave it unquantised.
  Weight fusion(std::string_view module, int streams) const;

  // A matrix that is never kept quantised. As dummy, it multiplies its input's size by `gain`.
  Weight exact(std::string_view module, int rows, int cols, double gain = 1) const;

  // The two ends of the stream. As dummy, an embedding has unit variance, and logits have kDummyLogitDeviation.
  Weight embedding(std::string_view module, int rows) const;
  Weight head(std::string_view module, int rows) const;

  Weight filter(std::string_view module, int channels, int taps) const;
  RmsNorm norm(std::string_view module) const { return norm(module, trunk_.hidden_size); }
  RmsNorm norm(std::string_view module, int size) const { return norm(module, size, trunk_.norm); }
  RmsNorm norm(std::string_view module, int size, const NormStyle& style) const;
  RmsNorm weightless_norm(std::string_view module, int size) const;

  GatedMlp mlp(int width, const ExpertLayout& layout = {}) const;
  std::vector<GatedMlp> experts(int count, int width, const ExpertLayout& layout = {}) const;

  // These take the name of a tensor.

  Weight vector(std::string_view tensor, const Shape& shape, Range dummy) const;
  bool stores(std::string_view tensor) const { return stored_shape(tensor) != nullptr; }
  const Shape* stored_shape(std::string_view tensor) const;  // Null if it is not stored.
  void spare(std::string_view tensor) const;
  void spare_all() const;

  // These rearrange rows. A quantised matrix is widened if a block would then have more than one scale.

  // Divides a matrix that lies in one piece. Its rows are one or more groups, each of which has `sizes[i]` rows of part
  // i.
  std::vector<Weight> split_rows(const Weight& whole, const std::vector<int>& sizes) const;
  // For RoPE that pairs adjacent channels, the last `rotated` of each `head`: moves each pair's rows half of those
  // apart.
  void unpair_rows(Weight& weight, int head, int rotated) const;

 private:
  Weight projection(std::string_view module, int rows, int cols, double gain) const;
  Weight matrix(std::string_view module, int rows, int cols, WeightFormat format, double gain) const;
  std::vector<Weight> stack(std::string_view tensor, int count, int rows, int cols, bool is_transposed) const;
  Weight fill(Weight weight, const Shape& shape, Range dummy) const;
  void widen_if_blocks_mix(Weight& weight) const;
  std::string name_of(std::string_view tensor) const { return fmt::format("{}{}{}", label_, prefix_, tensor); }
  std::string weight_name(std::string_view module) const { return name_of(module) + ".weight"; }

  Checkpoint* checkpoint_;
  Trunk trunk_;
  int input_size_;
  WeightFormat exact_format_;
  WeightFormat projection_format_;
  bool imitates_release_;  // Whether dummy projections have the format of the quantization_config.
  std::string label_;
  std::string prefix_;
};

}  // namespace headrace
