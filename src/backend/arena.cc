#include "backend/arena.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "blocks/inventory.h"
#include "core/error.h"
#include "core/overloaded.h"

namespace headrace {
namespace {

// Beside the lanes, a prefix cache gets room for this many sequences of the greatest length, if memory allows.
constexpr int64_t kCachedSequences = 256;

std::string in_gib(int64_t bytes) {
  const double gib = static_cast<double>(bytes) / (1 << 30);
  return fmt::format("{:.{}f} GiB", gib, gib < 1 ? 3 : 1);
}

// The matrices that blocks.h marks as never quantised.
WeightList exact_matrices(const Block& block) {
  WeightList exact;
  std::visit(Overloaded{
                 [&](const DeltaRule& rule) {
                   exact = {&rule.query_filter, &rule.key_filter, &rule.value_filter};
                   if (const auto* decay = std::get_if<DeltaRule::ChannelDecay>(&rule.decay)) {
                     exact.push_back(&decay->projection.up);
                   }
                   if (const auto* gate = std::get_if<DeltaRule::LowRank>(&rule.gate)) exact.push_back(&gate->up);
                 },
                 [&](const LatentAttention& attention) { exact = {&attention.expand}; },
                 [&](const Experts& experts) { exact = {&experts.router}; },
                 [](const auto&) {},
             },
             block);
  return exact;
}

// What --quantization fp8 would take off the weights. It leaves vectors alone, and whatever is stored quantised.
int64_t bytes_saved_by_fp8(const Model& model) {
  constexpr WeightFormat kFp8 = WeightFormat::kFp8Block;
  int64_t saved = 0;
  for (const Block& block : model.blocks) {
    const WeightList exact = exact_matrices(block);
    for (const Weight* weight : weights_of(block)) {
      const bool is_quantized = is_packed(*weight) || std::holds_alternative<PackedValues>(weight->values);
      if (weight->rows == 1 || is_quantized || std::ranges::contains(exact, weight)) continue;
      saved +=
          resident_bytes(*weight) - code_bytes(kFp8, weight->size()) - scale_bytes(kFp8, weight->rows, weight->cols);
    }
  }
  return saved;
}

int64_t affordable_pages(const BackendOptions& options, const MemoryBudget& budget, const CacheLayout& layout) {
  const int64_t left = std::max<int64_t>(budget.available_bytes - budget.weight_bytes - budget.scratch_bytes, 0);
  const double allowed = options.free_memory_fraction * static_cast<double>(left + budget.withheld_bytes);
  return std::min(left, static_cast<int64_t>(allowed)) / layout.page_bytes;
}

[[noreturn]] void refuse_for_memory(const Model& model, const BackendOptions& options, const MemoryBudget& budget,
                                    const CacheLayout& layout, int64_t needed_pages) {
  const int64_t cache_bytes = needed_pages * layout.page_bytes;
  const int64_t needed = budget.weight_bytes + budget.scratch_bytes + cache_bytes;
  const int64_t shortfall = needed - budget.available_bytes;
  const int64_t fitting_pages = affordable_pages(options, budget, layout);
  const int64_t fitting_tokens = layout.tokens_in(fitting_pages);

  std::vector<std::string> remedies;
  if (shortfall <= bytes_saved_by_fp8(model)) remedies.emplace_back("--quantization fp8");
  if (fitting_tokens > 0) {
    remedies.push_back(options.pages ? fmt::format("--num-gpu-blocks-override {} or less", fitting_pages)
                                     : fmt::format("--max-model-len {} or less", fitting_tokens));
  }
  if (shortfall <= budget.withheld_bytes) {
    remedies.push_back(fmt::format("--gpu-memory-utilization above {}", options.gpu_memory_utilization));
  }
  if (options.free_memory_fraction < 1) remedies.emplace_back("a higher --free-gpu-memory-fraction");
  if (shortfall < budget.scratch_bytes) remedies.emplace_back("a lower --max-num-batched-tokens or --max-num-seqs");

  throw SetupError(fmt::format(
      "The model does not fit on {}: it needs {} ({} of weights, {} of scratch, {} of cache) and {} is available. {}",
      budget.device_name, in_gib(needed), in_gib(budget.weight_bytes), in_gib(budget.scratch_bytes),
      in_gib(cache_bytes), in_gib(std::max<int64_t>(budget.available_bytes, 0)),
      remedies.empty() ? "Use more devices (-tp; `headrace plan` gives the memory of each), or a smaller model."
                       : fmt::format("Try {}.", fmt::join(remedies, ", or "))));
}

// The most positions that a row's KV pages may have to hold.
int reach_of(const Row& row, const CacheLayout& layout) {
  return row.position + row.token_count() + (row.proposes > 0 ? layout.drafter_reach : 0);
}

// A decoding row stands behind its `position` by at most the tokens of the one step in flight.
bool may_be_in_earlier_chunk(const Row& row, const ChunkLayout& chunks) {
  return row.phase == Phase::kDecode && chunks.offset_of(row.position) <= kMaxDrafts;
}

MemoryBudget tightest_budget(const RankPlace& place, Collectives* collectives, MemoryBudget own) {
  if (place.layout.ranks() == 1) return own;
  invariant(collectives != nullptr, "a shard comes with collectives");
  struct Bytes {
    int64_t available, weights, scratch, withheld, ample_cache;
  };
  const std::vector<Bytes> all = gather_values(
      *collectives, place, Scope::kAll,
      Bytes{own.available_bytes, own.weight_bytes, own.scratch_bytes, own.withheld_bytes, own.ample_cache_bytes});
  const Bytes tightest =
      std::ranges::min(all, {}, [](const Bytes& rank) { return rank.available - rank.weights - rank.scratch; });
  return {.device_name = std::move(own.device_name),
          .available_bytes = tightest.available,
          .weight_bytes = tightest.weights,
          .scratch_bytes = tightest.scratch,
          .withheld_bytes = tightest.withheld,
          .ample_cache_bytes = std::ranges::min(all, {}, &Bytes::ample_cache).ample_cache};
}

}  // namespace

int longest_sequence(const Model& model, const BackendOptions& options) {
  if (options.max_model_len > model.max_positions) {
    throw SetupError(fmt::format("--max-model-len {} is more than the {} positions that the checkpoint declares.",
                                 *options.max_model_len, model.max_positions));
  }
  return options.max_model_len.value_or(model.max_positions);
}

Capacity plan_capacity(const Model& model, const BackendOptions& options, const MemoryBudget& own_budget) {
  const MemoryBudget budget = tightest_budget(model.place, options.collectives, own_budget);
  const int longest = longest_sequence(model, options);
  const CacheLayout layout = lay_out_cache(model);
  const int shortest = options.max_model_len.value_or(1);
  const int64_t least_pages = layout.pages_for(shortest);
  if (options.pages && *options.pages < least_pages) {
    throw SetupError(fmt::format("--num-gpu-blocks-override {} is too few: a sequence of length {} needs {} blocks.{}",
                                 *options.pages, shortest, least_pages,
                                 options.max_model_len ? " Raise it, or lower --max-model-len." : ""));
  }
  const int64_t needed_pages = options.pages ? *options.pages : least_pages;
  const int64_t affordable = affordable_pages(options, budget, layout);
  if (affordable < needed_pages) refuse_for_memory(model, options, budget, layout, needed_pages);

  const int64_t fillable = (options.max_num_seqs + kCachedSequences) * layout.pages_for(longest);
  const int64_t ample = std::max(budget.ample_cache_bytes / layout.page_bytes, layout.pages_for(longest));
  constexpr int64_t kMostPages = std::numeric_limits<int>::max();
  const int pages = options.pages.value_or(static_cast<int>(std::min({affordable, fillable, ample, kMostPages})));
  return {.device_name = budget.device_name,
          .layout = layout,
          .pages = pages,
          .spill_pages = static_cast<int>(std::min(options.spill_bytes / layout.page_bytes, kMostPages - pages)),
          .max_model_len = static_cast<int>(std::min<int64_t>(longest, layout.tokens_in(pages))),
          .weight_bytes = own_budget.weight_bytes,
          .scratch_bytes = own_budget.scratch_bytes};
}

void check_pages(const Row& row, const CacheLayout& layout) {
  invariant(std::ssize(row.kv_pages) * layout.page_tokens >= reach_of(row, layout), "a row has its KV pages");
  invariant(std::ssize(row.write_state) == layout.state_pages &&
                (row.read_state.empty() || row.read_state.size() == row.write_state.size()),
            "a row has a whole state slot");
  invariant(std::ssize(row.snapshots) <= (row.phase == Phase::kPrefill ? kMaxRowSnapshots : 0),
            "only a prefill row has snapshots, and few");
  int earliest = row.position;
  for (const Snapshot& snapshot : row.snapshots) {
    invariant(snapshot.position >= earliest && snapshot.position <= row.position + row.token_count(),
              "snapshots ascend within their row");
    invariant(std::ssize(snapshot.state) == layout.state_pages, "a snapshot has a whole state slot");
    earliest = snapshot.position;
  }
  if (!layout.chunks) return;
  invariant(row.token_count() <= layout.chunks->room_at(row.position), "a row lies within one chunk");
  invariant(std::ssize(row.chunk_pages) >= layout.chunks->pages_for(row.position, row.token_count()),
            "a row has its chunk pages");
}

std::vector<Page> fresh_pages(Step step, const CacheLayout& layout) {
  std::vector<Page> fresh;
  const auto add_started = [&](std::span<const Page> pages, int first, int end, int page_tokens) {
    for (int page = ceil_div(first, page_tokens); page < ceil_div(end, page_tokens); ++page)
      fresh.push_back(pages[page]);
  };
  for (const Row& row : step) {
    add_started(row.kv_pages, row.position, reach_of(row, layout), layout.page_tokens);
    if (layout.chunks && !may_be_in_earlier_chunk(row, *layout.chunks)) {
      const int offset = layout.chunks->offset_of(row.position);
      add_started(row.chunk_pages, offset, offset + row.token_count(), layout.chunks->page_tokens);
    }
    for (const Snapshot& snapshot : row.snapshots) fresh.append_range(snapshot.state);
    for (const Page page : row.write_state) {
      if (!std::ranges::contains(row.read_state, page)) fresh.push_back(page);
    }
  }
  return fresh;
}

}  // namespace headrace
