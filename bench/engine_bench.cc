// The processor time of a step: planning it and turning its result into progress, over a back end that is free.

#include <fmt/format.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <ctime>
#include <deque>
#include <random>

#include "engine/pipeline.h"
#include "engine/speculator.h"

namespace headrace {
namespace {

constexpr int kOutputTokens = 4096;

// Tokens with the frequencies of words in a text, so that short matches abound.
class Babble {
 public:
  Token operator()() { return static_cast<Token>(std::exp(log_rank_(random_))); }

 private:
  std::mt19937 random_;
  std::uniform_real_distribution<float> log_rank_{0, 12};
};

class FreeBackend : public Backend {
 public:
  const Capacity& capacity() const override { return capacity_; }
  void bind(Lane, const Sampling&, std::span<const Token>, std::span<const Token>) override {}
  void launch(Step step, const StepSize&) override { draws_.push_back(std::ranges::count_if(step, &Row::draws)); }
  void constrain(const std::function<void(std::span<uint32_t>)>&) override {}
  void copy_pages(std::span<const PageCopy>) override {}
  void read_page(Page, std::span<std::byte>) override {}
  void write_page(Page, std::span<const std::byte>) override {}
  HardwareLimits measure_limits() override { return {}; }

  StepResult collect() override {
    StepResult result{.runs = std::vector(draws_.front(), Run{.count = 1}),
                      .drawn = std::vector(draws_.front(), ScoredToken{.finite = true})};
    for (ScoredToken& drawn : result.drawn) drawn.token = babble_();
    draws_.pop_front();
    return result;
  }

 private:
  Capacity capacity_{.layout = {.page_tokens = 256, .state_pages = 20}, .pages = 1 << 16, .max_model_len = 1 << 20};
  std::deque<size_t> draws_;
  Babble babble_;
};

void measure(int streams, int prompt_tokens, bool drafts) {
  FreeBackend backend;
  Pipeline pipeline(backend, {.max_num_seqs = streams},
                    drafts ? std::make_unique<Speculator>(Speculation{.max_drafts = kMaxDrafts}) : nullptr);
  Babble babble;
  for (int index = 0; index < streams; ++index) {
    std::vector<Token> prompt(prompt_tokens);
    std::ranges::generate(prompt, std::ref(babble));
    pipeline.add(SequenceId(index), {.prompt = std::move(prompt), .max_tokens = kOutputTokens});
  }
  double decoding = 0;
  double longest = 0;
  while (!pipeline.idle()) {
    const int64_t decode_steps = pipeline.stats().decode_steps;
    const std::clock_t start = std::clock();
    launch_together(std::array{&pipeline});
    pipeline.collect_step();
    const double elapsed = 1e6 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
    longest = std::max(longest, elapsed);
    if (pipeline.stats().decode_steps > decode_steps) decoding += elapsed;
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  fmt::print("{:4} streams, prompt {:7}, {:6}: {:6.1f} us a decoding step, longest step {:6.0f} us, peak {} MiB\n",
             streams, prompt_tokens, drafts ? "drafts" : "plain",
             decoding / static_cast<double>(pipeline.stats().decode_steps), longest, usage.ru_maxrss >> 10);
}

}  // namespace
}  // namespace headrace

int main() {
  for (const auto& [streams, prompt_tokens] : {std::pair{1, 1024}, {64, 1024}, {1, 1'000'000}, {256, 1024}}) {
    for (const bool drafts : {false, true}) headrace::measure(streams, prompt_tokens, drafts);
  }
}
