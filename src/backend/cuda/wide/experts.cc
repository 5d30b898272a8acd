// The expert layer. Its core takes lists of rows, and so serves token-major and batched input alike.
#include <algorithm>
#include <stdexcept>

#include "backend/cuda/wide/mlp_products.h"
#include "backend/cuda/wide/wide.h"

namespace headrace::cuda::wide {
namespace {

// Each group of an Mlp over the rows in that group's list. It reads and writes no others.
class ListedMlps {
 public:
  ListedMlps(Carver& carver, const Mlp& mlps, int64_t rows, int capacity)
      : mlps_(mlps),
        counters_(carver.take<Counter>(counter_count())),
        lists_{counters_, carver.take<int>(int64_t{mlps.down.groups} * capacity), capacity},
        gated_(carve_gated(carver, mlps, rows)) {}

  // The lists' sizes, and then the products' counters. All must be cleared before the lists are made.
  std::span<Counter> counters() const { return {counters_, counter_count()}; }
  std::span<Counter> product_counters() const { return counters().subspan(mlps_.down.groups); }
  std::span<Counter> shared_counters() const { return counters().last(MlpProducts::counter_count(1)); }
  const ExpertLists& lists() const { return lists_; }

  // out[row] = mlps_g(input_factors[row] * input[row / rows_per_input])
  MlpProducts products(const ActivationsView& input, float token_share, int rows_per_input, const float* input_factors,
                       PerToken<bf16> out) const {
    MlpProducts products(mlps_, input, gated_, out, product_counters());
    products.gate_up.grouping = {lists_, token_share, rows_per_input};
    products.gate_up.input_factors = input_factors;
    products.down.grouping = {lists_, token_share};
    return products;
  }

 private:
  size_t counter_count() const {
    return mlps_.down.groups + MlpProducts::counter_count(mlps_.down.groups) + MlpProducts::counter_count(1);
  }

  const Mlp& mlps_;
  Counter* counters_;
  ExpertLists lists_;
  Activations gated_;
};

// Removes the last of a matrix's groups, and returns it.
Matrix take_last_group(Matrix& matrix) {
  const int64_t rows = int64_t{--matrix.groups} * matrix.rows;
  const int64_t scales = scale_bytes(matrix.format, rows, matrix.cols);
  Matrix last = matrix;
  last.groups = 1;
  last.data = static_cast<const std::byte*>(matrix.data) + code_bytes(matrix.format, rows * matrix.cols);
  if (is_fp8(matrix.format)) last.scales += scales / int64_t{sizeof(float)};
  if (is_4bit(matrix.format)) last.group_scales = static_cast<const std::byte*>(matrix.group_scales) + scales;
  return last;
}

// With few tokens a stacked shared expert is one more that waits for its weights. With many it is better run apart.
ExpertWeights arranged_for(int tokens, ExpertWeights experts) {
  constexpr int kMostStackedTokens = 256;
  if (experts.has_shared() && experts.held() > 0 && tokens > kMostStackedTokens) {
    Mlp& mlps = experts.mlps;
    experts.separate_shared = {take_last_group(mlps.gate_up), take_last_group(mlps.down), mlps.activation};
  }
  return experts;
}

// BF16 rows, and their copy in another encoding if the matrix that reads them needs one.
struct Reencoded {
  Encodings copy;
  ActivationsView view;

  Reencoded() = default;
  Reencoded(Carver& carver, const Matrix& reader, PerToken<const bf16> original, int64_t rows)
      : view(needs_copy(reader) ? copy.add(carver, reader, rows).view() : as_input(original)) {}

  static bool needs_copy(const Matrix& reader) { return reader.format != WeightFormat::kBFloat16; }
};

// A router has few rows, so unless the tokens are many its product is split along the columns.
class Router {
 public:
  Router(Carver& carver, const Matrix& matrix, int tokens) : matrix_(matrix) {
    const int64_t outputs = std::clamp(int64_t{tokens} * matrix.cols / 2, kCheapOutputs, kBusyOutputs);
    const int most_rows = std::clamp(static_cast<int>(outputs / matrix.rows), tokens, kMaxLogitParts * tokens);
    logits_.parts = carver.take_rows<float>(most_rows, matrix.rows);
    if (matrix.cols % kScaleBlock != 0) return;  // The input's rows are padded.
    logits_.count =
        std::max(1, std::min({most_rows / std::max(tokens, 1), kMaxLogitParts, matrix.cols / kLeastColumns}));
    while (matrix.cols % (logits_.count * kStepColumns) != 0) --logits_.count;
  }

