#include "backend/cuda/step/step_arrays.h"

#include <algorithm>

namespace headrace::cuda {

int StepGeometry::max_pages() const {
  // Beside its caches, a row lists the state that it reads and those of its snapshots.
  const int64_t caches = layout.pages_for(limits.context + layout.drafter_reach);
  return limits.rows * static_cast<int>(caches + (1 + kMaxRowSnapshots) * layout.state_pages);
}

int StepGeometry::max_decode_tokens() const { return std::min(limits.tokens, limits.rows * limits.decode_row_tokens); }

int StepGeometry::tile_tasks() const {
  constexpr int kLeast = 256;  // With fewer, reading the head would take longer than multiplying by it.
  return std::max(limits.rows, kLeast);
}

StepDescription StepGeometry::carve_description(Carver& carver) const {
  auto* rows = carver.take<StepRow>(limits.rows);
  return {.first_row = carver.measuring() ? nullptr : rows + limits.rows - 1,
          .header = carver.take<StepHeader>(1),
          .pages = carver.take<Page>(max_pages()),
          .snapshots = carver.take<DeviceSnapshot>(limits.rows * kMaxRowSnapshots),
          .tokens = carver.take<Token>(limits.tokens),
          .next_tokens = carver.take<Token>(limits.tokens),
          .tasks = carver.take<SampleTask>(max_tasks())};
}

StepArrays StepGeometry::carve(Carver& carver) const {
  StepArrays arrays{carve_description(carver)};
  arrays.rows = carver.take<DeviceRow>(limits.rows);
  arrays.live_tokens = carver.take<int>(1);
  arrays.live_tasks = carver.take<int>(ceil_div(max_tasks(), tile_tasks()));
  arrays.stops = carver.take<bool>(limits.tokens);
  arrays.distinct_experts = carver.take<int>(1);
  arrays.tile_tasks = tile_tasks();
  arrays.chunk_tokens = layout.chunks ? layout.chunks->tokens : 0;
  return arrays;
}

}  // namespace headrace::cuda
