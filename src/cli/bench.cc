#include "cli/bench.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>

#include "blocks/cost.h"
#include "cli/bench_report.h"
#include "cli/bench_window.h"
#include "cli/local_client.h"
#include "core/error.h"
#include "core/mapped_file.h"
#include "core/portable.h"

namespace headrace {
namespace {

// A stream's first token comes from its prompt, and is not timed as decoding.
constexpr int kTokensOutsideWindow = 1;

// Refuses what the flags alone rule out, before any time is spent on loading.
void check_batch_size(const BenchOptions& options, const ServerOptions& server) {
  for (const int streams : options.streams) {
    const int rows = ceil_div(streams, server.ranks.layout.data);
    if (rows > std::min(server.backend.max_num_seqs, server.backend.max_num_batched_tokens)) {
      throw SetupError(
          fmt::format("{} streams need --max-num-seqs and --max-num-batched-tokens of at least {}", streams, rows));
    }
  }
}

void check_room(const Capacity& capacity, int streams, int64_t length) {
  if (length > capacity.max_model_len) {
    throw SetupError(
        fmt::format("a sequence of {} tokens is longer than the {} that are served; shorten --prompt-len, "
                    "--output-len or --first-token, or raise --max-model-len",
                    length, capacity.max_model_len));
  }
  if (const int64_t pages = streams * capacity.layout.pages_for(length); pages > capacity.pages) {
    throw SetupError(
        fmt::format("{} streams of {} tokens need {} pages and the cache has {}; use fewer or shorter "
                    "streams, or raise --gpu-memory-utilization",
                    streams, length, pages, capacity.pages));
  }
}

// A constrained stream must end with its value, or the tokens after that would be timed without their masks.
std::string output_rule(const BenchOptions& options) {
  if (!options.json_schema) return R"("ignore_eos":true)";
  const MappedFile schema(*options.json_schema);
  return fmt::format(R"("structured_outputs":{{"json":{}}})", schema.text());
}

class Bench {
 public:
  Bench(const ServerOptions& server_options, BenchOptions options)
      : options_(std::move(options)),
        output_rule_(output_rule(options_)),
        server_(server_options),
        step_tokens_(step_tokens(server_options, server_.device())),
        random_(server_options.seed.value_or(0)) {
    for (const int length : options_.prompt_lengths) {
      for (const int streams : options_.streams) {
        check_room(capacity(), in_one_group(streams), int64_t{length} + options_.output_length + kTokensOutsideWindow);
      }
    }
    for (const int length : options_.first_token_lengths) check_room(capacity(), 1, length + 1);
    limits_ = server_.engine().measure_limits();
    if (options_.json_schema) time_first_token(1);  // Streams that waited for it to compile would not start together.
  }

  void run(const std::string& model_name) {
    BenchReport report{
        .model = model_name, .device = capacity().device_name, .read_bytes_per_second = limits_.read_bytes_per_second};
    show(table_heading(report));
    for (const int length : options_.prompt_lengths) {
      for (const int streams : options_.streams) show(table_row(report.decode.emplace_back(decode(streams, length))));
    }
    for (const int length : options_.first_token_lengths) {
      show(table_row(report.first_token.emplace_back(first_token(length))));
    }
    if (options_.json) fmt::print("{}", as_json(report));
  }

 private:
  const Capacity& capacity() { return server_.engine().capacity(); }

  int max_drafts() { return server_.engine().speculation().max_drafts; }

  // Prompts that share nothing are spread evenly.
  int in_one_group(int streams) { return ceil_div(streams, server_.engine().groups()); }

  void show(const std::string& line) const {
    if (options_.json) return;
    fmt::print("{}", line);
    std::fflush(stdout);
  }

  // Every prompt is new, so that no cache can help and the routing spreads.
  std::string request(int prompt_length, int max_tokens) {
    std::uniform_int_distribution<Token> any_token(0, server_.model().vocabulary_size - 1);
    std::vector<Token> prompt(static_cast<size_t>(prompt_length));
    for (Token& token : prompt) token = any_token(random_);
    return fmt::format(R"({{"prompt":[{}],"max_tokens":{},"temperature":{},"top_p":{},"logprobs":{},{},"stream":true,)"
                       R"("stream_options":{{"include_usage":true,"continuous_usage_stats":true}}}})",
                       fmt::join(prompt, ","), max_tokens, options_.temperature, options_.top_p,
                       options_.logprobs ? std::to_string(*options_.logprobs) : "null", output_rule_);
  }

  // The first streams decode while the last prompts are read, so they get room for those steps too.
  int max_tokens(int streams, int prompt_length) {
    const auto prefill_steps = ceil_div<int64_t>(int64_t{streams} * prompt_length, step_tokens_ - streams + 1);
    const int64_t wanted =
        options_.output_length + kTokensOutsideWindow + 2 * (prefill_steps + streams) * (1 + max_drafts());
    return static_cast<int>(std::min<int64_t>(wanted, capacity().max_model_len - prompt_length));
  }

