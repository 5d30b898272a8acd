// What drafts, masks and copies of pages add to a decoding step, at the Backend interface, with random FP8 weights.
//
//   draft_bench MODEL [mtp | DRAFTER] [STREAMS...]
//
// Each stream is made to draw one token of its own for ever, and its drafts are others: random ones, or what the
// drafter samples. So they spread over the experts as real text does, and all are rejected.
#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <chrono>
#include <exception>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "models/load.h"

namespace headrace {
namespace {

constexpr int kPromptTokens = 1024;
constexpr int kWarmSteps = 4;
constexpr int kTimedSteps = 24;
constexpr int kContext = 2048;
constexpr int64_t kSpillBytes = 1 << 30;

struct Workload {
  int drafts = 0;
  bool proposes = false;    // Otherwise the drafts are guessed.
  bool first_only = false;  // Whether only one stream has them.
  bool constrained = false;
  std::vector<PageCopy> copies;  // Before each step.
};

struct Cost {
  double milliseconds = 0;
  double experts = 0;
};

class Streams {
 public:
  Streams(Backend& backend, int count, int vocabulary) : backend_(backend), vocabulary_(vocabulary) {
    const CacheLayout& layout = backend.capacity().layout;
    const size_t share = layout.pages_for(kContext);
    pages_.resize(count * share);
    std::ranges::generate(pages_, [next = 0]() mutable { return Page{next++}; });
    for (int i = 0; i < count; ++i) {
      const auto own = std::span(pages_).subspan(i * share, share);
      const size_t kv_pages = ceil_div(kContext, layout.page_tokens);
      rows_.push_back({.lane = Lane{i},
                       .kv_pages = own.subspan(layout.state_pages, kv_pages),
                       .chunk_pages = own.subspan(layout.state_pages + kv_pages),
                       .write_state = own.first(layout.state_pages),
                       .draws = true});
      prefill(rows_.back());
    }
  }

  // Of one step, with two in flight.
  Cost measure(const Workload& workload) {
    auto start = std::chrono::steady_clock::now();
    int64_t experts = 0;
    launch(workload);
    constrain(workload);
    for (int step = -kWarmSteps; step < kTimedSteps; ++step) {
      if (step == 0) start = std::chrono::steady_clock::now();
      launch(workload);
      experts = backend_.collect().distinct_experts;
      constrain(workload);
    }
    const std::chrono::duration<double, std::milli> elapsed = std::chrono::steady_clock::now() - start;
    backend_.collect();
    return {elapsed.count() / kTimedSteps, static_cast<double>(experts)};
  }

 private:
  Token random_token() { return static_cast<Token>(random_bits(0, drawn_++) % vocabulary_); }

  void prefill(Row& row) {
    std::vector<Token> prompt(kPromptTokens);
    std::ranges::generate(prompt, [&] { return random_token(); });
    favourites_.push_back(random_token());
    const Distribution distribution{.temperature = 1, .seed = drawn_};
    backend_.bind(row.lane, {.distribution = distribution, .biased = {{favourites_.back(), 100}}}, prompt, {});
    row.tokens = prompt;
    backend_.launch({&row, 1});
    backend_.collect();
    row.tokens = {};
    row.phase = Phase::kDecode;
    row.position = kPromptTokens;
    row.read_state = row.write_state;
  }

  void launch(const Workload& workload) {
    for (Row& row : rows_) {
      row.drafts = workload.first_only && row.lane != Lane{0} ? 0 : workload.drafts;
      row.proposes = workload.proposes ? row.drafts : 0;
      row.constrained = workload.constrained;
      row.guess = {.position = row.position, .count = workload.proposes ? 0 : 1 + workload.drafts};
      std::generate_n(row.guess.tokens, row.guess.count, [&] { return random_token(); });
      row.guess.tokens[0] = favourites_[index_of(row.lane)];
    }
    backend_.copy_pages(workload.copies);
    backend_.launch(rows_);
    for (Row& row : rows_) ++row.position;
  }

  void constrain(const Workload& workload) {
    if (workload.constrained) backend_.constrain([](std::span<uint32_t> masks) { std::ranges::fill(masks, ~0U); });
  }

  Backend& backend_;
  int vocabulary_;
  uint64_t drawn_ = 0;
  std::vector<Page> pages_;
  std::vector<Row> rows_;
  std::vector<Token> favourites_;
};

// Of as many pages as a sequence has.
std::vector<PageCopy> copies_between(int from, int to, const CacheLayout& layout) {
  std::vector<PageCopy> copies(layout.pages_for(kContext));
  for (PageCopy& copy : copies) copy = {Page{from++}, Page{to++}};
  return copies;
}

void report(Backend& backend, const Model& model, int count) {
  Streams streams(backend, count, model.vocabulary_size);
  const Cost plain = streams.measure({});
  const auto print = [&](const std::string& name, const Cost& cost) {
    fmt::print("{:7} {:<20} {:8.3f} {:6.3f} {:8.0f}\n", count, name, cost.milliseconds,
               cost.milliseconds / plain.milliseconds, cost.experts);
  };
  print("plain", plain);
  print("masked", streams.measure({.constrained = true}));
  const Capacity& capacity = backend.capacity();
  const int spare = capacity.pages - static_cast<int>(capacity.layout.pages_for(kContext));
  print("copying a sequence", streams.measure({.copies = copies_between(0, spare, capacity.layout)}));
  print("spilling one", streams.measure({.copies = copies_between(0, capacity.pages, capacity.layout)}));
  print("restoring one", streams.measure({.copies = copies_between(capacity.pages, spare, capacity.layout)}));
  for (const int drafts : {1, 3, kMaxDrafts}) {
    const bool proposes = model.drafter.has_value();
    if (proposes && drafts > model.drafter->max_drafts) continue;
    print(fmt::format("{} {}", proposes ? "round of" : "verifying", drafts + (proposes ? 0 : 1)),
          streams.measure({.drafts = drafts, .proposes = proposes}));
  }
  if (count > 1) print("one verifying 4", streams.measure({.drafts = 3, .first_only = true}));
}

void run(std::span<char* const> arguments) {
  LoadOptions load{.quantize_fp8 = true, .dummy_weights = true};
  std::vector<int> counts;
  for (const std::string argument : arguments.subspan(1)) {
    if (std::isdigit(argument.front()) != 0) {
      counts.push_back(std::stoi(argument));
    } else {
      load.drafter = {.folder = argument == "mtp" ? "" : argument, .max_drafts = kMaxDrafts};
    }
  }
  if (counts.empty()) counts = {1, 8, 64};

  const Model model = load_model(arguments.front(), load);
  const auto start = std::chrono::steady_clock::now();
  const auto backend = make_backend(Device::kAuto, model,
                                    {.max_model_len = kContext, .spill_bytes = kSpillBytes, .max_drafts = kMaxDrafts});
  const std::chrono::duration<double> starting = std::chrono::steady_clock::now() - start;
  fmt::print("{}, started in {:.2f} s\n", backend->capacity().device_name, starting.count());
  fmt::print("streams {:<20} {:>8} {:>6} {:>8}\n", "step", "ms", "ratio", "experts");
  for (const int count : counts) report(*backend, model, count);
}

}  // namespace
}  // namespace headrace

int main(int argc, char** argv) {
  if (argc < 2) {
    fmt::print(stderr, "usage: draft_bench MODEL [mtp | DRAFTER] [STREAMS...]\n");
    return 2;
  }
  try {
    headrace::run(std::span(argv, argc).subspan(1));
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
