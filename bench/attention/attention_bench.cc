// Times whole attention calls, replayed from a graph. The calls go through enough layers of distinct caches and weights
// to defeat the L2 cache. An argument selects the cases whose names contain it.
#include <fmt/format.h>

#include <string_view>

#include "backend/cuda/attention/mixers.h"
#include "backend/cuda/attention/paged_rows.h"

namespace headrace::cuda {
namespace {

constexpr int kPageTokens = 256;
constexpr int64_t kRotatedBytes = 600'000'000;
constexpr int64_t kWeightValuesPerHead = 256 * 512;

DeviceArray<bf16> random_array(size_t count, float spread) {
  const DeviceArray<bf16> pattern(random_vector<bf16>(std::min<size_t>(count, (1 << 18) + 8), count, spread));
  DeviceArray<bf16> array(count);
  for (size_t first = 0; first < count; first += pattern.size()) {
    check(cudaMemcpy(array.data() + first, pattern.data(), std::min(pattern.size(), count - first) * sizeof(bf16),
                     cudaMemcpyDeviceToDevice));
  }
  return array;
}

struct Case {
  int rows;
  RowShape shape;
  int room = 0;  // For so many tokens in each row, if a graph is captured for more than they have.
};

void measure(std::string_view name, const Mixer& mixer, Phase phase, const Case& one) {
  const int row_count = one.rows;
  const RowShape shape = one.shape;
  const bool decodes = phase == Phase::kDecode;
  const PagedRows paged(std::vector(row_count, shape), kPageTokens);
  const int64_t token_bytes = mixer.cached_values * int64_t{sizeof(bf16)};
  const int64_t cache_bytes = token_bytes * row_count * (shape.position + shape.tokens);
  const int layers = static_cast<int>(std::clamp<int64_t>(ceil_div(kRotatedBytes, cache_bytes), 2, 64));
  const int64_t page_bytes = layers * kPageTokens * token_bytes;
  const StepLimits limits{.rows = row_count,
                          .tokens = std::max(paged.end_token(), 8192),
                          .decode_row_tokens = decodes ? std::max(shape.tokens, one.room) : 1};

  const DeviceArray<DeviceRow> rows(paged.rows());
  const DeviceArray<Page> pages(paged.pages());
  const DeviceArray<bf16> arena = random_array(paged.arena_pages() * page_bytes / sizeof(bf16), 2);
  const DeviceArray<bf16> weights = random_array(layers * mixer.heads * kWeightValuesPerHead, 0.08F);
  const DeviceArray<bf16> projected = random_array(int64_t{paged.end_token()} * mixer.projected_values(), 2);
  const DeviceArray<bf16> out(int64_t{paged.end_token()} * mixer.out_values());
  const DeviceArray<std::byte> workspace(mixer.workspace_bytes(limits));
  const Arena view{reinterpret_cast<std::byte*>(arena.data()), page_bytes, kPageTokens, paged.arena_pages()};

  const int repeats = decodes ? std::max(layers, 16) : 8;
  const double microseconds = time_in_graph(repeats, [&](cudaStream_t stream, int repeat) {
    const int layer = repeat % layers;
    mixer.run({.phase = phase,
               .rows = {rows.data(), pages.data(), row_count, decodes ? nullptr : paged.rows().data(),
                        limits.decode_row_tokens, paged.end_token()},
               .cache = {view, layer * kPageTokens * token_bytes},
               .projected = {projected.data(), mixer.projected_values()},
               .out = {out.data(), mixer.out_values()},
               .limits = limits,
               .workspace = workspace.data(),
               .stream = stream,
               .weights = weights.data() + layer * mixer.heads * kWeightValuesPerHead});
  });

  const double pairs = 1.0 * row_count * shape.tokens * (shape.position + (shape.tokens + 1) / 2.0);
  const double operations = 2 * pairs * mixer.heads * (mixer.query_size + mixer.value_size);
  fmt::print(
      "{:<24} {:>3} rows of {:>7} + {:<4} {:<5} {:9.1f} us  {:.2f} TB/s of cache  {:3.0f} TFLOP/s of attention\n", name,
      row_count, shape.position, shape.tokens, one.room > 0 ? fmt::format("of {}", one.room) : "", microseconds,
      cache_bytes / microseconds / 1e6, operations / microseconds / 1e6);
}

void measure_all(std::string_view filter, std::string_view mixer_name, const Mixer& mixer) {
  const auto measure_cases = [&](std::string_view kind, Phase phase, std::initializer_list<Case> cases) {
    const std::string name = fmt::format("{} {}", mixer_name, kind);
    if (!name.contains(filter)) return;
    for (const Case& one : cases) measure(name, mixer, phase, one);
  };
  measure_cases("decode", Phase::kDecode,
                {{1, {37}},
                 {1, {1024}},
                 {1, {8192}},
                 {1, {131'072}},
                 {1, {1'000'000}},
                 {3, {1024}},
                 {8, {1024}},
                 {17, {1024}},
                 {64, {1024}},
                 {100, {1024}},
                 {256, {1024}}});
  measure_cases("verify", Phase::kDecode,
                {{1, {1024, 4}},
                 {1, {8192, 4}},
                 {1, {131'072, 4}},
                 {1, {131'072, 16}},
                 {8, {1024, 1}, 8},
                 {64, {1024, 4}},
                 {256, {1024, 1}, 8},
                 {256, {1024, 4}}});
  measure_cases("turn", Phase::kPrefill,
                {{1, {4000, 200}},
                 {1, {100'000, 8}},
                 {1, {100'000, 64}},
                 {1, {100'000, 200}},
                 {1, {100'000, 300}},
                 {1, {100'000, 600}},
                 {1, {1'000'000, 200}}});
  measure_cases("prefill", Phase::kPrefill,
                {{1, {0, 37}}, {1, {0, 700}}, {256, {0, 32}}, {8, {0, 1024}}, {1, {0, 8192}}, {1, {50'000, 2048}}});
}

}  // namespace
}  // namespace headrace::cuda

int main(int argc, char** argv) {
  using namespace headrace::cuda;
  const std::string_view filter = argc > 1 ? argv[1] : "";
  measure_all(filter, "latent 32", LatentMixer(32));
  measure_all(filter, "latent 12 gated", LatentMixer(12, kKimiK3));
  measure_all(filter, "latent 64 rotary", LatentMixer(64, kKimiK2));
  measure_all(filter, "latent 96 rotary", LatentMixer(96, kKimiK2));
  measure_all(filter, "grouped 16:2x256", GroupedMixer({16, 2, 256}, kQwen3Next));
  measure_all(filter, "grouped 32:8x128", GroupedMixer({32, 8, 128}, kQwen3));
  measure_all(filter, "grouped 64:16x64", GroupedMixer({64, 16, 64}, kQwen3));
  measure_all(filter, "grouped 9:3x64", GroupedMixer({9, 3, 64}, kLlama));
}