  DecodeResult decode(int streams, int prompt_length) {
    std::vector<std::string> bodies(static_cast<size_t>(streams));
    for (std::string& body : bodies) body = request(prompt_length, max_tokens(in_one_group(streams), prompt_length));

    DecodeWindow window(bodies.size(), options_.output_length);
    std::optional<EngineStats> at_opening;
    EngineStats at_closing;
    const int64_t earlier_preemptions = server_.engine().stats().preemptions;
    stream_completions({server_.port()}, bodies, [&](const StreamEvent& event) {
      window.record(event);
      if (!at_opening && window.has_opened()) at_opening = server_.engine().stats();
      if (window.has_closed()) at_closing = server_.engine().stats();
      return !window.has_closed();
    });
    wait_until_idle();

    const std::optional<double> rate = window.tokens_per_second();
    if (!rate || !at_opening || at_closing.decode_steps == at_opening->decode_steps ||
        at_closing.preemptions > earlier_preemptions) {
      throw SetupError(
          fmt::format("{} streams did not decode together for long enough to be timed; raise --output-len, "
                      "or give them more room with --max-model-len and --gpu-memory-utilization{}",
                      streams, options_.json_schema ? ", or use a --json-schema whose values are longer" : ""));
    }
    const auto rows = static_cast<double>(streams * (at_closing.steps - at_opening->steps));
    const double tokens_per_step =
        1 + static_cast<double>(at_closing.drafts.accepted - at_opening->drafts.accepted) / rows;
    const double drafts = static_cast<double>(at_closing.drafts.verified - at_opening->drafts.verified) / rows;
    const std::optional<ExpertSpread> experts =
        expert_spread(static_cast<int>(std::lround(streams * (1 + drafts))), *at_opening, at_closing);
    const double bytes =
        decode_bytes(server_.model(), in_one_group(streams), prompt_length + static_cast<int>(window.mean_generated()),
                     experts ? experts->observed : 0);
    return {
        .streams = streams,
        .prompt_tokens = prompt_length,
        .tokens_per_second = *rate,
        .limit_tokens_per_second = streams * tokens_per_step * limits_.read_bytes_per_second / bytes,
        .tokens_per_step = max_drafts() > 0 ? std::optional(tokens_per_step) : std::nullopt,
        .experts = experts,
        .traffic = traffic(static_cast<int>(std::ceil(in_one_group(streams) * (1 + drafts))), *at_opening, at_closing)};
  }

  std::optional<StepTraffic> traffic(int group_tokens, const EngineStats& from, const EngineStats& to) const {
    if (server_.model().place.layout.ranks() == 1) return std::nullopt;
    const auto per_step = [&](int64_t Traffic::* count) {
      return static_cast<double>(to.decode_traffic.*count - from.decode_traffic.*count) /
             static_cast<double>(to.decode_steps - from.decode_steps);
    };
    return StepTraffic{.collectives = per_step(&Traffic::collectives),
                       .bytes = per_step(&Traffic::bytes),
                       .needed = needed_traffic(server_.model(), group_tokens, group_tokens)};
  }

  std::optional<ExpertSpread> expert_spread(int tokens, const EngineStats& from, const EngineStats& to) const {
    const int64_t layer_steps = count_expert_blocks(server_.model()) * (to.decode_steps - from.decode_steps);
    if (layer_steps == 0) return std::nullopt;
    const int64_t experts = to.decode_distinct_experts - from.decode_distinct_experts;
    return ExpertSpread{.observed = static_cast<double>(experts) / static_cast<double>(layer_steps),
                        .uniform = expected_distinct_experts(server_.model(), tokens)};
  }

  // Hanging up cancels the streams, which takes the engine a step or two.
  void wait_until_idle() {
    const auto is_busy = [](const EngineStats& stats) { return !stats.failed && stats.running + stats.waiting > 0; };
    while (is_busy(server_.engine().stats())) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }

  double time_first_token(int prompt_length) {
    double seconds = 0;
    stream_completions({server_.port()}, {request(prompt_length, 1)}, [&](const StreamEvent& event) {
      seconds = event.elapsed.count();
      return false;
    });
    return seconds;
  }

  FirstTokenResult first_token(int prompt_length) {
    time_first_token(prompt_length);
    std::vector<double> times(static_cast<size_t>(options_.repeats));
    for (double& time : times) time = time_first_token(prompt_length);
    std::ranges::sort(times);

    FirstTokenResult result{.prompt_tokens = prompt_length,
                            .seconds = (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2};
    if (limits_.bf16_flops && limits_.fp8_flops) {
      const PrefillFlops flops = prefill_flops(server_.model(), prompt_length);
      const double experts = expected_distinct_experts(server_.model(), prompt_length);
      result.limit_seconds =
          std::max(flops.bf16 / *limits_.bf16_flops + flops.fp8 / *limits_.fp8_flops,
                   decode_bytes(server_.model(), 1, prompt_length, experts) / limits_.read_bytes_per_second);
    }
    return result;
  }

  BenchOptions options_;
  std::string output_rule_;
  Server server_;
  int step_tokens_;
  HardwareLimits limits_;
  std::mt19937_64 random_;
};

}  // namespace

int run_bench(ServerOptions server_options, BenchOptions options) {
  if (options.streams.empty() && options.first_token_lengths.empty()) {
    options.streams = {1, 8};
    options.first_token_lengths = options.prompt_lengths;
  }
  check_batch_size(options, server_options);
  server_options.port = 0;
  Bench(server_options, std::move(options)).run(server_options.model);
  return EXIT_SUCCESS;
}

}  // namespace headrace
