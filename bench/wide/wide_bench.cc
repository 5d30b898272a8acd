// Times the wide products at the shapes of Kimi Linear and Qwen3.5-35B, norm and quantisation included.
// Usage: wide_bench [TOKENS...]
#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <string>

#include "backend/cuda/wide/random_weights.h"
#include "backend/cuda/wide/wide.h"

namespace headrace::cuda::wide {
namespace {

constexpr int kMostChannels = 12672;
constexpr int kMostHeadTokens = 256;
constexpr double kRotatedBytes = 500e6;  // Ten times the L2 cache.
constexpr int kLeastRepeats = 4;
constexpr WeightFormat kFp8 = WeightFormat::kFp8Block;
constexpr WeightFormat kBf16 = WeightFormat::kBFloat16;

double values_of(const Matrix& matrix) { return static_cast<double>(matrix.rows) * matrix.cols; }
double values_of(const Mlp& mlp) { return values_of(mlp.gate_up) + values_of(mlp.down); }

void report(std::string_view name, int tokens, double microseconds, double weight_bytes, double products) {
  fmt::print("{:34} {:5} tokens {:8.1f} us {:6.2f} TB/s {:6.0f} TFLOP/s\n", name, tokens, microseconds,
             weight_bytes / microseconds / 1e6, 2 * products * tokens / microseconds / 1e6);
}

class Benchmark {
 public:
  Benchmark(int hidden, std::vector<int> token_counts)
      : hidden_(hidden),
        token_counts_(std::move(token_counts)),
        most_tokens_(std::ranges::max(token_counts_)),
        stream_{{buffers_.floats(int64_t{most_tokens_} * hidden_, 10), hidden_}, hidden_, buffers_.norm(hidden_)},
        out_(size_t{kMostChannels} * most_tokens_) {}

  void time_project(WeightFormat format, int rows) {
    time_dense<Matrix>(
        fmt::format("project {} x {}", rows, hidden_), format, token_counts_,
        [&](RandomWeights& weights) { return weights.matrix(format, rows, hidden_); },
        [&](const Matrix& matrix, const Context& context) {
          project(matrix, stream_, PerToken<bf16>{out_.data(), rows}, context);
        });
  }

  void time_head(int rows) {
    std::vector<int> counts = token_counts_;
    std::erase_if(counts, [](int count) { return count > kMostHeadTokens; });
    const DeviceArray<float> logits(size_t{kMostHeadTokens} * rows);
    time_dense<Matrix>(
        fmt::format("head {} x {}", rows, hidden_), kBf16, counts,
        [&](RandomWeights& weights) { return weights.matrix(kBf16, rows, hidden_); },
        [&](const Matrix& matrix, const Context& context) {
          project(matrix, stream_, PerToken<float>{logits.data(), rows}, context);
        });
  }

  void time_add_projection(WeightFormat format, int cols) {
    const PerToken<const bf16> in{static_cast<const bf16*>(buffers_.matrix(kBf16, most_tokens_, cols).data), cols};
    time_dense<Matrix>(
        fmt::format("add_projection {} x {}", hidden_, cols), format, token_counts_,
        [&](RandomWeights& weights) { return weights.matrix(format, hidden_, cols); },
        [&](const Matrix& matrix, const Context& context) { add_projection(matrix, in, stream_, context); });
  }

  void time_mlp(WeightFormat format, int width) {
    time_dense<Mlp>(
        fmt::format("add_mlp {}", width), format, token_counts_,
        [&](RandomWeights& weights) { return weights.mlp(format, hidden_, width); },
        [&](const Mlp& mlp, const Context& context) { add_mlp(mlp, stream_, context); });
  }

