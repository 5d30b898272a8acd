#include "backend/cuda/wide/wide.h"

#include <stdexcept>

#include "backend/cuda/wide/product.h"

namespace headrace::cuda::wide {
namespace {

bool is_fp8(const Matrix& matrix) { return matrix.format == WeightFormat::kFp8Block; }

template <typename T>
Activations as_output(PerToken<T> rows) {
  return {.values = {reinterpret_cast<std::byte*>(rows.data), rows.stride * int64_t{sizeof(T)}}};
}

ActivationsView as_input(PerToken<const bf16> rows) {
  return {.values = {reinterpret_cast<const std::byte*>(rows.data), rows.stride * int64_t{sizeof(bf16)}}};
}

Activations carve_input(Carver& carver, const Matrix& matrix, int64_t rows) {
  return Activations::carve(carver, matrix.format, rows, matrix.cols);
}

struct MlpBuffers {
  Activations input;  // First in the workspace, where project() too has its input.
  Activations gated;

  MlpBuffers(Carver& carver, const Mlp& mlp, int tokens, int picks = 1)
      : input(carve_input(carver, mlp.gate_up, tokens)), gated(carve_input(carver, mlp.down, int64_t{tokens} * picks)) {
    if (mlp.gate_up.format != mlp.down.format) throw std::logic_error("The matrices of an MLP differ in format");
  }
};

struct ExpertBuffers {
  MlpBuffers mlps;
  Activations router_input;
  PerToken<float> logits;
  std::span<Counter> counters;  // The lists' sizes, and then the tiles that each of the two products has claimed.
  ExpertLists lists;
  float* pick_weights;
  PerToken<bf16> outputs;

  ExpertBuffers(Carver& carver, const ExpertWeights& experts, int tokens)
      : mlps(carver, experts.mlps, tokens, experts.picks()) {
    const int64_t groups = experts.mlps.down.groups;
    const int64_t rows = int64_t{tokens} * experts.picks();
    const int hidden = experts.router.cols;
    router_input = is_fp8(experts.mlps.gate_up) ? carve_input(carver, experts.router, tokens) : mlps.input;
    logits = {carver.take<float>(int64_t{tokens} * experts.router.rows), experts.router.rows};
    counters = {carver.take<Counter>(groups + 2), static_cast<size_t>(groups + 2)};
    lists = {counters.data(), carver.take<int>(groups * tokens), tokens};
    pick_weights = carver.take<float>(rows);
    outputs = {carver.take<bf16>(rows * hidden), hidden};
  }
};

NormOutputs norm_outputs_for(const Matrix& matrix, const Activations& input) {
  return is_fp8(matrix) ? NormOutputs{.quantized = input} : NormOutputs{.rounded = input};
}

Product gate_up_product(const Mlp& mlp, const MlpBuffers& buffers, const Grouping& grouping = {}) {
  return {mlp.gate_up, buffers.input.view(), Epilogue::kGate, buffers.gated, mlp.gate_up.rows / 2, grouping};
}

void project_to(const Matrix& matrix, const Stream& in, Epilogue epilogue, const Activations& out,
                const Context& context) {
  Carver carver(context.workspace);
  const Activations input = carve_input(carver, matrix, context.tokens.padded);
  if (in.normalized != matrix.format) normalize(in, norm_outputs_for(matrix, input), {}, context);
  run_product({matrix, input.view(), epilogue, out, matrix.rows}, context);
}

void add_product(const Matrix& matrix, const ActivationsView& input, const Stream& out, const Context& context) {
  run_product({matrix, input, Epilogue::kAddFloat, as_output(out.residual), out.hidden}, context);
}

}  // namespace

size_t workspace_bytes(const Matrix& matrix, int tokens) {
  Carver carver;
  carve_input(carver, matrix, tokens);
  return carver.bytes();
}

size_t workspace_bytes(const Mlp& mlp, int tokens) {
  Carver carver;
  const MlpBuffers buffers(carver, mlp, tokens);
  return carver.bytes();
}

size_t workspace_bytes(const ExpertWeights& experts, int tokens) {
  Carver carver;
  const ExpertBuffers buffers(carver, experts, tokens);
  return carver.bytes();
}

void project(const Matrix& matrix, const Stream& in, PerToken<bf16> out, const Context& context) {
  project_to(matrix, in, Epilogue::kStoreBf16, as_output(out), context);
}

void project(const Matrix& matrix, const Stream& in, PerToken<float> out, const Context& context) {
  project_to(matrix, in, Epilogue::kStoreFloat, as_output(out), context);
}

void multiply(const Matrix& matrix, PerToken<const bf16> in, PerToken<bf16> out, const Context& context) {
  run_product({matrix, as_input(in), Epilogue::kStoreBf16, as_output(out), matrix.rows}, context);
}

void add_projection(const Matrix& matrix, PerToken<const bf16> in, const Stream& out, const Context& context) {
  if (!is_fp8(matrix)) return add_product(matrix, as_input(in), out, context);
  Carver carver(context.workspace);
  const Activations input = carve_input(carver, matrix, context.tokens.padded);
  quantize(in, matrix.cols, input, context);
  add_product(matrix, input.view(), out, context);
}

void add_mlp(const Mlp& mlp, const Stream& stream, const Context& context) {
  Carver carver(context.workspace);
  const MlpBuffers buffers(carver, mlp, context.tokens.padded);
  normalize(stream, norm_outputs_for(mlp.gate_up, buffers.input), {}, context);
  run_product(gate_up_product(mlp, buffers), context);
  add_product(mlp.down, buffers.gated.view(), stream, context);
}

Stream add_experts(const ExpertWeights& experts, const Stream& stream, Norm next, int* distinct_experts,
                   const Context& context) {
  Carver carver(context.workspace);
  const ExpertBuffers buffers(carver, experts, context.tokens.padded);
  const Mlp& mlps = experts.mlps;

  const NormOutputs for_mlps = norm_outputs_for(mlps.gate_up, buffers.mlps.input);
  normalize(stream, {.rounded = buffers.router_input, .quantized = for_mlps.quantized}, buffers.counters, context);
  run_product({experts.router, buffers.router_input.view(), Epilogue::kStoreFloat, as_output(buffers.logits),
               experts.router.rows},
              context);
  route(experts, buffers.logits, buffers.lists, buffers.pick_weights, distinct_experts, context);

  const std::span<Counter> claimed = buffers.counters.last(2);
  run_product(
      gate_up_product(mlps, buffers.mlps, {buffers.lists, experts.picks(), &claimed.front(), /*waits_for_lists=*/true}),
      context);
  run_product({mlps.down, buffers.mlps.gated.view(), Epilogue::kStoreBf16, as_output(buffers.outputs), stream.hidden,
               Grouping{buffers.lists, 1, &claimed.back()}},
              context);

  const Stream after{stream.residual, stream.hidden, next, mlps.gate_up.format};
  combine(buffers.outputs, buffers.pick_weights, experts.picks(), after, for_mlps, context);
  return after;
}

}  // namespace headrace::cuda::wide
