#include <cmath>
#include <optional>
#include <variant>

#include "backend/cpu/delta_rule/head_run.h"
#include "backend/cpu/kernels/convolution.h"
#include "backend/cpu/kernels/vector.h"
#include "backend/cpu/layers/layer.h"
#include "delta_rule/page.h"

namespace headrace::cpu {
namespace {

using headrace::delta_rule::kFilterTaps;
using headrace::delta_rule::kHeadSize;
using headrace::delta_rule::PageLayout;

// [tap][query | key | value channels], like the window.
std::vector<float> read_filters(const DeltaRule& block) {
  std::vector<float> by_tap;
  const std::vector<float> filters[] = {read_vector(block.query_filter), read_vector(block.key_filter),
                                        read_vector(block.value_filter)};
  for (int tap = 0; tap < kFilterTaps; ++tap) {
    for (const std::vector<float>& filter : filters) {
      for (size_t i = tap; i < filter.size(); i += kFilterTaps) by_tap.push_back(filter[i]);
    }
  }
  return by_tap;
}

// The projection of the decay or of the gate: one matrix, or two with a narrow waist.
class SideProjection {
 public:
  SideProjection(const Weight& weight, LayerSetup& setup) : first_(weight, setup) {}
  SideProjection(const DeltaRule::LowRank& pair, LayerSetup& setup)
      : first_(pair.down, setup), second_(Projection(pair.up, setup)) {}

  Product start(const Pass& pass, const Executor& executor) const {
    return first_.of(pass.input, pass.tokens, executor);
  }

  // Given the product from `start` once it has run, returns the result.
  Rows finish(const Product& first, Executor& executor) const {
    if (!second_) return first.out;
    const Product second = second_->of(first.out, first.tokens, executor);
    executor.multiply({second});
    return second.out;
  }

 private:
  Projection first_;
  std::optional<Projection> second_;
};

class DeltaRuleLayer final : public Layer {
 public:
  DeltaRuleLayer(const DeltaRule& block, LayerSetup& setup)
      : Layer(block.norm),
        block_(block),
        layout_{.heads = block.heads, .key_heads = block.key_heads},
        window_type_(setup.model.dtype),
        page_bytes_(setup.layout.page_bytes),
        state_page_(setup.state_pages++),
        filters_(read_filters(block)),
        decay_bias_(read_vector(block.decay_bias)),
        decay_log_rate_(read_vector(block.decay_log_rate)),
        head_norm_(block.head_norm),
        query_(setup.weights.add(block.query)),
        key_(setup.weights.add(block.key)),
        value_(setup.weights.add(block.value)),
        output_(setup.weights.add(block.output)),
        beta_(block.beta, setup),
        decay_(std::visit([&](const auto& decay) { return SideProjection(decay.projection, setup); }, block.decay)),
        gate_(std::visit([&](const auto& gate) { return SideProjection(gate, setup); }, block.gate)),
        channels_(setup.add_buffer(layout_.window_channels())),
        mixed_(setup.add_buffer(block.output.cols)) {}

 private:
  // Of a pass's tokens.
  struct Projections {
    Rows query, key, value;  // Side by side, as in the window.
    Rows beta, decay, gate;
  };

  void add_output(const Pass& pass, Executor& executor) override {
    const Projections in = project(pass, executor);
    for_each_head(pass, executor, layout_.window_channels() / kHeadSize,
                  [&](const Segment& segment, int head) { convolve_head(pass, segment, head, in.query); });

    const Rows mixed = executor.rows(mixed_);
    const delta_rule::Operation operation = operation_on(in, mixed);
    for_each_head(pass, executor, block_.heads, [&](const Segment& segment, int head) {
      delta_rule::HeadRun run(operation, row_of(pass, segment), head, segment.row->phase == Phase::kDecode);
      for (const Snapshot& snapshot : segment.snapshots()) {
        run.run_until(snapshot.position - segment.position);
        run.write_checkpoint(layout_.slot(page_of(pass, snapshot.state)));
      }
      run.finish();
      for (int token = segment.first_token; token < segment.first_token + segment.tokens; ++token) {
        normalize_and_gate(mixed[token] + head * kHeadSize, in.gate[token] + head * kHeadSize);
      }
    });
    pass.add_over_group(executor, output_, mixed);
  }

  template <typename Function>
  static void for_each_head(const Pass& pass, Executor& executor, int heads, const Function& function) {
    executor.pool().run(static_cast<int>(pass.segments.size()) * heads,
                        [&](int task, int /*thread*/) { function(pass.segments[task / heads], task % heads); });
  }

