#include "models/weight_source.h"

#include <cmath>
#include <functional>
#include <numeric>

namespace headrace {
namespace {

// What all of a dummy model's blocks add to the stream, relative to the token's embedding. Part of a block's output is
// the same for every token, and would send them all to the same experts, so the sum must stay small. It must not
// vanish either: without a trace of their context, greedy streams that meet on one token would never part again.
constexpr double kDummyBlockGain = 0.15;

uint64_t seed_of(std::string_view name) {
  uint64_t seed = 0;
  for (const unsigned char letter : name) seed = random_bits(seed, letter);
  return seed;
}

}  // namespace

Range Range::with_deviation(double deviation) { return {.spread = static_cast<float>(std::sqrt(3.0) * deviation)}; }

std::vector<Weight> split_rows(const Weight& whole, const std::vector<int>& sizes) {
  const int group_rows = std::reduce(sizes.begin(), sizes.end());
  std::vector<Weight> parts;
  parts.reserve(sizes.size());
  int64_t first_row = 0;
  for (const int size : sizes) {
    Weight& part = parts.emplace_back(whole);
    part.name += fmt::format("[{}]", parts.size() - 1);
    part.rows = whole.rows / group_rows * size;
    if (auto* stored = std::get_if<StoredValues>(&part.values)) {
      stored->order = {.first = stored->order.first + static_cast<int>(first_row), .run = size, .stride = group_rows};
    } else {
      std::get<RandomValues>(part.values).seed = seed_of(part.name);
    }
    first_row += size;
  }
  return parts;
}

WeightSource::WeightSource(Checkpoint* checkpoint, const LoadOptions& options, const Trunk& trunk)
    : checkpoint_(checkpoint),
      trunk_(trunk),
      exact_format_(options.dtype == DType::kFloat32 ? WeightFormat::kFloat32 : WeightFormat::kBFloat16),
      projection_format_(options.quantize_fp8 ? WeightFormat::kFp8Block : exact_format_) {}

Weight WeightSource::input(std::string_view module, int rows, Split split) const {
  return matrix(module, rows, trunk_.hidden_size, projection_format_, split, 1);
}

Weight WeightSource::output(std::string_view module, int cols) const {
  return matrix(module, trunk_.hidden_size, cols, projection_format_, Split::kColumns,
                kDummyBlockGain / std::sqrt(trunk_.layers));
}

Weight WeightSource::exact(std::string_view module, int rows, int cols, Split split, double gain) const {
  return matrix(module, rows, cols, exact_format_, split, gain);
}

Weight WeightSource::filter(std::string_view module, int channels, int taps) const {
  return fill({weight_name(module), channels, taps, WeightFormat::kFloat32, Split::kRows, {}}, {channels, 1, taps},
              Range::with_deviation(1 / std::sqrt(taps)));
}

RmsNorm WeightSource::norm(std::string_view module, int size, const NormStyle& style) const {
  RmsNorm norm{(*this / module).vector("weight", {size}, Split::kReplicated, style.dummy), style.epsilon};
  if (auto* stored = std::get_if<StoredValues>(&norm.weight.values)) stored->offset = style.offset;
  return norm;
}

GatedMlp WeightSource::mlp(int width) const {
  return {.gate = input("gate_proj", width), .up = input("up_proj", width), .down = output("down_proj", width)};
}

Weight WeightSource::vector(std::string_view tensor, const Shape& shape, Split split, Range dummy) const {
  const auto size = static_cast<int>(std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()));
  return fill({prefix_ + std::string(tensor), 1, size, WeightFormat::kFloat32, split, {}}, shape, dummy);
}

std::vector<Weight> WeightSource::stack(std::string_view tensor, int count, int rows, int cols, Split split) const {
  const Weight whole = fill({prefix_ + std::string(tensor), count * rows, cols, projection_format_, split, {}},
                            {count, rows, cols}, Range::with_deviation(1 / std::sqrt(cols)));
  return split_rows(whole, std::vector(count, rows));
}

bool WeightSource::stores(std::string_view tensor) const {
  return checkpoint_ != nullptr && checkpoint_->contains(prefix_ + std::string(tensor));
}

void WeightSource::spare(std::string_view tensor) const {
  if (checkpoint_ != nullptr) checkpoint_->spare(prefix_ + std::string(tensor));
}

Weight WeightSource::matrix(std::string_view module, int rows, int cols, WeightFormat format, Split split,
                            double gain) const {
  return fill({weight_name(module), rows, cols, format, split, {}}, {rows, cols},
              Range::with_deviation(gain / std::sqrt(cols)));
}

Weight WeightSource::fill(Weight weight, const Shape& shape, Range dummy) const {
  if (checkpoint_ == nullptr) {
    weight.values = RandomValues{seed_of(weight.name), dummy.center, dummy.spread};
  } else {
    const StoredTensor& tensor = checkpoint_->take(weight.name, shape);
    weight.values = StoredValues{*tensor.dtype, tensor.data};
  }
  return weight;
}

}  // namespace headrace
