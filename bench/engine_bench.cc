// The host's cost of a decoding step: planning it and turning its result into progress, over a back end that is free.

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <deque>

#include "engine/pipeline.h"

namespace headrace {
namespace {

constexpr int kPromptTokens = 1024;
constexpr int kOutputTokens = 4096;

class FreeBackend : public Backend {
 public:
  const Capacity& capacity() const override { return capacity_; }
  void bind(Lane, const Sampling&, std::span<const Token>, std::span<const Token>) override {}
  void launch(Step step) override { draws_.push_back(std::ranges::count_if(step, &Row::draws)); }
  HardwareLimits measure_limits() override { return {}; }

  StepResult collect() override {
    StepResult result{.drawn = std::vector(draws_.front(), ScoredToken{.finite = true})};
    draws_.pop_front();
    return result;
  }

 private:
  Capacity capacity_{.layout = {.page_tokens = 256, .state_pages = 20}, .pages = 1 << 16};
  std::deque<size_t> draws_;
};

double microseconds_per_step(int streams) {
  FreeBackend backend;
  Pipeline pipeline(backend, {.max_num_seqs = streams});
  for (int index = 0; index < streams; ++index) {
    pipeline.add(SequenceId(index), {.prompt = std::vector<Token>(kPromptTokens), .max_tokens = kOutputTokens});
  }
  const auto start = std::chrono::steady_clock::now();
  while (!pipeline.idle()) {
    pipeline.launch_steps();
    pipeline.collect_step();
  }
  const std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
  return elapsed.count() / static_cast<double>(pipeline.stats().steps);
}

}  // namespace
}  // namespace headrace

int main() {
  for (const int streams : {1, 64, 256}) {
    const double step = headrace::microseconds_per_step(streams);
    fmt::print("{:4} streams: {:6.2f} us a step, {:.2f} us a row\n", streams, step, step / streams);
  }
}
