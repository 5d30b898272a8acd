#include "backend/cpu/kernels/delta_rule.h"

#include "backend/cpu/layers/layer.h"

namespace headrace::cpu {
namespace {

std::vector<float> read_by_tap(const Weight& filter) {
  const std::vector<float> by_channel = read_vector(filter);
  std::vector<float> by_tap(by_channel.size());
  for (int i = 0; i < filter.size(); ++i) by_tap[i % filter.cols * filter.rows + i / filter.cols] = by_channel[i];
  return by_tap;
}

class DeltaRuleLayer final : public Layer {
 public:
  DeltaRuleLayer(const DeltaRule& block, LayerSetup& setup)
      : Layer(block.norm),
        weights_{.heads = block.heads,
                 .dtype = setup.model.dtype,
                 .filters = {read_by_tap(block.query_filter), read_by_tap(block.key_filter),
                             read_by_tap(block.value_filter)},
                 .decay_bias = read_vector(block.decay_bias),
                 .decay_log_rate = read_vector(block.decay_log_rate),
                 .head_norm = read_vector(block.head_norm.weight),
                 .epsilon = block.head_norm.epsilon},
        query_(block.query, setup),
        key_(block.key, setup),
        value_(block.value, setup),
        beta_(block.beta, setup),
        decay_down_(std::get<DeltaRule::ChannelDecay>(block.decay).projection.down, setup),
        gate_down_(std::get<DeltaRule::LowRank>(block.gate).down, setup),
        decay_up_(std::get<DeltaRule::ChannelDecay>(block.decay).projection.up, setup),
        gate_up_(std::get<DeltaRule::LowRank>(block.gate).up, setup),
        output_(setup.weights.add(block.output)),
        mixed_(setup.add_buffer(block.output.cols)),
        state_page_(setup.state_pages++),
        page_bytes_(setup.layout.page_bytes) {}

 private:
  void add_output(const Pass& pass, Executor& executor) override {
    const auto of = [&](const Projection& projection, Rows in) { return projection.of(in, pass.tokens, executor); };
    const Product query = of(query_, pass.input);
    const Product key = of(key_, pass.input);
    const Product value = of(value_, pass.input);
    const Product beta = of(beta_, pass.input);
    const Product decay_down = of(decay_down_, pass.input);
    const Product gate_down = of(gate_down_, pass.input);
    const Product decay = of(decay_up_, decay_down.out);
    const Product gate = of(gate_up_, gate_down.out);
    executor.multiply({query, key, value, beta, decay_down, gate_down});
    executor.multiply({decay, gate});

    const Rows mixed = executor.rows(mixed_);
    const auto page_of = [&](std::span<const Page> slot) {
      return pass.arena + index_of(slot[state_page_]) * page_bytes_;
    };
    executor.pool().run(static_cast<int>(pass.segments.size()) * weights_.heads, [&](int task, int /*thread*/) {
      const Segment& segment = pass.segments[task / weights_.heads];
      const int first = segment.first_token;
      advance_head(weights_,
                   {.tokens = segment.tokens,
                    .inputs = {query.out.from(first), key.out.from(first), value.out.from(first)},
                    .decay = decay.out.from(first),
                    .beta = beta.out.from(first),
                    .gate = gate.out.from(first),
                    .out = mixed.from(first),
                    .read_page = segment.read_state().empty() ? nullptr : page_of(segment.read_state()),
                    .write_page = page_of(segment.row->write_state)},
                   task % weights_.heads);
    });
    executor.multiply({pass.into_residual(output_, mixed)});
  }

  DeltaRuleWeights weights_;
  Projection query_, key_, value_, beta_, decay_down_, gate_down_, decay_up_, gate_up_;
  const Matrix* output_;
  Buffer mixed_;
  int state_page_;
  int64_t page_bytes_;
};

}  // namespace

std::unique_ptr<Layer> make_layer(const DeltaRule& block, LayerSetup& setup) {
  return std::make_unique<DeltaRuleLayer>(block, setup);
}

}  // namespace headrace::cpu
