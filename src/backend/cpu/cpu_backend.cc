#include "backend/cpu/cpu_backend.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <deque>
#include <utility>
#include <variant>

#include "backend/arena.h"
#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/vector.h"
#include "backend/cpu/machine.h"
#include "backend/cpu/network.h"
#include "core/constraint.h"
#include "core/error.h"

namespace headrace::cpu {
namespace {

// A launched step with all that it points to.
struct QueuedStep {
  StepSize agreed;
  std::vector<Row> rows;
  std::vector<std::vector<Token>> tokens;
  std::vector<std::vector<Page>> pages;
  std::vector<std::vector<Snapshot>> snapshots;
  std::vector<uint32_t> masks;

  void add(Row row) {
    const auto keep = [&](std::span<const Page>& list) { list = pages.emplace_back(list.begin(), list.end()); };
    for (auto* list : {&row.tokens, &row.scored}) *list = tokens.emplace_back(list->begin(), list->end());
    for (auto* list : {&row.kv_pages, &row.chunk_pages, &row.read_state, &row.write_state}) keep(*list);
    row.snapshots = snapshots.emplace_back(row.snapshots.begin(), row.snapshots.end());
    for (Snapshot& snapshot : snapshots.back()) keep(snapshot.state);
    rows.push_back(row);
  }
};

struct Binding {
  Lane lane;
  Sampler sampler;
};

using Command = std::variant<Binding, std::vector<PageCopy>, QueuedStep>;

// The machine has other work, and a prefix cache fills whatever it is given. The caches therefore get a quarter of what
// the weights and the scratch leave free, or up to half if one sequence needs that.
MemoryBudget budget_for(int threads, int ranks_on_host, int64_t weight_bytes, int64_t scratch_bytes) {
  const int64_t free = available_memory() / ranks_on_host;
  const int64_t left = std::max<int64_t>(free - weight_bytes - scratch_bytes, 0);
  return {.device_name = fmt::format("CPU ({} thread{}, {})", threads, threads == 1 ? "" : "s", vector_target()),
          .available_bytes = free - left / 2,
          .weight_bytes = weight_bytes,
          .scratch_bytes = scratch_bytes,
          .ample_cache_bytes = left / 4};
}

// The members of a group must draw the same tokens, so they must round alike.
Exchange exchange_of(const RankPlace& place, Collectives* collectives) {
  if (place.layout.ranks() == 1) return {};
  invariant(collectives != nullptr, "a shard comes with collectives");
  std::array<char, 32> own{};
  std::string_view(vector_target()).copy(own.data(), own.size() - 1);
  const auto all = gather_values(*collectives, place, Scope::kAll, own);
  for (int rank = 0; rank < place.layout.ranks(); ++rank) {
    const int first = rank - RankPlace{place.layout, rank}.member();
    if (all[rank] == all[first]) continue;
    throw SetupError(
        fmt::format("Ranks {} and {} are in one group, but their processors differ ({} and {}). Run each "
                    "group on hosts of one kind.",
                    first, rank, all[first].data(), all[rank].data()));
  }
  return {place, collectives};
}

// A step runs when it is collected, on the caller's thread and the pool's. Launching the next one thus delays no token.
class CpuBackend final : public Backend {
 public:
  CpuBackend(const Model& model, const BackendOptions& options)
      : model_(model),
        poison_(options.poison),
        max_drafts_(options.max_drafts),
        traces_drafts_(options.trace_drafts),
        executor_(usable_threads(options.ranks_on_host), exchange_of(model.place, options.collectives)),
        weights_(model.dtype),
        network_(model, options, weights_, executor_),
        capacity_(plan_capacity(model, options,
                                budget_for(executor_.pool().size(), options.ranks_on_host, weights_.bytes(),
                                           executor_.workspace_bytes() + network_.scratch_bytes()))),
        arena_(all_pages() * capacity_.layout.page_bytes + kArenaSlackBytes),
        lanes_(options.max_num_seqs) {
    executor_.allocate(network_.scratch_bytes());
    weights_.load(executor_.pool(), model.files != nullptr, options.on_progress);
  }

  const Capacity& capacity() const override { return capacity_; }

  void bind(Lane lane, const Sampling& sampling, std::span<const Token> prompt,
            std::span<const Token> output) override {
    invariant(is_below(index_of(lane), std::ssize(lanes_)), "a lane is out of range");
    enqueue(Binding{lane, Sampler(sampling, prompt, output)});
  }

  void launch(Step step, const StepSize& agreed) override {
    invariant(steps_in_flight_ < kMaxStepsInFlight, "too many steps are in flight");
    const StepSize own = StepSize::of(step);
    invariant(own.tokens <= agreed.tokens && own.decoding_row_tokens <= agreed.decoding_row_tokens,
              "the agreed size covers the step");
    QueuedStep queued{.agreed = agreed};
    for (const Row& row : step) {
      check(row);
      queued.add(row);
      queued.masks.resize(queued.masks.size() + mask_words_of(row));
    }
    const bool is_constrained = !queued.masks.empty();
    enqueue(std::move(queued));
    awaits_masks_ = is_constrained;
    ++steps_in_flight_;
  }

  void constrain(const std::function<void(std::span<uint32_t>)>& fill) override {
    invariant(std::exchange(awaits_masks_, false), "no step awaits masks");
    fill(std::get<QueuedStep>(queue_.back()).masks);
  }

