// The expert layer. Its core takes lists of rows, and so serves token-major and batched input alike.
#include <stdexcept>

#include "backend/cuda/wide/product.h"
#include "backend/cuda/wide/wide.h"

namespace headrace::cuda::wide {
namespace {

// Both products of each group of an Mlp, over the rows in that group's list. It reads and writes no others.
class ListedMlps {
 public:
  ListedMlps(Carver& carver, const Mlp& mlps, int64_t rows, int capacity)
      : mlps_(mlps),
        counters_(carver.take<Counter>(mlps.down.groups + kProducts)),
        lists_{counters_, carver.take<int>(int64_t{mlps.down.groups} * capacity), capacity},
        gated_(carve_gated(carver, mlps, rows)) {}

  // The lists' sizes, and then the tiles that each product has claimed. All must be cleared before the lists are made.
  std::span<Counter> counters() const { return {counters_, static_cast<size_t>(mlps_.down.groups + kProducts)}; }
  std::span<Counter> claimed_tiles() const { return counters().last(kProducts); }
  const ExpertLists& lists() const { return lists_; }

  // out[row] = mlps_g(input_factors[row] * input[row / rows_per_input])
  void run(const ActivationsView& input, int rows_per_input, const float* input_factors, PerToken<bf16> out,
           const Context& context) const {
    Product gate_up = gate_up_product(mlps_, input, gated_);
    gate_up.grouping = {lists_, rows_per_input, &claimed_tiles().front(), /*waits_for_lists=*/true};
    gate_up.input_factors = input_factors;
    run_product(gate_up, context);
    run_product({mlps_.down, gated_.view(), Epilogue::kStoreBf16, as_output(out), mlps_.gate_up.cols,
                 Grouping{lists_, 1, &claimed_tiles().back()}},
                context);
  }

 private:
  static constexpr int kProducts = 2;

  const Mlp& mlps_;
  Counter* counters_;
  ExpertLists lists_;
  Activations gated_;
};

// BF16 rows, and their copy in another encoding if the matrix that reads them needs one.
struct Reencoded {
  Encodings copy;
  ActivationsView view;

  Reencoded() = default;
  Reencoded(Carver& carver, const Matrix& reader, PerToken<const bf16> original, int64_t rows)
      : view(needs_copy(reader) ? copy.add(carver, reader, rows).view() : as_input(original)) {}

  static bool needs_copy(const Matrix& reader) { return reader.format != WeightFormat::kBFloat16; }
};

class ExpertLayer {
 public:
  ExpertLayer(Carver& carver, const ExpertWeights& experts, int tokens)
      : experts_(experts),
        next_(carve_next(carver, experts, tokens)),
        normalized_(next_),
        router_input_(normalized_.add(carver, experts.router, tokens).view()),
        input_(normalized_.add(carver, experts.latent ? experts.latent->down : experts.mlps.gate_up, tokens).view()),
        logits_(carver.take_rows<float>(tokens, experts.router.rows)),
        mlps_(carver, experts.mlps, int64_t{tokens} * experts.picks(), tokens),
        outputs_(carver.take_rows<bf16>(tokens * experts.picks(), experts.mlps.gate_up.cols)) {
    picks_ = {mlps_.lists(), carver.take<float>(int64_t{tokens} * experts.picks())};
    if (experts.scales_input) picks_.input_factors = carver.take<float>(int64_t{tokens} * experts.picks());
    if (experts.separate_shared) carve_shared(carver, *experts.separate_shared, tokens);
    if (experts.latent) carve_latent(carver, *experts.latent, tokens);
  }

  Stream add_to(const Stream& stream, Norm next, int* distinct_experts, const Context& context) const {
    normalize(stream, normalized_, mlps_.counters(), context);
    run_product({experts_.router, router_input_, Epilogue::kStoreFloat, as_output(logits_), experts_.router.rows},
                context);
    route(experts_, logits_, picks_, distinct_experts, context);

    const ActivationsView input = experts_.latent ? enter_latent(*experts_.latent, context) : input_;
    mlps_.run(input, experts_.picks(), picks_.input_factors, outputs_, context);
    Combination sum{.picked = {outputs_, picks_.weights, experts_.picks()}, .has_absent = experts_.map != nullptr};
    if (experts_.latent) {
      leave_latent(*experts_.latent, sum, stream, context);
      sum = {};
    }
    if (experts_.separate_shared) sum.shared = run_shared(*experts_.separate_shared, context);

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
    picks_.shared_weights = carver.take<float>(tokens);
  }

  void carve_latent(Carver& carver, const ExpertLatent& latent, int tokens) {
    if (experts_.has_shared()) throw std::logic_error("A shared expert cannot be stacked with latent ones");
    latent_.rows = carver.take_rows<bf16>(tokens, latent.up.cols);
    latent_.input = {carver, experts_.mlps.gate_up, latent_.rows, tokens};
    latent_.sum = carver.take_rows<float>(tokens, latent.up.cols);
    latent_.up_input = latent_.normalized.add(carver, latent.up, tokens).view();
  }

  Terms run_shared(const Mlp& mlp, const Context& context) const {
    run_product(gate_up_product(mlp, shared_.input, shared_.gated), context);
    run_product({mlp.down, shared_.gated.view(), Epilogue::kStoreBf16, as_output(shared_.output), mlp.gate_up.cols},
                context);
    return {shared_.output, picks_.shared_weights, 1};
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
  PerToken<float> logits_;
  ListedMlps mlps_;
  PerToken<bf16> outputs_;
  Picks picks_;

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
  return carver.bytes();
}

size_t workspace_bytes(const Mlp& mlps, const ExpertBatches& batches) {
  Carver carver;
  const BatchBuffers buffers(carver, mlps, batches);
  return carver.bytes();
}

Stream add_experts(const ExpertWeights& experts, const Stream& stream, Norm next, int* distinct_experts,
                   const Context& context) {
  Carver carver(context.workspace);
  return ExpertLayer(carver, experts, context.tokens.padded).add_to(stream, next, distinct_experts, context);
}

void run_expert_batches(const Mlp& mlps, const ExpertBatches& in, PerToken<bf16> out, const Context& context) {
  Carver carver(context.workspace);
  const BatchBuffers buffers(carver, mlps, in);
  const Context batched{{.padded = in.capacity}, context.workspace, context.stream};
  list_batches(mlps, in, buffers.mlps.lists(), buffers.input.copy, buffers.mlps.claimed_tiles(), batched);
  buffers.mlps.run(buffers.input.view, 1, nullptr, out, batched);
}

}  // namespace headrace::cuda::wide
