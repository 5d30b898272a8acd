// Times the engine's fused mixers and the bare pool operations, at 32 heads. Give "mixer" or "pool" for only those.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <string_view>

#include "backend/cuda/delta_rule/device_layer.h"
#include "backend/cuda/delta_rule/pool.h"

namespace headrace::cuda::delta_rule {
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

// Every sequence goes once around its ring, so that a mean holds the right share of replays and checkpoints.
struct Schedule {
  int rows, tokens;

  int slots() const { return std::min(kPages / rows, 128); }  // Of each row.
  int steps() const { return std::max(1, kRingTokens / tokens); }
  int calls() const { return tokens > kRingTokens ? 10 : slots() * steps(); }
  int step(int call) const { return call / slots() % steps(); }
};

class Bench {
 public:
  explicit Bench(const reference::MixerShape& shape) : layer_(shape) {
    for (int i = 0; i < kLayers; ++i) layers_.emplace_back(layer_);
    fill_randomly(arena_);
    fill_randomly(projected_);
  }

  // A snapshot lies one token before its row's end.
  double time_mixer(decltype(delta_rule_decode)* mix, Schedule schedule, int snapshots_in_row = 0) {
    std::vector<DeviceRow> rows;
    std::vector<DeviceSnapshot> snapshots;
    for (int step = 0; step < schedule.steps(); ++step) {
      for (int row = 0; row < schedule.rows; ++row) {
        const int list = row * schedule.slots();
        rows.push_back({row * schedule.tokens, schedule.tokens, position(schedule, step), {}, 0, list, list});
        rows.back().first_snapshot = row;
        rows.back().snapshot_count = snapshots_in_row;
        snapshots.push_back({schedule.tokens - 1, list + schedule.slots() / 2});
      }
    }
    const DeviceArray<DeviceRow> device_rows(rows);
    const DeviceArray<DeviceSnapshot> device_snapshots(snapshots);
    return time(schedule, [&](cudaStream_t stream, int call) {
      DeltaRuleArgs args = layers_[call % kLayers].args();
      args.arena = {.base = base(), .page_bytes = page_bytes_};
      args.state_index = call % (schedule.slots() / (1 + snapshots_in_row));
      args.projected = {projected_.data(), kStride};
      args.out = {out_.data(), layer_.channels};
      args.workspace = workspace_.data();
      const auto* pages = reinterpret_cast<const Page*>(numbers_.data());
      mix(args,
          {device_rows.data() + schedule.step(call) * schedule.rows, pages, schedule.rows, rows.data(), schedule.tokens,
           schedule.rows * schedule.tokens, device_snapshots.data(), snapshots.data()},
          stream);
    });
  }

  double time_pool(Schedule schedule, bool rings) {
    std::vector<int32_t> positions(schedule.steps() * schedule.rows);
    for (size_t i = 0; i < positions.size(); ++i) positions[i] = position(schedule, i / schedule.rows);
    const DeviceArray<int32_t> device_positions(positions);
    const DeltaRuleArgs weights = layers_[0].args();
    const auto slice = [&](int part) {
      return TokenArray<const void>{projected_.data() + part * layer_.channels, kStride};
    };
    Operation operation{kHeads, layer_.key_heads, Type::kBFloat16, slice(0), slice(1), slice(2), slice(4)};
    operation.decay = {slice(3), layer_.low_rank, weights.decay_log_rate, weights.decay_bias};
    operation.out = {out_.data(), layer_.channels};
    operation.pool = {base(),       Type::kFloat32,
                      kPages,       page_bytes_ / int64_t{sizeof(float)},
                      kStateValues, rings ? base() + layer_.page.rings_offset() : nullptr,
                      page_bytes_};
    return time(schedule, [&](cudaStream_t stream, int call) {
      operation.batch = {.rows = schedule.rows,
                         .tokens = schedule.rows * schedule.tokens,
                         .read = {numbers_.data() + call % schedule.slots() * schedule.rows},
                         .positions = {device_positions.data() + schedule.step(call) * schedule.rows}};
      schedule.tokens > kRingTokens ? prefill(operation, {}, workspace_.data(), stream) : decode(operation, {}, stream);
    });
  }