  const Logits& run(ActivationsView input, const Context& context) const {
    input.values.stride /= logits_.count;
    Product product{matrix_, input, Epilogue::kStoreFloat, as_output(logits_.parts), matrix_.rows};
    product.splits = logits_.count;
    run_product(product, context);
    return logits_;
  }

 private:
  // The partial logits may take as many bytes as the input, but at least and at most so many values.
  static constexpr int64_t kCheapOutputs = 1 << 19;
  static constexpr int64_t kBusyOutputs = 1 << 22;  // A large tile for each multiprocessor.
  static constexpr int kStepColumns = 64;
  static constexpr int kLeastColumns = 512;

  const Matrix& matrix_;
  Logits logits_;
};

// The way from a token's logits to the terms of its sum.
struct PickedExperts {
  PickedExperts(Carver& carver, const ExpertWeights& weights, int tokens)
      : experts(weights),
        mlps(carver, experts.mlps, int64_t{tokens} * experts.picks(), tokens),
        outputs(carver.take_rows<bf16>(tokens * experts.picks(), experts.mlps.gate_up.cols)),
        picks{mlps.lists(), carver.take<float>(int64_t{tokens} * experts.picks())} {
    if (experts.scales_input) picks.input_factors = carver.take<float>(int64_t{tokens} * experts.picks());
  }

  MlpProducts products(const ActivationsView& input) const {
    const float token_share = static_cast<float>(experts.active) / static_cast<float>(experts.routed);
    return mlps.products(input, token_share, experts.picks(), picks.input_factors, outputs);
  }

  Terms terms() const { return {outputs, picks.weights, experts.picks()}; }

  const ExpertWeights& experts;
  ListedMlps mlps;
  PerToken<bf16> outputs;
  Picks picks;
};

class ExpertLayer {
 public:
  ExpertLayer(Carver& carver, const ExpertWeights& experts, int tokens)
      : experts_(experts),
        next_(carve_next(carver, experts, tokens)),
        normalized_(next_),
        router_input_(normalized_.add(carver, experts.router, tokens).view()),
        input_(normalized_.add(carver, experts.latent ? experts.latent->down : experts.mlps.gate_up, tokens).view()),
        router_(carver, experts.router, tokens),
        picked_(carver, experts, tokens) {
    if (experts.separate_shared) carve_shared(carver, *experts.separate_shared, tokens);
    if (experts.latent) carve_latent(carver, *experts.latent, tokens);
  }

  Stream add_to(const Stream& stream, Norm next, int* distinct_experts, const Context& context) const {
    normalize(stream, normalized_, picked_.mlps.counters(), context);
    route(experts_, router_.run(router_input_, context), picked_.picks, distinct_experts, context);

    const ActivationsView input = experts_.latent ? enter_latent(*experts_.latent, context) : input_;
    run_mlps(picked_.products(input), context);
    Combination sum{.picked = picked_.terms()};
    if (experts_.latent) {
      leave_latent(*experts_.latent, sum, stream, context);
      sum = {};
    }
    if (experts_.separate_shared) sum.shared = {shared_.output, picked_.picks.shared_weights, 1};

    if (stream.source.data != nullptr) {  // The next block will not read the residual as it is.
      combine(sum, stream, {}, context);
      return {stream.residual, stream.hidden, next, std::nullopt, stream.source};
    }
    const Stream after{stream.residual, stream.hidden, next, likely_next_format(experts_)};
    combine(sum, after, next_, context);
    return after;
  }

 private:
  // Checkpoints in the other formats quantise only their experts.
  static WeightFormat likely_next_format(const ExpertWeights& experts) {
    return experts.mlps.gate_up.format == WeightFormat::kFp8Block ? WeightFormat::kFp8Block : WeightFormat::kBFloat16;
  }

  // First in the workspace, where project() has its input.
  static Encodings carve_next(Carver& carver, const ExpertWeights& experts, int tokens) {
    Encodings next;
    next.add(carver, {.format = likely_next_format(experts), .cols = experts.router.cols}, tokens);
    return next;
  }

  void carve_shared(Carver& carver, const Mlp& mlp, int tokens) {
    shared_.input = normalized_.add(carver, mlp.gate_up, tokens).view();
    shared_.gated = carve_gated(carver, mlp, tokens);
    shared_.output = carver.take_rows<bf16>(tokens, mlp.gate_up.cols);
    picked_.picks.shared_weights = carver.take<float>(tokens);
  }