  void copy_pages(std::span<const PageCopy> copies) override {
    for (const auto& [from, to] : copies) {
      invariant(is_below(index_of(from), all_pages()) && is_below(index_of(to), all_pages()), "a page is out of range");
    }
    enqueue(std::vector(copies.begin(), copies.end()));
  }

  void read_page(Page page, std::span<std::byte> bytes) override {
    std::ranges::copy(settled_bytes(page, bytes.size()), bytes.begin());
  }

  void write_page(Page page, std::span<const std::byte> bytes) override {
    std::ranges::copy(bytes, settled_bytes(page, bytes.size()).begin());
  }

  StepResult collect() override {
    invariant(steps_in_flight_-- > 0, "no step is in flight");
    while (results_.empty()) run_next();
    StepResult result = std::move(results_.front());
    results_.pop_front();
    return result;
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

  // Spill pages are no different from the others here.
  int64_t all_pages() const { return int64_t{capacity_.pages} + capacity_.spill_pages; }

  std::span<std::byte> bytes_of(Page page) const {
    return arena_.bytes().subspan(index_of(page) * capacity_.layout.page_bytes, capacity_.layout.page_bytes);
  }

  // The first bytes of a page, once all that is queued has run.
  std::span<std::byte> settled_bytes(Page page, size_t count) {
    invariant(is_below(index_of(page), capacity_.pages) && std::cmp_less_equal(count, capacity_.layout.page_bytes),
              "an access lies within a page of the arena");
    while (!queue_.empty()) run_next();
    return bytes_of(page).first(count);
  }

  size_t mask_words_of(const Row& row) const {
    return row.constrained ? (1 + row.drafts) * mask_words(model_.vocabulary_size) : 0;
  }

  void check(const Row& row) const {
    invariant(is_below(index_of(row.lane), std::ssize(lanes_)), "a lane is out of range");
    invariant(row.token_count() > 0, "a row has no tokens");
    invariant(is_below(row.drafts, max_drafts_ + 1), "a row has too many drafts");
    invariant(is_below(row.proposes, model_.drafter ? model_.drafter->max_drafts + 1 : 1), "a row proposes too many");
    invariant(is_below(row.guess.count, Guess::kMaxTokens + 1), "a guess is too long");
    check_pages(row, capacity_.layout);
    const auto check_range = [&](std::span<const Page> pages) {
      for (const Page page : pages) invariant(is_below(index_of(page), capacity_.pages), "a page is out of range");
    };
    for (const auto pages : {row.kv_pages, row.chunk_pages, row.read_state, row.write_state}) check_range(pages);
    for (const Snapshot& snapshot : row.snapshots) check_range(snapshot.state);
    for (const auto tokens :
         {row.tokens, row.scored, {row.guess.tokens, row.guess.tokens + row.guess.count}, {&row.following, 1}}) {
      for (const Token token : tokens) invariant(is_below(token, model_.vocabulary_size), "a token is out of range");
    }
  }

  void enqueue(Command command) {
    invariant(!awaits_masks_, "a step awaits its masks");
    queue_.push_back(std::move(command));
  }

  void run_next() {
    invariant(!awaits_masks_ || queue_.size() > 1, "a step awaits its masks");
    std::visit([this](auto& command) { run(command); }, queue_.front());
    queue_.pop_front();
  }

  void run(Binding& binding) { lanes_[index_of(binding.lane)] = {std::move(binding.sampler)}; }

  void run(const std::vector<PageCopy>& copies) {
    for (const auto& [from, to] : copies) std::memmove(bytes_of(to).data(), bytes_of(from).data(), bytes_of(to).size());
  }

  void run(const QueuedStep& step) {
    if (poison_) spread(*poison_, step.rows);
    std::vector<Turn> turns;
    turns.reserve(step.rows.size());
    std::span<const uint32_t> masks = step.masks;
    for (const Row& row : step.rows) {
      const Turn& turn =
          turns.emplace_back(row, lanes_[index_of(row.lane)], masks.first(mask_words_of(row)), traces_drafts_);
      masks = masks.subspan(mask_words_of(row));
      if (turn.tokens() > 0)
        check_pages(turn.row(), capacity_.layout);  // Its real position may lie in an earlier chunk.
    }
    results_.push_back(network_.run(turns, step.agreed, arena_.data()));
  }

  void spread(Poison poison, Step step) {
    const auto fill = [&](std::span<std::byte> bytes) {
      std::memset(bytes.data(), static_cast<int>(poison), bytes.size());
    };
    fill(executor_.scratch());
    for (const Page page : fresh_pages(step, capacity_.layout)) fill(bytes_of(page));
  }

  const Model& model_;
  std::optional<Poison> poison_;
  int max_drafts_;
  bool traces_drafts_;
  Executor executor_;
  WeightStore weights_;
  Network network_;
  Capacity capacity_;
  Region arena_;
  std::vector<LaneState> lanes_;

  std::deque<Command> queue_;
  std::deque<StepResult> results_;  // Of steps that have run, but are not collected.
  int steps_in_flight_ = 0;
  bool awaits_masks_ = false;  // The last command does.
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Model& model, const BackendOptions& options) {
  return std::make_unique<CpuBackend>(model, options);
}

MemoryNeeds measure_backend(const Model& model, const BackendOptions& options) {
  Executor executor(usable_threads(options.ranks_on_host));
  WeightStore weights(model.dtype);
  const Network network(model, options, weights, executor);
  return {weights.bytes(), executor.workspace_bytes() + network.scratch_bytes()};
}

}  // namespace headrace::cpu