  Projections project(const Pass& pass, Executor& executor) const {
    const Product query{query_, pass.input, executor.rows(channels_), pass.tokens};
    const Product key{key_, pass.input, query.out.from(0, query_->outputs), pass.tokens};
    const Product value{value_, pass.input, key.out.from(0, key_->outputs), pass.tokens};
    const Product beta = beta_.of(pass.input, pass.tokens, executor);
    const Product decay = decay_.start(pass, executor);
    const Product gate = gate_.start(pass, executor);
    executor.multiply({query, key, value, beta, decay, gate});
    return {query.out, key.out, value.out, beta.out, decay_.finish(decay, executor), gate_.finish(gate, executor)};
  }

  // Null for a slot without pages, which stands for a zero state.
  std::byte* page_of(const Pass& pass, std::span<const Page> slot) const {
    return slot.empty() ? nullptr : pass.arena + index_of(slot[state_page_]) * page_bytes_;
  }

  // `head` counts through the heads of the queries, the keys and the values.
  void convolve_head(const Pass& pass, const Segment& segment, int head, Rows channels) const {
    const int channel = head * kHeadSize;
    const auto window_of = [&](std::span<const Page> slot) {
      std::byte* page = page_of(pass, slot);
      return page == nullptr ? nullptr : page + layout_.window_offset() + channel * size_of(window_type_);
    };
    // A run without tokens only copies the window.
    int done = 0;
    const auto run_until = [&](int end, std::span<const Page> from, std::span<const Page> to) {
      convolve({.values = channels.from(segment.first_token + done, channel),
                .tokens = end - done,
                .position = segment.position + done,
                .filter = &filters_[channel],
                .channels = layout_.window_channels(),
                .window_type = window_type_,
                .read_window = window_of(from),
                .write_window = window_of(to)});
      done = end;
    };
    const std::span<const Page> own = segment.row->write_state;
    run_until(0, segment.read_state(), own);
    for (const Snapshot& snapshot : segment.snapshots()) {
      run_until(snapshot.position - segment.position, own, own);
      run_until(done, own, snapshot.state);
    }
    run_until(segment.tokens, own, own);
  }

  delta_rule::Operation operation_on(const Projections& in, Rows out) const {
    const auto* per_channel = std::get_if<DeltaRule::ChannelDecay>(&block_.decay);
    return {.heads = block_.heads,
            .key_heads = block_.key_heads,
            .type = delta_rule::Type::kFloat32,
            .query = {in.query.data, in.query.stride},
            .key = {in.key.data, in.key.stride},
            .value = {in.value.data, in.value.stride},
            .beta = {in.beta.data, in.beta.stride},
            .decay = {.input = {in.decay.data, in.decay.stride},
                      .per_channel = per_channel != nullptr,
                      .log_rate = decay_log_rate_.data(),
                      .bias = decay_bias_.data(),
                      .lower_bound = per_channel != nullptr ? per_channel->lower_bound.value_or(0) : 0},
            .scale = 1 / std::sqrt(float{kHeadSize}),
            .out = {out.data, out.stride}};
  }

  delta_rule::Row row_of(const Pass& pass, const Segment& segment) const {
    return {.live = true,
            .first_token = segment.first_token,
            .token_count = segment.tokens,
            .position = segment.position,
            .from = layout_.slot(page_of(pass, segment.read_state())),
            .to = layout_.slot(page_of(pass, segment.row->write_state))};
  }

  void normalize_and_gate(float* head, const float* gate) const {
    head_norm_.apply(head, head);
    const bool is_silu = block_.gate_activation == DeltaRule::GateActivation::kSilu;
    (is_silu ? apply_silu_gate : apply_sigmoid_gate)({head, kHeadSize}, gate);
  }

  const DeltaRule& block_;
  PageLayout layout_;
  DType window_type_;
  int64_t page_bytes_;
  int state_page_;

  std::vector<float> filters_, decay_bias_, decay_log_rate_;
  Norm head_norm_;
  const Matrix *query_, *key_, *value_, *output_;
  Projection beta_;
  SideProjection decay_, gate_;
  Buffer channels_, mixed_;
};

}  // namespace

std::unique_ptr<Layer> make_layer(const DeltaRule& block, LayerSetup& setup) {
  return std::make_unique<DeltaRuleLayer>(block, setup);
}

}  // namespace headrace::cpu
