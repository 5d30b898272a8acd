// The CUDA back end, which is built as a plug-in. All its memory is planned and taken at start-up.
#include <algorithm>
#include <map>
#include <memory>
#include <vector>

#include "backend/arena.h"
#include "backend/cuda/device.h"
#include "backend/cuda/forward.h"
#include "backend/cuda/runtime/handles.h"
#include "backend/cuda/sampler/lanes.h"
#include "backend/plugin.h"
#include "core/error.h"

namespace headrace::cuda {
namespace {

// The next number of decoding rows that gets a graph. Dead rows cost little, so the sizes can be sparse.
int next_graph_size(int rows) {
  if (rows < narrow::kMaxTokens) return rows + 1;
  return rows + (rows < 64 ? 8 : rows < 256 ? 16 : 64);
}

StepLimits step_limits(const Model& model, const BackendOptions& options) {
  return {.rows = options.max_num_seqs,
          .tokens = std::max(options.max_num_batched_tokens, options.max_num_seqs),
          .context = options.max_model_len.value_or(model.max_positions)};
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Model& model, const BackendOptions& options) : poison_(options.poison) {
    const CacheLayout layout = lay_out_cache(model);
    const StepGeometry geometry(step_limits(model, options), layout, model.vocabulary_size);
    plan_memory(model, options, layout, geometry);
    for (int i = 0; i < kMaxStepsInFlight; ++i) buffers_.emplace_back(geometry);
    if (!options.enforce_eager) capture_graphs(geometry.limits.rows);
    warm_up(geometry.limits.tokens);
  }

  CudaBackend(const CudaBackend&) = delete;
  CudaBackend& operator=(const CudaBackend&) = delete;
  ~CudaBackend() override { cudaStreamSynchronize(stream()); }

  const Capacity& capacity() const override { return capacity_; }

  void bind(Lane lane, const Sampling& sampling, std::span<const Token> prompt,
            std::span<const Token> output) override {
    bind_lane(program_.lanes, lane, sampling, prompt, output, stream());
  }

  void launch(Step step) override {
    invariant(launched_ - collected_ < kMaxStepsInFlight, "a step was collected to make room for this one");
    StepBuffer& buffer = buffers_[launched_++ % kMaxStepsInFlight];
    if (poison_) spread(*poison_, step);

    const StepShape shape = buffer.upload(step, program_.scratch.step, stream());
    const auto graph = shape.prefill_rows == 0 ? graphs_.lower_bound(shape.decode_rows) : graphs_.end();
    if (graph != graphs_.end()) {
      check(cudaGraphLaunch(graph->second.get(), stream()));
    } else {
      queue_step(program_, shape, stream());
    }
    buffer.record(stream());
  }

  StepResult collect() override {
    invariant(collected_ < launched_, "a step is in flight");
    return buffers_[collected_++ % kMaxStepsInFlight].collect();
  }

  HardwareLimits measure_limits() override { return measure_hardware({memory_.get(), memory_bytes_}, stream()); }

 private:
  cudaStream_t stream() const { return stream_.get(); }

  // Lays everything out twice: without memory to learn the sizes, and then in one allocation.
  void plan_memory(const Model& model, const BackendOptions& options, const CacheLayout& layout,
                   const StepGeometry& geometry) {
    const std::string device_name = supported_gpu_name();
    WeightStore weight_sizes;
    const DeviceModel shapes = place_model(model, layout, {}, weight_sizes);
    Carver scratch_sizes;
    carve_scratch(scratch_sizes, shapes, geometry);
    scratch_bytes_ = scratch_sizes.bytes();
    carve_lanes(scratch_sizes, geometry.limits.rows, model.vocabulary_size);
    capacity_ = plan_capacity(model, options,
                              {.device_name = device_name,
                               .available_bytes = available_bytes(options.gpu_memory_utilization),
                               .weight_bytes = static_cast<int64_t>(weight_sizes.bytes()),
                               .scratch_bytes = static_cast<int64_t>(scratch_sizes.bytes()),
                               .withheld_bytes = available_bytes(1) - available_bytes(options.gpu_memory_utilization)});

    const int64_t arena_bytes = capacity_.pages * layout.page_bytes;
    memory_bytes_ = scratch_sizes.bytes() + weight_sizes.bytes() + arena_bytes;
    memory_ = allocate_device(memory_bytes_);
    Carver carver(memory_.get());
    program_.scratch = carve_scratch(carver, shapes, geometry);
    program_.lanes = carve_lanes(carver, geometry.limits.rows, model.vocabulary_size);
    program_.tile_tasks = geometry.tile_tasks;
    WeightStore weights(carver.take<std::byte>(capacity_.weight_bytes));
    arena_ = {carver.take<std::byte>(arena_bytes), layout.page_bytes, layout.page_tokens, capacity_.pages};

    const Scratch& scratch = program_.scratch;
    program_.model = place_model(
        model, layout, {arena_, scratch.projected, scratch.mixed, geometry.limits, scratch.workspace}, weights);
    weights.load(options.on_progress);
  }

  void capture_graphs(int max_rows) {
    for (int rows = 0; rows < max_rows;) {
      rows = std::min(next_graph_size(rows), max_rows);
      graphs_[rows] = capture_graph(stream(), [&] { queue_step(program_, StepShape::decoding(rows), stream()); });
    }
  }

  // CUDA loads a kernel when it is first launched. One ordinary prompt spares the first request that wait.
  void warm_up(int max_tokens) {
    const CacheLayout& layout = capacity_.layout;
    const int count =
        std::min({max_tokens, capacity_.max_model_len, layout.chunks ? layout.chunks->tokens : max_tokens});
    const std::vector<Token> tokens(count);
    std::vector<Page> pages(layout.pages_for(count));
    std::ranges::generate(pages, [next = 0]() mutable { return Page{next++}; });
    const auto cached = std::span(pages).subspan(layout.state_pages);
    const int kv_pages = ceil_div(count, layout.page_tokens);
    const Row row{.tokens = tokens,
                  .kv_pages = cached.first(kv_pages),
                  .chunk_pages = cached.subspan(kv_pages),
                  .write_state = std::span(pages).first(layout.state_pages),
                  .draws = true};
    CudaBackend::bind(row.lane, {}, tokens, {});
    CudaBackend::launch({&row, 1});
    CudaBackend::collect();
  }

  void spread(Poison poison, Step step) {
    const int byte = static_cast<int>(poison);
    check(cudaMemsetAsync(memory_.get(), byte, scratch_bytes_, stream()));
    for (const Page page : fresh_pages(step, capacity_.layout)) {
      check(cudaMemsetAsync(arena_.at<std::byte>(page), byte, arena_.page_bytes, stream()));
    }
  }

  std::optional<Poison> poison_;
  Capacity capacity_;
  DeviceMemory memory_;  // Scratch, lanes, weights and the arena, in that order.
  size_t memory_bytes_ = 0;
  size_t scratch_bytes_ = 0;
  Arena arena_;
  Program program_;

  OwnedStream stream_ = make_stream();
  std::map<int, Graph> graphs_;  // By rows.
  std::vector<StepBuffer> buffers_;
  uint64_t launched_ = 0;
  uint64_t collected_ = 0;
};

}  // namespace
}  // namespace headrace::cuda

extern "C" __attribute__((visibility("default"))) const headrace::BackendPlugin headrace_backend_plugin{
    .why_unavailable = headrace::cuda::why_no_gpu,
    .make = [](const headrace::Model& model,
               const headrace::BackendOptions& options) -> std::unique_ptr<headrace::Backend> {
      return std::make_unique<headrace::cuda::CudaBackend>(model, options);
    }};
