// The CUDA back end, which is built as a plug-in. All its memory is planned and taken at start-up.
#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "backend/arena.h"
#include "backend/cuda/device.h"
#include "backend/cuda/memory_plan.h"
#include "backend/cuda/pages/page_copier.h"
#include "backend/cuda/ranks/exchange.h"
#include "backend/cuda/runtime/handles.h"
#include "backend/cuda/step/mask_buffer.h"
#include "backend/cuda/step/step_buffer.h"
#include "backend/cuda/step_graphs.h"
#include "backend/plugin.h"
#include "core/constraint.h"
#include "core/error.h"

namespace headrace::cuda {
namespace {

StepGeometry geometry_of(const Model& model, const BackendOptions& options) {
  return {.limits = {.rows = options.max_num_seqs,
                     .tokens = std::max(options.max_num_batched_tokens, options.max_num_seqs),
                     .context = options.max_model_len.value_or(model.max_positions),
                     .decode_row_tokens = 1 + options.max_drafts},
          .layout = lay_out_cache(model),
          .vocabulary = model.vocabulary_size};
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Model& model, const BackendOptions& options)
      : poison_(options.poison),
        geometry_(geometry_of(model, options)),
        gpu_(choose_gpu(model.place, options)),
        exchange_(model, options, gpu_),
        plan_(plan_memory(model, options, geometry_, gpu_, exchange_)),
        graphs_(plan_.program, geometry_, stream()),
        masks_(plan_.masks) {
    for (int i = 0; i < kMaxStepsInFlight; ++i) {
      buffers_.emplace_back(geometry_, plan_.program.step, plan_.masks.data(), options.trace_drafts);
    }
    if (!options.enforce_eager) graphs_.capture();
    copier_.emplace(plan_.arena, plan_.staging, plan_.capacity.spill_pages, stream());
    warm_up();
  }

  CudaBackend(const CudaBackend&) = delete;
  CudaBackend& operator=(const CudaBackend&) = delete;
  ~CudaBackend() override {
    cudaSetDevice(gpu_.index);
    cudaStreamSynchronize(stream());
  }

  const Capacity& capacity() const override { return plan_.capacity; }

  void bind(Lane lane, const Sampling& sampling, std::span<const Token> prompt,
            std::span<const Token> output) override {
    invariant(!awaits_masks_, "the last step has its masks");
    enter();
    bind_lane(plan_.program.lanes, lane, sampling, prompt, output, stream());
  }

  void launch(Step step, const StepSize& agreed) override {
    invariant(!awaits_masks_, "the last step has its masks");
    invariant(launched_ - collected_ < kMaxStepsInFlight, "a step was collected to make room for this one");
    enter();
    if (poison_) spread(*poison_, step);
    StepBuffer& next = buffer(launched_++);
    const StepShape& shape = next.upload(step, exchange_.sharing().groups > 1 ? agreed : StepSize::of(step), stream());
    const std::optional<DeviceDrafter>& drafter = plan_.program.model.drafter;
    invariant(shape.proposals.drafts <= (drafter ? drafter->max_drafts : 0), "the drafter makes that many drafts");
    awaits_masks_ = shape.masks > 0;
    if (awaits_masks_) return graphs_.begin(shape);
    graphs_.run(shape);
    next.end(exchange_.take_traffic(), stream());
  }

  void constrain(const std::function<void(std::span<uint32_t>)>& fill) override {
    invariant(awaits_masks_, "a step awaits masks");
    enter();
    StepBuffer& last = buffer(launched_ - 1);
    const size_t words = int64_t{last.shape().masks} * mask_words(geometry_.vocabulary);
    masks_.upload(words, fill, buffer(launched_ - 2).done(), stream());
    awaits_masks_ = false;
    graphs_.finish(last.shape());
    last.end(exchange_.take_traffic(), stream());
  }

  void copy_pages(std::span<const PageCopy> copies) override {
    invariant(!awaits_masks_, "the last step has its masks");
    enter();
    copier_->copy(copies);
  }

