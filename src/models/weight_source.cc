#include "models/weight_source.h"

#include <cmath>
#include <functional>
#include <numeric>

#include "core/error.h"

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

// Null for random values, whose rows have no order.
RowOrder* row_order(Weight& weight) {
  if (auto* stored = std::get_if<StoredValues>(&weight.values)) return &stored->order;
  auto* packed = std::get_if<PackedValues>(&weight.values);
  return packed == nullptr ? nullptr : &packed->order;
}

void expect_one_format(const Weight& first, const Weight& second) {
  if (first.format == second.format) return;
  throw SetupError(
      fmt::format("one of {:?} and {:?} is quantised, but both or neither must be", first.name, second.name));
}

}  // namespace

Range Range::with_deviation(double deviation) { return {.spread = static_cast<float>(std::sqrt(3.0) * deviation)}; }

WeightSource::WeightSource(Checkpoint* checkpoint, const LoadOptions& options, const Trunk& trunk)
    : checkpoint_(checkpoint),
      trunk_(trunk),
      input_size_(trunk.hidden_size),
      exact_format_(options.dtype == DType::kFloat32 ? WeightFormat::kFloat32 : WeightFormat::kBFloat16),
      projection_format_(options.quantize_fp8 ? WeightFormat::kFp8Block : exact_format_),
      imitates_release_(!trunk.quantizes_only_experts) {}

WeightSource WeightSource::over(int size) const {
  WeightSource inner = reading(size);
  inner.trunk_.hidden_size = size;
  return inner;
}

WeightSource WeightSource::reading(int size) const {
  WeightSource inner = *this;
  inner.input_size_ = size;
  return inner;
}

WeightSource WeightSource::labelled(std::string_view label) const {
  WeightSource inner = *this;
  inner.label_ = label;
  return inner;
}

WeightSource WeightSource::left_unquantized() const {
  WeightSource inner = *this;
  inner.imitates_release_ = false;
  return inner;
}

Weight WeightSource::input(std::string_view module, int rows) const { return projection(module, rows, input_size_, 1); }

Weight WeightSource::output(std::string_view module, int cols) const {
  return projection(module, trunk_.hidden_size, cols, kDummyBlockGain / std::sqrt(trunk_.layers));
}

Weight WeightSource::fusion(std::string_view module, int streams) const {
  const int hidden = trunk_.hidden_size;
  return left_unquantized().projection(module, hidden, streams * hidden, 1);
}

Weight WeightSource::exact(std::string_view module, int rows, int cols, double gain) const {
  return matrix(module, rows, cols, exact_format_, gain);
}

Weight WeightSource::embedding(std::string_view module, int rows) const {
  return exact(module, rows, trunk_.hidden_size, std::sqrt(trunk_.hidden_size));
}

Weight WeightSource::head(std::string_view module, int rows) const {
  return exact(module, rows, trunk_.hidden_size, kDummyLogitDeviation);
}

Weight WeightSource::filter(std::string_view module, int channels, int taps) const {
  return fill({weight_name(module), channels, taps, WeightFormat::kFloat32, {}}, {channels, 1, taps},
              Range::with_deviation(1 / std::sqrt(taps)));
}

RmsNorm WeightSource::norm(std::string_view module, int size, const NormStyle& style) const {
  RmsNorm norm{(*this / module).vector("weight", {size}, style.dummy), style.epsilon};
  if (auto* stored = std::get_if<StoredValues>(&norm.weight.values)) stored->offset = style.offset;
  return norm;
}

RmsNorm WeightSource::weightless_norm(std::string_view module, int size) const {
  constexpr RandomValues kOnes{.seed = 0, .center = 1, .spread = 0};
  return {{weight_name(module), 1, size, WeightFormat::kFloat32, kOnes}, trunk_.norm.epsilon};
}

GatedMlp WeightSource::mlp(int width, const ExpertLayout& layout) const {
  GatedMlp mlp{input(layout.gate, width), input(layout.up, width), output(layout.down, width), trunk_.situ};
  expect_one_format(mlp.gate, mlp.up);
  expect_one_format(mlp.gate, mlp.down);
  return mlp;
}

// One checkpoint may have both layouts.
std::vector<GatedMlp> WeightSource::experts(int count, int width, const ExpertLayout& layout) const {
  std::vector<GatedMlp> routed(count);
  if (!stores("gate_up_proj")) {
    for (int index = 0; index < count; ++index) {
      WeightSource expert = *this / index;
      expert.imitates_release_ = true;
      routed[index] = expert.mlp(width, layout);
      expect_one_format(routed.front().gate, routed[index].gate);
    }
    return routed;
  }
  const int hidden = trunk_.hidden_size;
  const auto gate_up = stack("gate_up_proj", count, 2 * width, hidden, layout.has_transposed_stacks);
  const auto down = stack("down_proj", count, hidden, width, layout.has_transposed_stacks);
  for (int index = 0; index < count; ++index) {
    const auto halves = split_rows(gate_up[index], {width, width});
    routed[index] = {halves[0], halves[1], down[index], trunk_.situ};
  }
  return routed;
}

