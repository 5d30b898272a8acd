// A layer is a block, prepared for the CPU.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "backend/cpu/executor.h"
#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/weight_store.h"
#include "backend/step.h"
#include "blocks/cache_layout.h"

namespace headrace::cpu {

// The tokens of one row that are in a pass. A drafter's may lie beyond the row.
struct Segment {
  const Row* row = nullptr;
  int first_token = 0;  // In the pass.
  int tokens = 0;
  int position = 0;  // Of the first token, in the sequence.

  int done() const { return position - row->position; }  // How many of the row's tokens earlier passes ran.
  bool ends_row() const { return done() + tokens == row->token_count(); }
  std::span<const Page> read_state() const { return done() == 0 ? row->read_state : row->write_state; }

  // Those of the row's snapshots that fall within the segment or on its edges.
  std::span<const Snapshot> snapshots() const {
    return {std::ranges::lower_bound(row->snapshots, position, {}, &Snapshot::position),
            std::ranges::upper_bound(row->snapshots, position + tokens, {}, &Snapshot::position)};
  }
};

// As much of a step as goes through the layers at once. It is empty where only other groups have tokens.
struct Pass {
  std::span<const Segment> segments;
  int tokens = 0;
  int peer_tokens = 0;  // No group has more in this pass.
  Rows residual;        // The stream's sum.
  Rows input;           // What the layer reads of the stream, after its norm.
  std::byte* arena = nullptr;
  std::span<uint8_t> reached_experts;  // A flag for each routed expert of the model, over the whole step.

  Product into_residual(const Matrix* matrix, Rows in) const {
    return {.matrix = matrix, .in = in, .out = residual, .tokens = tokens, .accumulates = true};
  }

  // Adds a block's output, of which `add_part` adds this rank's part to `residual`.
  template <typename AddPart>
  void add_over_group(Executor& executor, const AddPart& add_part) const {
    executor.exchange().add_parts(residual, tokens, add_part);
  }
  void add_over_group(Executor& executor, const Matrix* matrix, Rows in) const {
    add_over_group(executor, [&] { executor.multiply({into_residual(matrix, in)}); });
  }
};

class Layer {
 public:
  explicit Layer(const RmsNorm& norm) : norm_(norm) {}
  Layer(const Layer&) = delete;
  Layer& operator=(const Layer&) = delete;
  virtual ~Layer() = default;

  // Adds the block's output for `source` to the residual stream.
  void run(const Pass& pass, Rows source, Executor& executor) {
    normalize(pass, source, executor);
    add_output(pass, executor);
  }

  // The two halves of that. The first writes the pass's input, and the second reads it.
  void normalize(const Pass& pass, Rows source, Executor& executor) const {
    executor.for_tokens(pass.tokens, [&](int token) { norm_.apply(source[token], pass.input[token]); });
  }
  virtual void add_output(const Pass& pass, Executor& executor) = 0;

 private:
  Norm norm_;
};

class AttentionLayer : public Layer {
 public:
  using Layer::Layer;

  // Only caches the keys and values of the pass's input.
  virtual void cache(const Pass& pass, Executor& executor) = 0;
};

struct LayerSetup;

std::unique_ptr<Layer> make_layer(const DeltaRule& block, LayerSetup& setup);
std::unique_ptr<AttentionLayer> make_layer(const LatentAttention& block, LayerSetup& setup, Sight sight = {});
std::unique_ptr<AttentionLayer> make_layer(const GroupedAttention& block, LayerSetup& setup, Sight sight = {});
std::unique_ptr<Layer> make_layer(const FeedForward& block, LayerSetup& setup);
std::unique_ptr<Layer> make_layer(const Experts& block, LayerSetup& setup);

template <typename... Kinds, typename... Options>
auto make_layer(const std::variant<Kinds...>& block, LayerSetup& setup, Options... options) {
  using Made = std::common_type_t<decltype(make_layer(std::declval<Kinds>(), setup, options...))...>;
  return std::visit<Made>([&](const auto& kind) { return make_layer(kind, setup, options...); }, block);
}

// What layers are made from, in the model's order. Each one takes its share of the weights, scratch and caches.
struct LayerSetup {
  const Model& model;
  const CacheLayout& layout;
  WeightStore& weights;
  int max_tokens;  // In a pass.
  int threads;
  ScratchPlan scratch;
  int64_t transient_bytes = 0;  // The furthest that a layer's scratch has reached.

  // The cosines and sines of the pass's positions outlast a layer, and serve all that have the same frequencies.
  Buffer rotations;
  std::vector<float> rotated_frequencies;

  // How many earlier layers have taken.
  int attention_blocks = 0;
  int state_pages = 0;
  int routed_experts = 0;

  Buffer add_buffer(int width) { return scratch.add(max_tokens, width); }

  // Makes a layer, whose scratch is free again for what is made after it.
  template <typename Kind, typename... Options>
  auto make_transient(const Kind& block, Options... options) {
    const ScratchPlan lasting = scratch;
    auto layer = make_layer(block, *this, options...);
    transient_bytes = std::max(transient_bytes, std::exchange(scratch, lasting).bytes());
    return layer;
  }
};

// A matrix with a buffer for its outputs.
class Projection {
 public:
  Projection(const Weight& weight, LayerSetup& setup)
      : matrix_(setup.weights.add(weight)), out_(setup.add_buffer(weight.rows)) {}

  static std::optional<Projection> if_any(const std::optional<Weight>& weight, LayerSetup& setup) {
    return weight ? std::optional(Projection(*weight, setup)) : std::nullopt;
  }

  Product of(Rows in, int tokens, const Executor& executor) const { return {matrix_, in, executor.rows(out_), tokens}; }

 private:
  const Matrix* matrix_;
  Buffer out_;
};

}  // namespace headrace::cpu
