// The seam between the engine and a device.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "backend/collectives.h"
#include "backend/sampling.h"
#include "backend/step.h"
#include "blocks/cache_layout.h"
#include "blocks/model.h"

namespace headrace {

enum class Device : uint8_t { kAuto, kCpu, kCuda };

// A test mode. Before each step it fills all scratch, and each page that a row is about to use for the first time,
// with this byte, which reads as zero, NaN or a huge finite number in fp32 and BF16. Results must not change by a bit.
enum class Poison : uint8_t { kZero = 0x00, kNan = 0xFF, kHuge = 0x7E };

struct BackendOptions {
  int max_num_seqs = 256;             // Lanes, and rows in a step.
  int max_num_batched_tokens = 8192;  // Tokens in a step.
  // If set, a sequence this long must fit. If not, it is the model's limit or what fits, whichever is less.
  std::optional<int> max_model_len;
  double gpu_memory_utilization = 0.9;
  double free_memory_fraction = 1;  // The arena's greatest share of what the weights and the scratch leave free.
  std::optional<int> pages;         // The arena's size, in place of what memory allows.
  int64_t spill_bytes = 0;          // Host memory for pages that the prefix cache moves out of the arena.
  int max_drafts = 0;               // For a row. No fewer than the model's drafter makes.
  bool trace_drafts = false;        // For tests of a drafter, whose faults show nowhere else.
  bool enforce_eager = false;
  std::optional<Poison> poison;
  std::function<void(int64_t done, int64_t total)> on_progress;  // Of loading weights; may be empty.

  // For a shard. The rest of the options are the same on all ranks, and limit each group.
  Collectives* collectives = nullptr;  // Outlives the back end.
  int ranks_on_host = 1;               // They share its memory, its cores and its GPUs.
  int index_on_host = 0;
};

// What a back end has set up. The layout, the pages and the length are the same on all ranks.
struct Capacity {
  std::string device_name;
  CacheLayout layout;
  int pages = 0;        // At least layout.pages_for(max_model_len).
  int spill_pages = 0;  // Numbered from `pages` on. They are in host memory, and only copies reach them.
  int max_model_len = 0;
  int64_t weight_bytes = 0;
  int64_t scratch_bytes = 0;
};

// What a back end takes beside its arena.
struct MemoryNeeds {
  int64_t weight_bytes = 0;
  int64_t scratch_bytes = 0;
};

struct HardwareLimits {
  double read_bytes_per_second = 0;  // Measured.
  // Dense matrix products, as the maker rates the device; absent where that is not known.
  std::optional<double> bf16_flops, fp8_flops;
};

struct PageCopy {
  Page from{};
  Page to{};
};

// Runs steps over one prepared model. All calls come from one thread at a time, and take effect in their order.
// A failure of the device throws; the back end is then of no further use.
//
// The members of a group get the same calls, but for reads and writes of pages, and give the same results. All groups
// launch and collect each step, an idle one with no rows. A call that waits for a step may wait until all ranks do.
class Backend {
 public:
  static constexpr int kMaxStepsInFlight = 2;

  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual const Capacity& capacity() const = 0;

  // Seats a new or resumed sequence. Penalties count `prompt`, `output`, and each token that the lane draws from now.
  virtual void bind(Lane lane, const Sampling& sampling, std::span<const Token> prompt,
                    std::span<const Token> output) = 0;

  // Queues a step. It may return before the step has run. `agreed` covers the step of every group.
  virtual void launch(Step step, const StepSize& agreed) = 0;
  void launch(Step step) { launch(step, StepSize::of(step)); }  // For a lone group.

  // A step with a constrained row stops short of its draws, so that the host can collect the step before it and work
  // out the masks meanwhile. This call lets it go on, and must come before any other but that collect(). `fill` gets
  // room for 1 + drafts masks (see core/constraint.h) for each such row, in the rows' order.
  virtual void constrain(const std::function<void(std::span<uint32_t>)>& fill) = 0;

  // Queues copies of whole pages, which take effect in their order.
  virtual void copy_pages(std::span<const PageCopy> copies) = 0;

  // Waits for all that is queued, and reads or writes the first bytes of a page of the arena.
  virtual void read_page(Page page, std::span<std::byte> bytes) = 0;
  virtual void write_page(Page page, std::span<const std::byte> bytes) = 0;

  // Waits for the oldest step in flight.
  virtual StepResult collect() = 0;

  // Takes a moment, and changes no cache. No step may be in flight.
  virtual HardwareLimits measure_limits() = 0;
};

// kAuto becomes kCuda if the plug-in loads and finds a GPU, and kCpu if not. Throws a SetupError if kCuda is asked for
// and is not there.
Device resolve_device(Device device);

// Loads the weights and plans all memory. `model` must outlive the back end. Throws a SetupError for a model that the
// device cannot run or hold. All ranks call it together, each with its shard.
std::unique_ptr<Backend> make_backend(Device device, const Model& model, const BackendOptions& options);

// Lays out what make_backend() would, but needs no GPU, no other rank and no weight's values. kAuto means kCuda. Throws
// a SetupError for a model that the device cannot run.
MemoryNeeds measure_backend(Device device, const Model& model, const BackendOptions& options);

}  // namespace headrace
