// Shows where each kind of step spends its time on the GPU. CUDA loads this library into any program:
//
//   CUDA_INJECTION64_PATH=lib/libkernel_trace.so bin/headrace bench MODEL ...
//
// Kernels overlap, so their own durations say little. Each is charged the time from the end of the kernel before it to
// its own end, and those charges add up to the step. Tracing itself costs a little for each kernel.
//
// For a program that repeats something else than steps, KERNEL_TRACE_START names a kernel that runs once each time.
#include <cupti.h>
#include <cxxabi.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <regex>
#include <string>
#include <vector>

namespace {

constexpr size_t kBufferBytes = 16 << 20;
constexpr int kLeastSteps = 3;  // Rarer kinds of step are not shown.

struct Launch {
  const char* name;  // CUPTI keeps one copy of each.
  int64_t blocks;
  uint64_t start;
  uint64_t end;
};

struct Charge {
  int order = 0;
  int launches = 0;
  double microseconds = 0;
  double lead = 0;  // By how much the kernel started before the one before it ended.
};

struct StepKind {
  int steps = 0;
  double microseconds = 0;
  std::map<std::pair<const char*, int64_t>, Charge> charges;
};

struct Trace {
  std::mutex mutex;
  std::vector<Launch> launches;
};

Trace& trace() {
  static Trace& instance = *new Trace;  // Outlives the handler that runs at exit.
  return instance;
}

std::string short_name(const char* mangled) {
  const std::unique_ptr<char, decltype(&std::free)> name(abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr),
                                                         std::free);
  static const std::regex noise(R"(^void |\(anonymous namespace\)::|headrace::|cuda::|\(\w[\w:]*\)(?=\d)|\([^()]*\)$)");
  return std::regex_replace(std::regex_replace(name ? name.get() : mangled, noise, ""), noise, "");
}

// Steps with equally many tokens and kernels are of a kind. A step's second kernel has a block for each token.
std::map<std::pair<int64_t, int64_t>, StepKind> sort_into_steps(const std::vector<Launch>& launches) {
  const char* const named = std::getenv("KERNEL_TRACE_START");
  const auto starts_step = [start = named != nullptr ? named : "resolve_kernel"](const Launch& launch) {
    return std::string_view(launch.name).contains(start);
  };
  std::map<std::pair<int64_t, int64_t>, StepKind> kinds;
  for (auto first = std::ranges::find_if(launches, starts_step); first != launches.end();) {
    const auto last = std::find_if(first + 1, launches.end(), starts_step);
    StepKind& kind = kinds[{first[1].blocks, last - first}];
    ++kind.steps;
    for (uint64_t clock = first->start; first != last; clock = first++->end) {
      Charge& charge =
          kind.charges.try_emplace({first->name, first->blocks}, static_cast<int>(kind.charges.size())).first->second;
      ++charge.launches;
      charge.microseconds += 1e-3 * (first->end - clock);
      charge.lead += 1e-3 * static_cast<int64_t>(clock - first->start);
      kind.microseconds += 1e-3 * (first->end - clock);
    }
  }
  return kinds;
}

void print(const StepKind& kind) {
  std::vector<std::pair<std::pair<const char*, int64_t>, Charge>> charges(kind.charges.begin(), kind.charges.end());
  std::ranges::sort(charges, {}, [](const auto& entry) { return entry.second.order; });
  fmt::print(stderr, "{:>9} {:>6} {:>8} {:>7} {:>7}  kernel\n", "us/step", "calls", "us/call", "lead", "blocks");
  for (const auto& [kernel, charge] : charges) {
    fmt::print(stderr, "{:9.1f} {:6.0f} {:8.2f} {:7.2f} {:7}  {:.90}\n", charge.microseconds / kind.steps,
               1.0 * charge.launches / kind.steps, charge.microseconds / charge.launches, charge.lead / charge.launches,
               kernel.second, short_name(kernel.first));
  }
}

void report() {
  cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  const std::scoped_lock lock(trace().mutex);
  std::ranges::sort(trace().launches, {}, &Launch::end);
  const auto kinds = sort_into_steps(trace().launches);
  for (const auto& [size, kind] : kinds) {
    if (kind.steps < kLeastSteps) continue;
    fmt::print(stderr, "\n{} steps of {} tokens and {} kernels, {:.1f} us each\n", kind.steps, size.first, size.second,
               kind.microseconds / kind.steps);
    print(kind);
  }
}

void provide_buffer(uint8_t** buffer, size_t* bytes, size_t* max_records) {
  *buffer = static_cast<uint8_t*>(std::malloc(kBufferBytes));
  *bytes = kBufferBytes;
  *max_records = 0;
}

void read_buffer(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer, size_t /*bytes*/, size_t used) {
  const std::scoped_lock lock(trace().mutex);
  for (CUpti_Activity* record = nullptr; cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS;) {
    const auto& kernel = *reinterpret_cast<const CUpti_ActivityKernel10*>(record);
    trace().launches.push_back(
        {kernel.name, int64_t{kernel.gridX} * kernel.gridY * kernel.gridZ, kernel.start, kernel.end});
  }
  std::free(buffer);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) int InitializeInjection() {
  return cuptiActivityRegisterCallbacks(provide_buffer, read_buffer) == CUPTI_SUCCESS &&
         cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) == CUPTI_SUCCESS && std::atexit(report) == 0;
}
