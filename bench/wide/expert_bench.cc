// Times one expert layer of each family at its real width, with its norm, router, shared expert and sum. Of the largest
// models it holds the share of one rank in eight. Each time is printed beside its bound on an H100.
// Usage: expert_bench [FAMILY] [TOKENS...]
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <string>

#include "backend/cuda/narrow/narrow_stream.h"
#include "backend/cuda/wide/random_weights.h"
#include "backend/cuda/wide/wide.h"

namespace headrace::cuda::wide {
namespace {

constexpr double kBytesPerMicrosecond = 0.75 * 3.22e6;
constexpr double kOperationsPerMicrosecond = 700e6;
constexpr double k4BitOperationsPerMicrosecond = 450e6;
constexpr double kLeastBoundBytes = 100e6;  // The bound is not meant for less.

struct Family {
  std::string_view name;
  WeightFormat format;
  ExpertsShape shape;
};

constexpr std::array kFamilies{
    Family{"Kimi Linear",
           WeightFormat::kFp8Block,
           {.hidden = 2304, .width = 1024, .routed = 256, .active = 8, .has_shared = true}},
    Family{"Qwen3.5-35B",
           WeightFormat::kFp8Block,
           {.hidden = 2048, .width = 512, .routed = 256, .active = 8, .has_shared = true, .like_qwen = true}},
    Family{"Qwen3-Next",
           WeightFormat::kFp8Block,
           {.hidden = 2048, .width = 512, .routed = 512, .active = 10, .has_shared = true, .like_qwen = true}},
    Family{"Kimi K2",
           WeightFormat::kFp8Block,
           {.hidden = 7168, .width = 2048, .routed = 384, .active = 8, .has_shared = true, .held_every = 8}},
    Family{"Kimi K2.5",
           WeightFormat::kInt4,
           {.hidden = 7168, .width = 2048, .routed = 384, .active = 8, .held_every = 8, .shared_width = 2048}},
    Family{"Kimi K3",
           WeightFormat::kMxfp4,
           {.hidden = 7168,
            .width = 3072,
            .routed = 896,
            .active = 16,
            .held_every = 8,
            .shared_width = 6144,
            .latent = 3584,
            .activation = {4, 25}}},
    Family{"Maverick",
           WeightFormat::kFp8Channel,
           {.hidden = 5120,
            .width = 8192,
            .routed = 128,
            .active = 1,
            .like_llama = true,
            .held_every = 8,
            .shared_width = 8192}},
    Family{"Scout",
           WeightFormat::kBFloat16,
           {.hidden = 5120, .width = 8192, .routed = 16, .active = 1, .has_shared = true, .like_llama = true}}};

struct Cost {
  double bytes = 0;  // Of weights.
  double operations = 0;
  double arithmetic_microseconds = 0;

  // So many of the matrix's groups are read, and so many rows multiplied.
  void add(const Matrix& matrix, double groups, double rows) {
    const int64_t values = int64_t{matrix.rows} * matrix.cols;
    const double more = 2 * rows * static_cast<double>(values);
    bytes += groups * static_cast<double>(code_bytes(matrix.format, values) +
                                          scale_bytes(matrix.format, matrix.rows, matrix.cols));
    operations += more;
    arithmetic_microseconds +=
        more / (is_4bit(matrix.format) ? k4BitOperationsPerMicrosecond : kOperationsPerMicrosecond);
  }

  void add(const Mlp& mlp, double groups, double rows) {
    add(mlp.gate_up, groups, rows);
    add(mlp.down, groups, rows);
  }

  double bound() const { return std::max(bytes / kBytesPerMicrosecond, arithmetic_microseconds); }
};

// `touched` is measured. The number of picks that are held is taken to be its mean.
Cost cost_of(const ExpertWeights& experts, int tokens, double touched) {
  Cost cost;
  cost.add(experts.router, 1, tokens);
  cost.add(experts.mlps, touched, static_cast<double>(tokens) * experts.active * experts.held() / experts.routed);
  if (experts.has_shared()) cost.add(experts.mlps, 1, tokens);
  if (experts.separate_shared) cost.add(*experts.separate_shared, 1, tokens);
  if (experts.latent) {
    cost.add(experts.latent->down, 1, tokens);
    cost.add(experts.latent->up, 1, tokens);
  }
  return cost;
}

class Benchmark {
 public:
  Benchmark(const Family& family, int most_tokens)
      : family_(family),
        experts_(weights_.experts(family.format, family.shape)),
        workspace_(std::max(workspace_bytes(experts_, most_tokens), NarrowStream::workspace_bytes(experts_))) {}