 private:
  static constexpr int64_t kStride = (4 * kHeads + 2) * kHeadSize;

  static std::vector<int32_t> count_to(int end) {
    std::vector<int32_t> numbers(end);
    std::iota(numbers.begin(), numbers.end(), 0);
    return numbers;
  }

  // From a checkpoint at 0, the last step finds the ring full, and folds it.
  static int position(Schedule schedule, int step) {
    return schedule.tokens > kRingTokens ? 0 : (step + 1) * schedule.tokens;
  }

  std::byte* base() const { return reinterpret_cast<std::byte*>(arena_.data()); }

  // Every pass starts with the checkpoints back at position 0, which is not counted.
  template <typename Run>
  double time(Schedule schedule, const Run& run) {
    const auto rewind = [&](cudaStream_t stream, int /*call*/) {
      for (int head = 0; head < kHeads; ++head) {
        check(
            cudaMemset2DAsync(layer_.page.slot(base()).rings + head, page_bytes_, 0, sizeof(int32_t), kPages, stream));
      }
    };
    const double with_rewind = time_in_graph(schedule.calls(), [&](cudaStream_t stream, int call) {
      if (call == 0) rewind(stream, call);
      run(stream, call);
    });
    return with_rewind - time_in_graph(1, rewind) / schedule.calls();
  }

  reference::Mixer layer_;
  int64_t page_bytes_ = round_up<int64_t>(layer_.page.bytes(sizeof(bf16)), 1024);
  std::vector<DeviceDeltaRule> layers_;
  DeviceArray<bf16> arena_{kPages * page_bytes_ / sizeof(bf16)};  // Two such values also make a modest float.
  DeviceArray<int32_t> numbers_{count_to(kPages)};
  DeviceArray<bf16> projected_{size_t{kLimits.tokens * kStride}};
  DeviceArray<bf16> out_{static_cast<size_t>(kLimits.tokens * layer_.channels)};
  DeviceArray<std::byte> workspace_{delta_rule_workspace_bytes(kHeads, kLimits)};
};

void report(std::string_view name, const reference::MixerShape& shape, std::string_view only) {
  Bench bench(shape);
  const auto print = [&](std::string_view what, Schedule schedule, double microseconds) {
    fmt::print("{} {:14} {:4} x {:4} tokens {:8.2f} us\n", name, what, schedule.rows, schedule.tokens, microseconds);
  };
  for (const int rows : {1, 2, 3, 8, 17, 64, 256}) {
    for (const Schedule schedule : {Schedule{rows, 1}, {rows, 4}}) {
      if (only != "pool") print("mixer decode", schedule, bench.time_mixer(delta_rule_decode, schedule));
      if (only != "mixer") print("pool, no ring", schedule, bench.time_pool(schedule, false));
      if (only != "mixer") print("pool with ring", schedule, bench.time_pool(schedule, true));
    }
  }
  for (const Schedule schedule : {Schedule{1, 37}, {1, 700}, {1, 8192}, {8, 1024}, {256, 32}}) {
    if (only != "pool") print("mixer prefill", schedule, bench.time_mixer(delta_rule_prefill, schedule));
    if (only != "pool") print("with snapshots", schedule, bench.time_mixer(delta_rule_prefill, schedule, 1));
    if (only != "mixer") print("pool prefill", schedule, bench.time_pool(schedule, false));
  }
}

}  // namespace
}  // namespace headrace::cuda::delta_rule

int main(int argc, char** argv) {
  using namespace headrace::cuda::delta_rule;
  const std::string_view only = argc > 1 ? argv[1] : "";
  report("KDA", {.heads = kHeads}, only);
  report("GDN", {.heads = kHeads, .key_heads = kHeads / 2, .low_rank = false}, only);
}
