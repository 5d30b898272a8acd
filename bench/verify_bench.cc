// What one stream's step costs on the CPU as it verifies more drafts.
//
//   verify_bench MODEL_FOLDER
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <vector>

#include "backend/backend.h"
#include "models/load.h"

namespace headrace {
namespace {

constexpr int kRounds = 15;
constexpr int kLongest = 4096;
constexpr Token kForced = 1;

// The least milliseconds for each number of drafts, all of which pass.
std::array<double, kMaxDrafts + 1> time_steps(Backend& backend, int context, int vocabulary_size) {
  std::vector<Page> pages(backend.capacity().pages);
  for (int i = 0; i < std::ssize(pages); ++i) pages[i] = Page{i};
  const auto state = std::span(pages).first(backend.capacity().layout.state_pages);
  const auto run = [&](const Row& row) {
    backend.launch({&row, 1});
    return backend.collect().runs.front().count;
  };

  std::vector<Token> prompt(context);
  for (int i = 0; i < context; ++i) prompt[i] = static_cast<Token>(random_bits(0, i) % vocabulary_size);
  backend.bind({}, {.distribution = {.temperature = 0}, .biased = {{kForced, 100}}}, prompt, {});
  Row row{.tokens = prompt, .kv_pages = std::span(pages).subspan(state.size()), .write_state = state, .draws = true};
  run(row);

  row.phase = Phase::kDecode;
  row.tokens = {};
  row.read_state = state;
  row.position = context;
  row.guess.count = Guess::kMaxTokens;
  std::ranges::fill(row.guess.tokens, kForced);
  std::array<double, kMaxDrafts + 1> least;
  least.fill(INFINITY);
  for (int round = 0; round < kRounds; ++round) {
    for (row.drafts = 0; row.drafts <= kMaxDrafts; ++row.drafts) {
      row.guess.position = row.position;
      const auto start = std::chrono::steady_clock::now();
      row.position += run(row);
      const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
      least[row.drafts] = std::min(least[row.drafts], time.count());
    }
  }
  return least;
}

}  // namespace
}  // namespace headrace

int main(int argc, char** argv) {
  using namespace headrace;
  if (argc != 2) {
    fmt::print(stderr, "Usage: verify_bench MODEL_FOLDER\n");
    return 2;
  }
  const Model model = load_model(argv[1], {});
  const int pages = static_cast<int>(lay_out_cache(model).pages_for(kLongest));
  const auto backend = make_backend(Device::kCpu, model, {.max_num_seqs = 1, .pages = pages, .max_drafts = kMaxDrafts});
  fmt::print("{}\n", backend->capacity().device_name);
  for (const int context : {100, 1000, 3000}) {
    const auto times = time_steps(*backend, context, model.vocabulary_size);
    fmt::print("from {:4} tokens: {:5.2f} ms; with 1 to {} drafts, times", context, times.front(), kMaxDrafts);
    for (const double time : std::span(times).subspan(1)) fmt::print(" {:.2f}", time / times.front());
    fmt::print("\n");
  }
}