  void report(int tokens) {
    const int repeats = tokens <= 64 ? 16 : 4;
    const DeviceArray<int> distinct(std::vector{0});
    const double microseconds = time(tokens, repeats, distinct.data());
    const double touched = distinct.download()[0] / (2.0 * repeats);  // The graph runs twice.
    const Cost cost = cost_of(experts_, tokens, touched);
    const std::string_view verdict = cost.bytes <= kLeastBoundBytes ? "small"
                                     : microseconds <= cost.bound() ? "met"
                                                                    : "MISSED";
    fmt::print("{:11} {:10} {:4} tokens {:5.1f} experts {:7.1f} us, bound {:7.1f} {:6} {:4.2f} TB/s {:3.0f} TFLOP/s\n",
               family_.name, name_of(family_.format), tokens, touched, microseconds, cost.bound(), verdict,
               cost.bytes / microseconds / 1e6, cost.operations / microseconds / 1e6);
  }

 private:
  // Each repeat has a norm with its own random signs, so it picks other experts, which are not in the L2 cache.
  double time(int tokens, int repeats, int* distinct) {
    const int hidden = family_.shape.hidden;
    const bool is_narrow = tokens <= narrow::kMaxTokens;
    RandomWeights buffers;
    const int rows = std::max(tokens, narrow::kMaxTokens);
    const PerToken<float> residual{buffers.floats(int64_t{rows} * hidden, 100), hidden};
    const DeviceArray<int> live(std::vector{tokens});
    const TokenCount count{live.data(), tokens};
    const NarrowStream::Shape shape{.hidden = hidden, .blocks = repeats};
    const DeviceArray<std::byte> state(NarrowStream::state_bytes(shape));

    const float* const signs = buffers.floats(int64_t{repeats + 1} * hidden, std::sqrt(3.0F));
    const auto norm = [&](int repeat) { return Norm{signs + int64_t{repeat} * hidden, 1e-5F}; };

    std::optional<NarrowStream> narrow;
    return time_in_graph(repeats, [&](cudaStream_t queue, int repeat) {
      if (!is_narrow) {
        add_experts(experts_, {residual, hidden, norm(repeat)}, norm(repeat + 1), distinct,
                    {count, workspace_.data(), queue});
        return;
      }
      if (repeat == 0)
        narrow.emplace(residual, residual, shape, norm(0),
                       NarrowStream::Context{count, state.data(), workspace_.data(), queue});
      narrow->add_experts(experts_, distinct, norm(repeat + 1));
    });
  }

  const Family& family_;
  RandomWeights weights_;
  ExpertWeights experts_;
  DeviceArray<std::byte> workspace_;
};

}  // namespace
}  // namespace headrace::cuda::wide

int main(int argc, char** argv) try {
  std::vector<int> token_counts;
  const std::string_view chosen = argc > 1 && std::isalpha(argv[1][0]) != 0 ? argv[1] : "";
  for (int i = chosen.empty() ? 1 : 2; i < argc; ++i) token_counts.push_back(std::stoi(argv[i]));
  if (token_counts.empty()) token_counts = {1, 8, 16, 64, 256, 1024, 4096, 8192};
  for (const auto& family : headrace::cuda::wide::kFamilies) {
    if (!family.name.starts_with(chosen)) continue;
    headrace::cuda::wide::Benchmark benchmark(family, std::ranges::max(token_counts));
    for (const int tokens : token_counts) benchmark.report(tokens);
  }
} catch (const std::exception& error) {
  fmt::print(stderr, "expert_bench: {}\n", error.what());
  return 1;
}
