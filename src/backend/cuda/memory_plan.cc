#include "backend/cuda/memory_plan.h"

#include <utility>

#include "backend/arena.h"
#include "backend/cuda/device.h"
#include "backend/cuda/pages/page_copier.h"
#include "core/constraint.h"

namespace headrace::cuda {
namespace {

Arena carve_pages(Carver& carver, const CacheLayout& layout, int pages) {
  return {carver.take<std::byte>(pages * layout.page_bytes), layout.page_bytes, layout.page_tokens, pages};
}

// All but the weights and the arena. Returns how much of it, from the start, is scratch.
size_t carve_working_memory(Carver& carver, const DeviceModel& shapes, const BackendOptions& options,
                            const StepGeometry& geometry, MemoryPlan& plan) {
  static_cast<Scratch&>(plan.program) = carve_scratch(carver, shapes, geometry);
  const size_t scratch_bytes = carver.bytes();
  plan.program.lanes = carve_lanes(carver, geometry.limits.rows, geometry.vocabulary);
  const int64_t mask_size = int64_t{geometry.max_decode_tokens()} * mask_words(geometry.vocabulary);
  plan.masks = {carver.take<uint32_t>(mask_size), carver.measuring() ? 0 : static_cast<size_t>(mask_size)};
  const CacheLayout& layout = geometry.layout;
  plan.staging = carve_pages(carver, layout, PageCopier::staging_pages(options.spill_bytes, layout.page_bytes));
  return scratch_bytes;
}

struct Measurement {
  DeviceModel shapes;
  MemoryNeeds needs;
};

Measurement measure(const Model& model, const BackendOptions& options, const StepGeometry& geometry) {
  WeightStore weights;
  DeviceModel shapes = place_model(model, geometry.layout, {.limits = geometry.limits}, weights);
  Carver working;
  MemoryPlan unplaced;
  carve_working_memory(working, shapes, options, geometry, unplaced);
  return {std::move(shapes), {static_cast<int64_t>(weights.bytes()), static_cast<int64_t>(working.bytes())}};
}

}  // namespace

MemoryNeeds measure_memory(const Model& model, const BackendOptions& options, const StepGeometry& geometry) {
  return measure(model, options, geometry).needs;
}

MemoryPlan plan_memory(const Model& model, const BackendOptions& options, const StepGeometry& geometry,
                       const GpuChoice& gpu, Exchange& exchange) {
  const std::string device_name = supported_gpu_name();
  const CacheLayout& layout = geometry.layout;
  MemoryPlan plan;
  const auto [shapes, needs] = measure(model, options, geometry);
  const int64_t available = available_bytes(options.gpu_memory_utilization, gpu.ranks);
  plan.capacity = plan_capacity(model, options,
                                {.device_name = device_name,
                                 .available_bytes = available,
                                 .weight_bytes = needs.weight_bytes,
                                 .scratch_bytes = needs.scratch_bytes,
                                 .withheld_bytes = available_bytes(1, gpu.ranks) - available});

  const size_t bytes = needs.scratch_bytes + needs.weight_bytes + plan.capacity.pages * layout.page_bytes;
  plan.memory = allocate_device(bytes);
  plan.all = {plan.memory.get(), bytes};
  Carver carver(plan.memory.get());
  plan.scratch = plan.all.first(carve_working_memory(carver, shapes, options, geometry, plan));
  WeightStore weights(carver.take<std::byte>(plan.capacity.weight_bytes));
  plan.arena = carve_pages(carver, layout, plan.capacity.pages);

  PassMemory& pass = plan.program.pass;
  pass.exchange = &exchange;
  plan.program.model =
      place_model(model, layout, {plan.arena, pass.projected, pass.mixed, geometry.limits, pass.workspace}, weights);
  weights.load(options.on_progress);
  return plan;
}

}  // namespace headrace::cuda