  void read_page(Page page, std::span<std::byte> bytes) override {
    enter();
    check(cudaMemcpyAsync(bytes.data(), start_of(page, bytes), bytes.size(), cudaMemcpyDeviceToHost, stream()));
    check(cudaStreamSynchronize(stream()));
  }

  void write_page(Page page, std::span<const std::byte> bytes) override {
    enter();
    check(cudaMemcpyAsync(start_of(page, bytes), bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream()));
    check(cudaStreamSynchronize(stream()));
  }

  StepResult collect() override {
    invariant(collected_ < launched_ - (awaits_masks_ ? 1 : 0), "a step is in flight, and has its masks");
    enter();
    const StepBuffer& oldest = buffer(collected_++);
    exchange_.wait_for(oldest.done());
    return oldest.result();
  }

  HardwareLimits measure_limits() override {
    enter();
    return measure_hardware(plan_.all, stream());
  }

 private:
  // Calls may come from any thread.
  void enter() const { use_gpu(gpu_.index); }

  cudaStream_t stream() const { return stream_.get(); }
  StepBuffer& buffer(uint64_t step) { return buffers_[step % kMaxStepsInFlight]; }

  std::byte* start_of(Page page, std::span<const std::byte> bytes) const {
    const Arena& arena = plan_.arena;
    invariant(index_of(page) >= 0 && index_of(page) < arena.pages && std::ssize(bytes) <= arena.page_bytes,
              "an access lies within a page of the arena");
    return arena.at<std::byte>(page);
  }

  // CUDA loads a kernel when it is first launched. One ordinary prompt and one copy spare the first request that wait.
  void warm_up() {
    const CacheLayout& layout = geometry_.layout;
    const int max_tokens = geometry_.limits.tokens;
    const int count =
        std::min({max_tokens, plan_.capacity.max_model_len, layout.chunks ? layout.chunks->tokens : max_tokens});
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
    const PageCopy copy{pages.front(), pages.back()};
    CudaBackend::bind(row.lane, {}, tokens, {});
    CudaBackend::copy_pages({&copy, 1});
    CudaBackend::launch({&row, 1}, StepSize::of({&row, 1}));
    CudaBackend::collect();
  }

  void spread(Poison poison, Step step) {
    const int byte = static_cast<int>(poison);
    check(cudaMemsetAsync(plan_.scratch.data(), byte, plan_.scratch.size(), stream()));
    for (const Page page : fresh_pages(step, geometry_.layout)) {
      check(cudaMemsetAsync(plan_.arena.at<std::byte>(page), byte, plan_.arena.page_bytes, stream()));
    }
  }

  std::optional<Poison> poison_;
  StepGeometry geometry_;
  GpuChoice gpu_;
  Exchange exchange_;  // Before the plan, which gets the memory that it leaves.
  MemoryPlan plan_;
  OwnedStream stream_ = make_stream();
  StepGraphs graphs_;
  MaskBuffer masks_;
  std::vector<StepBuffer> buffers_;
  std::optional<PageCopier> copier_;  // Made last, so that its pinning slows nothing else down.

  uint64_t launched_ = 0;
  uint64_t collected_ = 0;
  bool awaits_masks_ = false;  // The last step does.
};

}  // namespace
}  // namespace headrace::cuda

extern "C" __attribute__((visibility("default"))) constexpr headrace::BackendPlugin headrace_backend_plugin{
    .why_unavailable = headrace::cuda::why_no_gpu,
    .make = [](const headrace::Model& model, const headrace::BackendOptions& options)
        -> std::unique_ptr<headrace::Backend> { return std::make_unique<headrace::cuda::CudaBackend>(model, options); },
    .measure =
        [](const headrace::Model& model, const headrace::BackendOptions& options) {
          return headrace::cuda::measure_memory(model, options, headrace::cuda::geometry_of(model, options));
        }};
