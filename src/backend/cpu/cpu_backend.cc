#include "backend/cpu/cpu_backend.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <deque>
#include <utility>

#include "backend/arena.h"
#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/vector.h"
#include "backend/cpu/machine.h"
#include "backend/cpu/network.h"
#include "core/error.h"

namespace headrace::cpu {
namespace {

// A launched step with all that it points to, and the sequences that were seated before it.
struct QueuedStep {
  std::vector<std::pair<Lane, Sampler>> bindings;
  std::vector<Row> rows;
  std::vector<std::vector<Token>> tokens;
  std::vector<std::vector<Page>> pages;

  void add(Row row) {
    for (auto* list : {&row.tokens, &row.scored}) *list = tokens.emplace_back(list->begin(), list->end());
    for (auto* list : {&row.kv_pages, &row.chunk_pages, &row.read_state, &row.write_state}) {
      *list = pages.emplace_back(list->begin(), list->end());
    }
    rows.push_back(row);
  }
};

// The machine has other work, so the caches get only half of what the weights and the scratch leave free.
MemoryBudget budget_for(int threads, int64_t weight_bytes, int64_t scratch_bytes) {
  const int64_t free = available_memory();
  return {.device_name = fmt::format("CPU ({} thread{}, {})", threads, threads == 1 ? "" : "s", vector_target()),
          .available_bytes = free - std::max<int64_t>(free - weight_bytes - scratch_bytes, 0) / 2,
          .weight_bytes = weight_bytes,
          .scratch_bytes = scratch_bytes};
}

// A step runs when it is collected, on the caller's thread and the pool's. Launching the next one thus delays no token.
class CpuBackend final : public Backend {
 public:
  CpuBackend(const Model& model, const BackendOptions& options)
      : model_(model),
        poison_(options.poison),
        executor_(usable_threads()),
        weights_(model.dtype),
        network_(model, options, weights_, executor_),
        capacity_(plan_capacity(model, options,
                                budget_for(executor_.pool().size(), weights_.bytes(),
                                           executor_.workspace_bytes() + network_.scratch_bytes()))),
        arena_(capacity_.pages * capacity_.layout.page_bytes + kArenaSlackBytes),
        samplers_(options.max_num_seqs) {
    executor_.allocate(network_.scratch_bytes());
    weights_.load(executor_.pool(), model.files != nullptr, options.on_progress);
  }

  const Capacity& capacity() const override { return capacity_; }

  void bind(Lane lane, const Sampling& sampling, std::span<const Token> prompt,
            std::span<const Token> output) override {
    invariant(is_below(index_of(lane), std::ssize(samplers_)), "a lane is out of range");
    next_.bindings.emplace_back(lane, Sampler(sampling, prompt, output));
  }

  void launch(Step step) override {
    invariant(queue_.size() < kMaxStepsInFlight, "too many steps are in flight");
    for (const Row& row : step) {
      check(row);
      next_.add(row);
    }
    queue_.push_back(std::exchange(next_, {}));
  }

  StepResult collect() override {
    invariant(!queue_.empty(), "no step is in flight");
    QueuedStep step = std::move(queue_.front());
    queue_.pop_front();
    for (auto& [lane, sampler] : step.bindings) samplers_[index_of(lane)] = std::move(sampler);
    if (poison_) spread(*poison_, step.rows);
    return network_.run(step.rows, arena_.data(), samplers_);
  }

  HardwareLimits measure_limits() override {
    constexpr int kChunks = 256;  // Together well beyond a last-level cache.
    constexpr int64_t kChunkBytes = 2 << 20;
    const Region region(kChunks * kChunkBytes);
    const auto chunk = [&](int index) {
      return std::span(reinterpret_cast<float*>(region.data() + index * kChunkBytes), kChunkBytes / sizeof(float));
    };
    executor_.pool().run(kChunks, [&](int index, int /*thread*/) { std::memset(chunk(index).data(), 1, kChunkBytes); });
    HardwareLimits limits;
    for (int attempt = 0; attempt < 5; ++attempt) {
      const auto start = std::chrono::steady_clock::now();
      executor_.pool().run(kChunks, [&](int index, int /*thread*/) { finite_maximum(chunk(index)); });
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      limits.read_bytes_per_second = std::max(limits.read_bytes_per_second, kChunks * kChunkBytes / time.count());
    }
    return limits;
  }

 private:
  static bool is_below(int64_t index, int64_t end) { return index >= 0 && index < end; }

  void check(const Row& row) const {
    invariant(is_below(index_of(row.lane), std::ssize(samplers_)), "a lane is out of range");
    invariant(row.token_count() > 0, "a row has no tokens");
    check_pages(row, capacity_.layout);
    for (const auto pages : {row.kv_pages, row.chunk_pages, row.read_state, row.write_state}) {
      for (const Page page : pages) invariant(is_below(index_of(page), capacity_.pages), "a page is out of range");
    }
    for (const auto tokens : {row.tokens, row.scored}) {
      for (const Token token : tokens) invariant(is_below(token, model_.vocabulary_size), "a token is out of range");
    }
  }

  void spread(Poison poison, Step step) {
    const int64_t page_bytes = capacity_.layout.page_bytes;
    std::memset(executor_.scratch().data(), static_cast<int>(poison), executor_.scratch().size());
    for (const Page page : fresh_pages(step, capacity_.layout)) {
      std::memset(arena_.data() + index_of(page) * page_bytes, static_cast<int>(poison), page_bytes);
    }
  }

  const Model& model_;
  std::optional<Poison> poison_;
  Executor executor_;
  WeightStore weights_;
  Network network_;
  Capacity capacity_;
  Region arena_;
  std::vector<Sampler> samplers_;
  QueuedStep next_;
  std::deque<QueuedStep> queue_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Model& model, const BackendOptions& options) {
  return std::make_unique<CpuBackend>(model, options);
}

}  // namespace headrace::cpu
