#include "cli/plan.h"

#include <fmt/format.h>

#include <cstdlib>
#include <string_view>

#include "backend/arena.h"
#include "blocks/cost.h"
#include "blocks/shard.h"
#include "core/units.h"

namespace headrace {
namespace {

void print_memory(const Model& model, Device device, const BackendOptions& options) {
  const int length = longest_sequence(model, options);
  const MemoryNeeds needs = measure_backend(device, model, options);
  const CacheLayout layout = lay_out_cache(model);
  const int64_t cache_bytes = options.pages.value_or(layout.pages_for(length)) * layout.page_bytes;
  const auto print = [](std::string_view what, int64_t bytes) {
    fmt::print("  {:<40}{:>12}\n", what, format_bytes(bytes));
  };
  fmt::print("Memory of each rank on {}:\n", device == Device::kCpu ? "the CPU" : "a GPU");
  print("weights", needs.weight_bytes);
  print("scratch", needs.scratch_bytes);
  print(options.pages ? fmt::format("cache of {} pages", *options.pages)
                      : fmt::format("cache for a sequence of {} tokens", length),
        cache_bytes);
  print("total", needs.weight_bytes + needs.scratch_bytes + cache_bytes);
}

void print_traffic(const Model& model, int most_streams) {
  fmt::print("A decoding step without drafts needs {} collectives, over:\n", needed_traffic(model, 1, 1).collectives);
  for (const int streams : {1, most_streams}) {
    fmt::print("  {:<40}{:>12}\n", fmt::format("with {} stream{} in each group", streams, streams == 1 ? "" : "s"),
               format_bytes(needed_traffic(model, streams, streams).bytes));
    if (most_streams == 1) break;
  }
}

}  // namespace

int run_plan(ServerOptions options) {
  const Device device = options.device == Device::kCpu ? Device::kCpu : Device::kCuda;
  options.dummy_weights = true;
  const RankLayout& layout = options.ranks.layout;
  // No rank holds more experts than the last.
  const Model model = shard(find_model(options, device).load(), {layout, layout.ranks() - 1});
  options.backend.max_num_batched_tokens = step_tokens(options, device);
  options.backend.max_drafts = plan_speculation(options.speculation, model).max_drafts;
  options.backend.ranks_on_host = layout.ranks();  // CPU ranks divide the cores, and have scratch for each thread.
  print_memory(model, device, options.backend);
  if (layout.ranks() > 1) print_traffic(model, options.backend.max_num_seqs);
  return EXIT_SUCCESS;
}

}  // namespace headrace