Weight WeightSource::vector(std::string_view tensor, const Shape& shape, Range dummy) const {
  const auto size = static_cast<int>(std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()));
  return fill({name_of(tensor), 1, size, WeightFormat::kFloat32, {}}, shape, dummy);
}

const Shape* WeightSource::stored_shape(std::string_view tensor) const {
  const StoredTensor* found = checkpoint_ == nullptr ? nullptr : checkpoint_->find(prefix_ + std::string(tensor));
  return found == nullptr ? nullptr : &found->shape;
}

void WeightSource::spare(std::string_view tensor) const {
  if (checkpoint_ != nullptr) checkpoint_->spare(prefix_ + std::string(tensor));
}

void WeightSource::spare_all() const {
  if (checkpoint_ != nullptr) checkpoint_->spare_all(prefix_);
}

std::vector<Weight> WeightSource::split_rows(const Weight& whole, const std::vector<int>& sizes) const {
  const int group_rows = std::reduce(sizes.begin(), sizes.end());
  std::vector<Weight> parts;
  parts.reserve(sizes.size());
  int first_row = 0;
  for (const int size : sizes) {
    Weight& part = parts.emplace_back(whole);
    part.name += fmt::format("[{}]", parts.size() - 1);
    part.rows = whole.rows / group_rows * size;
    if (RowOrder* order = row_order(part)) {
      *order = {.first = order->first + first_row, .run = size, .stride = group_rows};
      widen_if_blocks_mix(part);
    } else {
      std::get<RandomValues>(part.values).seed = seed_of(part.name);
    }
    first_row += size;
  }
  return parts;
}

void WeightSource::unpair_rows(Weight& weight, int head, int rotated) const {
  RowOrder* order = row_order(weight);
  if (order == nullptr) return;
  order->head = head;
  order->pairs = rotated / 2;
  widen_if_blocks_mix(weight);
}

Weight WeightSource::projection(std::string_view module, int rows, int cols, double gain) const {
  const bool imitates = checkpoint_ == nullptr && trunk_.quantization && imitates_release_;
  Weight weight = matrix(module, rows, cols, imitates ? trunk_.quantization->format : projection_format_, gain);
  if (const auto* packed = std::get_if<PackedValues>(&weight.values)) weight.format = packed->format;
  return weight;
}

Weight WeightSource::matrix(std::string_view module, int rows, int cols, WeightFormat format, double gain) const {
  Weight weight{weight_name(module), rows, cols, format, {}};
  std::optional<PackedValues> packed;
  if (checkpoint_ != nullptr && trunk_.quantization) {
    packed = take_packed(*checkpoint_, *trunk_.quantization, (*this / module).prefix_, rows, cols);
  }
  if (is_4bit(packed ? packed->format : format) && cols % kScaleGroup != 0) {
    throw SetupError(
        fmt::format("{:?} has {} columns, but 4-bit weights need a multiple of {}", weight.name, cols, kScaleGroup));
  }
  if (!packed) return fill(std::move(weight), {rows, cols}, Range::with_deviation(gain / std::sqrt(cols)));
  weight.values = *packed;
  return weight;
}

std::vector<Weight> WeightSource::stack(std::string_view tensor, int count, int rows, int cols,
                                        bool is_transposed) const {
  const Weight first = fill({name_of(tensor), rows, cols, projection_format_, {}},
                            is_transposed ? Shape{count, cols, rows} : Shape{count, rows, cols}, {});
  std::vector<Weight> matrices(count, first);
  for (int index = 0; index < count; ++index) {
    matrices[index].name += fmt::format("[{}]", index);
    auto& stored = std::get<StoredValues>(matrices[index].values);
    stored.data += index * first.size() * size_of(stored.dtype);
    stored.column_stride = is_transposed ? rows : 0;
  }
  return matrices;
}

Weight WeightSource::fill(Weight weight, const Shape& shape, Range dummy) const {
  if (checkpoint_ == nullptr) {
    weight.values = RandomValues{seed_of(weight.name), dummy.center, dummy.spread};
  } else {
    const StoredTensor& tensor = checkpoint_->take(std::string_view(weight.name).substr(label_.size()), shape);
    weight.values = StoredValues{*tensor.dtype, tensor.data};
  }
  return weight;
}

void WeightSource::widen_if_blocks_mix(Weight& weight) const {
  const auto* packed = std::get_if<PackedValues>(&weight.values);
  if (packed == nullptr || weight.format != WeightFormat::kFp8Block || packed->has_one_scale) return;
  for (int row = 0; row < weight.rows; ++row) {
    if (packed->order[row] / kScaleBlock != packed->order[row - row % kScaleBlock] / kScaleBlock) {
      weight.format = exact_format_;
      return;
    }
  }
}

}  // namespace headrace