  void time_experts(const ExpertsShape& shape) {
    RandomWeights weights;
    const ExpertWeights experts = weights.experts(kFp8, shape);
    const DeviceArray<std::byte> workspace(workspace_bytes(experts, most_tokens_));
    for (const int tokens : token_counts_) {
      const DeviceArray<int> distinct(std::vector{0});
      const double microseconds = time(kLeastRepeats, tokens, workspace, [&](const Context& context, int /*repeat*/) {
        add_experts(experts, stream_, stream_.norm, distinct.data(), context);
      });
      const double touched = distinct.download()[0] / (2.0 * kLeastRepeats);  // The graph runs twice.
      const double uniform =
          shape.routed * (1 - std::pow(1 - static_cast<double>(shape.active) / shape.routed, tokens));
      report(fmt::format("FP8 add_experts {:.0f} (uniform {:.0f})", touched, uniform), tokens, microseconds,
             (touched + 1) * values_of(experts.mlps), experts.picks() * values_of(experts.mlps));
    }
  }

 private:
  static double time(int repeats, int tokens, const DeviceArray<std::byte>& workspace,
                     const std::function<void(const Context&, int)>& run) {
    const DeviceArray<int> live(std::vector{tokens});
    return time_in_graph(repeats, [&](cudaStream_t stream, int repeat) {
      run({{live.data(), tokens}, workspace.data(), stream}, repeat);
    });
  }

  template <typename Weights>
  void time_dense(const std::string& name, WeightFormat format, const std::vector<int>& token_counts,
                  const std::function<Weights(RandomWeights&)>& make,
                  const std::function<void(const Weights&, const Context&)>& run) {
    RandomWeights weights;
    std::vector<Weights> copies{make(weights)};
    const double bytes = values_of(copies[0]) * size_of(format);
    while (static_cast<double>(copies.size()) * bytes < kRotatedBytes) copies.push_back(make(weights));

    const DeviceArray<std::byte> workspace(workspace_bytes(copies[0], most_tokens_));
    for (const int tokens : token_counts) {
      const int repeats = std::max(kLeastRepeats, static_cast<int>(copies.size()));
      const double microseconds = time(repeats, tokens, workspace, [&](const Context& context, int repeat) {
        run(copies[repeat % copies.size()], context);
      });
      report((format == kFp8 ? "FP8 " : "BF16 ") + name, tokens, microseconds, bytes, values_of(copies[0]));
    }
  }

  int hidden_;
  std::vector<int> token_counts_;
  int most_tokens_;
  RandomWeights buffers_;
  Stream stream_;
  DeviceArray<bf16> out_;
};

void run_kimi_linear(const std::vector<int>& token_counts) {
  fmt::print("Kimi Linear\n");
  Benchmark benchmark(2304, token_counts);
  benchmark.time_experts({.hidden = 2304, .width = 1024, .routed = 256, .active = 8, .has_shared = true});
  benchmark.time_project(kFp8, kMostChannels);
  benchmark.time_project(kFp8, 6784);
  benchmark.time_add_projection(kFp8, 4096);
  benchmark.time_mlp(kFp8, 9216);
  benchmark.time_project(kBf16, kMostChannels);
  benchmark.time_add_projection(kBf16, 4096);
  benchmark.time_head(163840);
}

void run_qwen(const std::vector<int>& token_counts) {
  fmt::print("Qwen3.5-35B\n");
  Benchmark benchmark(2048, token_counts);
  benchmark.time_experts(
      {.hidden = 2048, .width = 512, .routed = 256, .active = 8, .has_shared = true, .like_qwen = true});
  benchmark.time_project(kFp8, 12544);
  benchmark.time_project(kFp8, 9216);
  benchmark.time_add_projection(kFp8, 4096);
  benchmark.time_head(248320);
}

}  // namespace
}  // namespace headrace::cuda::wide

int main(int argc, char** argv) try {
  std::vector<int> token_counts;
  for (int i = 1; i < argc; ++i) token_counts.push_back(std::stoi(argv[i]));
  if (token_counts.empty()) token_counts = {17, 37, 64, 100, 256, 700, 2048, 8192};
  headrace::cuda::wide::run_kimi_linear(token_counts);
  headrace::cuda::wide::run_qwen(token_counts);
} catch (const std::exception& error) {
  fmt::print(stderr, "wide_bench: {}\n", error.what());
  return 1;
}