  void carve_latent(Carver& carver, const ExpertLatent& latent, int tokens) {
    if (experts_.has_shared()) throw std::logic_error("A shared expert cannot be stacked with latent ones");
    latent_.rows = carver.take_rows<bf16>(tokens, latent.up.cols);
    latent_.input = {carver, experts_.mlps.gate_up, latent_.rows, tokens};
    latent_.sum = carver.take_rows<float>(tokens, latent.up.cols);
    latent_.up_input = latent_.normalized.add(carver, latent.up, tokens).view();
  }

  void run_mlps(const MlpProducts& routed, const Context& context) const {
    if (!experts_.separate_shared) return run_in_turn(routed, context);
    run_side_by_side(
        {*experts_.separate_shared, shared_.input, shared_.gated, shared_.output, picked_.mlps.shared_counters()},
        routed, context);
  }

  ActivationsView enter_latent(const ExpertLatent& latent, const Context& context) const {
    run_product({latent.down, input_, Epilogue::kStoreBf16, as_output(latent_.rows), latent.up.cols}, context);
    if (Reencoded::needs_copy(experts_.mlps.gate_up)) encode(latent_.rows, latent.up.cols, latent_.input.copy, context);
    return latent_.input.view;
  }

  void leave_latent(const ExpertLatent& latent, Combination sum, const Stream& stream, const Context& context) const {
    sum.overwrites = true;
    combine(sum, {latent_.sum, latent.up.cols, latent.norm}, latent_.normalized, context);
    run_product({latent.up, latent_.up_input, Epilogue::kAddFloat, as_output(stream.residual), stream.hidden}, context);
  }

  const ExpertWeights& experts_;
  Encodings next_;        // Of the stream after this layer.
  Encodings normalized_;  // Of the stream before it, partly in the same place.
  ActivationsView router_input_;
  ActivationsView input_;
  Router router_;
  PickedExperts picked_;

  struct {
    ActivationsView input;
    Activations gated;
    PerToken<bf16> output;
  } shared_;

  struct {
    PerToken<bf16> rows;
    Reencoded input;
    PerToken<float> sum;
    Encodings normalized;
    ActivationsView up_input;
  } latent_;
};

struct BatchBuffers {
  Reencoded input;
  ListedMlps mlps;

  BatchBuffers(Carver& carver, const Mlp& weights, const ExpertBatches& batches)
      : input(carver, weights.gate_up, batches.rows, int64_t{weights.down.groups} * batches.capacity),
        mlps(carver, weights, int64_t{weights.down.groups} * batches.capacity, batches.capacity) {}
};

}  // namespace

size_t workspace_bytes(const ExpertWeights& experts, int tokens) {
  Carver carver;
  const ExpertLayer layer(carver, experts, tokens);
  Carver arranged_carver;
  const ExpertWeights arranged = arranged_for(tokens, experts);
  const ExpertLayer arranged_layer(arranged_carver, arranged, tokens);
  return std::max(carver.bytes(), arranged_carver.bytes());
}

size_t workspace_bytes(const Mlp& mlps, const ExpertBatches& batches) {
  Carver carver;
  const BatchBuffers buffers(carver, mlps, batches);
  return carver.bytes();
}

Stream add_experts(const ExpertWeights& experts, const Stream& stream, Norm next, int* distinct_experts,
                   const Context& context) {
  Carver carver(context.workspace);
  const int tokens = context.tokens.padded;
  return ExpertLayer(carver, arranged_for(tokens, experts), tokens).add_to(stream, next, distinct_experts, context);
}

void add_routed(const ExpertWeights& experts, PerToken<const bf16> in, PerToken<float> logits, const Stream& out,
                int* distinct_experts, const Context& context) {
  Carver carver(context.workspace);
  const Matrix& reader = experts.mlps.gate_up;
  const Reencoded input(carver, reader, in, context.tokens.padded);
  const PickedExperts picked(carver, experts, context.tokens.padded);
  clear(picked.mlps.counters(), context);
  route(experts, {logits}, picked.picks, distinct_experts, context);
  if (Reencoded::needs_copy(reader)) encode(in, reader.cols, input.copy, context);
  run_in_turn(picked.products(input.view), context);
  combine({.picked = picked.terms()}, out, {}, context);
}

void run_expert_batches(const Mlp& mlps, const ExpertBatches& in, PerToken<bf16> out, const Context& context) {
  Carver carver(context.workspace);
  const BatchBuffers buffers(carver, mlps, in);
  const Context batched{{.padded = in.capacity}, context.workspace, context.stream};
  list_batches(mlps, in, buffers.mlps.lists(), buffers.input.copy, buffers.mlps.product_counters(), batched);
  run_in_turn(buffers.mlps.products(buffers.input.view, 1, 1, nullptr, out), batched);
}

}  // namespace headrace::cuda::wide
