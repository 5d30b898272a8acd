#include <algorithm>

#include "backend/cuda/device_test.h"
#include "backend/cuda/wide/normalize.cuh"
#include "backend/cuda/wide/product.h"
#include "backend/cuda/wide/roundings.h"

namespace headrace::cuda::wide::reference {
namespace {

__global__ void normalize_in_place_kernel(Stream stream) {
  for_each_normalized_run(
      stream, 0, [&](int channel) { return ChannelRun::load(stream.residual.data + channel); },
      [&](const ChannelRun& run, int channel) {
        if (channel < stream.hidden) run.store(stream.residual.data + channel);
      });
}

}  // namespace

Quantized Quantized::of(Vector values) {
  values.resize(round_up<size_t>(values.size(), kScaleBlock));
  Quantized row;
  for (size_t first = 0; first < values.size(); first += kScaleBlock) {
    const std::span block(&values[first], kScaleBlock);
    float largest = 0;
    for (const float value : block) largest = std::max(largest, std::abs(value));
    const float scale = row.scales.emplace_back(fp8_scale(largest));
    for (const float value : block) row.codes.emplace_back(value * (1 / scale));
  }
  return row;
}

Vector Quantized::values() const {
  Vector values(codes.size());
  for (size_t i = 0; i < codes.size(); ++i) values[i] = static_cast<float>(codes[i]) * scales[i / kScaleBlock];
  return values;
}

Vector Quantized::nearest_to(Vector exact) const {
  for (size_t i = 0; i < exact.size(); ++i) {
    const float code = static_cast<float>(codes[i]);
    const float half_step = std::ldexp(1.0F, std::max(std::ilogb(code), -6) - 4);
    const float scale = scales[i / kScaleBlock];
    exact[i] = std::clamp(exact[i], (code - half_step) * scale, (code + half_step) * scale);
  }
  return exact;
}

Vector normalized_by_kernel(const Norm& norm, const Vector& input) {
  const int width = static_cast<int>(input.size());
  const DeviceArray<float> values(input);
  launch(normalize_in_place_kernel, block_per_token({.padded = 1}, width), nullptr,
         Stream{{values.data(), width}, width, norm});
  return values.download();
}

Vector multiplied_by_kernel(const Matrix& matrix, const Vector& input) {
  const DeviceArray<bf16> in(std::vector<bf16>(input.begin(), input.end()));
  const DeviceArray<bf16> out(matrix.rows);
  multiply(matrix, {in.data()}, {out.data()}, {.tokens = {.padded = 1}});
  const std::vector<bf16> values = out.download();
  return {values.begin(), values.end()};
}

// The arrays are kept, because allocating would take most of a test's time.
Quantized gated_by_kernel(const Mlp& mlp, const Quantized& input, int group, float input_factor) {
  constexpr int kMostValues = 1 << 16;
  static DeviceArray<__nv_fp8_e4m3> codes(2 * kMostValues);  // The input's, and then the output's.
  static DeviceArray<float> scales(2 * kMostValues);
  static DeviceArray<float> factor(1);
  static DeviceArray<Counter> sizes(kMaxExperts + 1);
  static DeviceArray<int> first_row(std::vector{0});
  std::vector<Counter> one_token(mlp.gate_up.groups);
  one_token[group].value = 1;
  codes.upload(input.codes);
  scales.upload(input.scales);
  factor.upload({&input_factor, 1});
  sizes.upload(one_token);

  const auto row_at = [&](int first) {
    return Activations{{reinterpret_cast<std::byte*>(codes.data() + first)}, {scales.data() + first}};
  };
  Product product = gate_up_product(mlp, row_at(0).view(), row_at(kMostValues));
  product.grouping.lists = {sizes.data(), first_row.data()};
  product.input_factors = factor.data();
  check(cudaDeviceSynchronize());
  run_product(product, {.tokens = {.padded = 1}});
  return {codes.download(kMostValues, product.output_width),
          scales.download(kMostValues, product.output_width / kScaleBlock)};
}

}  // namespace headrace::cuda::wide::reference
