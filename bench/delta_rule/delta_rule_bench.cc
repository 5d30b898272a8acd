// Times the whole mixer at Kimi Linear's shape. Give "decode" or "prefill" to time only that phase.
#include <fmt/format.h>

#include <algorithm>
#include <string_view>

#include "backend/cuda/delta_rule/device_layer.h"

namespace headrace::cuda {
namespace {

constexpr int kHeads = 32;
constexpr StepLimits kLimits{.rows = 256, .tokens = 8192};

// Calls take turns with this many pages and copies of the weights, so that none is found in the L2 cache.
constexpr int kPages = 512;
constexpr int kLayers = 32;

template <typename T>
void fill_randomly(DeviceArray<T>& array) {
  const auto values = random_vector<T>(std::min<size_t>(array.size(), 1'000'003), 1);
  array.upload(values);
  for (size_t filled = values.size(); filled < array.size(); filled *= 2) {
    check(cudaMemcpy(array.data() + filled, array.data(), std::min(filled, array.size() - filled) * sizeof(T),
                     cudaMemcpyDeviceToDevice));
  }
}

class Bench {
 public:
  Bench() {
    for (int i = 0; i < kLayers; ++i) layers_.emplace_back(layer_);
    fill_randomly(arena_);
    fill_randomly(projected_);
    std::vector<Page> pages(kPages);
    for (int i = 0; i < kPages; ++i) pages[i] = Page(i);
    pages_.upload(pages);
  }

  void decode(int rows) const {
    const double microseconds = time(delta_rule_decode, rows, 1, std::max(20, kPages / rows));
    const double bytes = 2.0 * rows * kHeads * DeltaRule::kHeadSize * DeltaRule::kHeadSize * sizeof(float);
    fmt::print("decode  {:4} rows          {:7.2f} us   state at {:.2f} TB/s\n", rows, microseconds,
               bytes / microseconds / 1e6);
  }

  void prefill(int rows, int tokens) const {
    const double microseconds = time(delta_rule_prefill, rows, tokens, 20);
    fmt::print("prefill {:4} x {:4} tokens {:7.2f} us   {:.1f} tokens/us\n", rows, tokens, microseconds,
               rows * tokens / microseconds);
  }

 private:
  double time(decltype(delta_rule_decode)* mix, int count, int tokens, int repeats) const {
    const int slot_pages = kPages / count;
    std::vector<DeviceRow> rows(count);
    for (int i = 0; i < count; ++i) {
      rows[i] = {.first_token = i * tokens,
                 .token_count = tokens,
                 .read_state = i * slot_pages,
                 .write_state = i * slot_pages};
    }
    const DeviceArray<DeviceRow> device_rows(rows);
    return time_in_graph(repeats, [&](cudaStream_t stream, int call) {
      DeltaRuleArgs args = layers_[call % kLayers].args();
      args.arena = {.base = reinterpret_cast<std::byte*>(arena_.data()), .page_bytes = page_bytes_};
      args.state_index = call % slot_pages;
      args.projected = {projected_.data(), projected_stride_};
      args.out = {out_.data(), layer_.channels};
      args.workspace = workspace_.data();
      mix(args, {device_rows.data(), pages_.data(), count, rows.data()}, stream);
    });
  }

  ReferenceDeltaRule layer_{kHeads};
  int64_t page_bytes_ =
      layer_.zero_state().matrices.size() * sizeof(float) + layer_.zero_state().window.size() * sizeof(bf16);
  int64_t projected_stride_ = round_up(layer_.projected_stride(), kScaleBlock);  // As a stacked matrix's rows are.
  std::vector<DeviceDeltaRule> layers_;
  DeviceArray<bf16> arena_{kPages * page_bytes_ / sizeof(bf16)};  // Two such values also make a modest float.
  DeviceArray<Page> pages_{size_t{kPages}};
  DeviceArray<bf16> projected_{static_cast<size_t>(kLimits.tokens * projected_stride_)};
  DeviceArray<bf16> out_{static_cast<size_t>(kLimits.tokens * layer_.channels)};
  DeviceArray<std::byte> workspace_{delta_rule_workspace_bytes(kHeads, kLimits)};
};

}  // namespace
}  // namespace headrace::cuda

int main(int argc, char** argv) {
  const std::string_view phase = argc > 1 ? argv[1] : "";
  const headrace::cuda::Bench bench;
  if (phase != "prefill") {
    for (const int rows : {1, 3, 8, 17, 64, 100, 256}) bench.decode(rows);
  }
  if (phase != "decode") {
    for (const auto& [rows, tokens] : {std::pair{1, 37}, {1, 700}, {1, 8192}, {3, 2700}, {8, 1024}, {256, 32}}) {
      bench.prefill(rows, tokens);
    }
  }
}
