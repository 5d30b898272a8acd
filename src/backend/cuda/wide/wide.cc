#include "backend/cuda/wide/wide.h"

#include <stdexcept>

#include "backend/cuda/wide/product.h"

namespace headrace::cuda::wide {
namespace {

// One encoding of a matrix's input, first in the workspace.
struct Input {
  Encodings encodings;
  ActivationsView view;

  Input(Carver& carver, const Matrix& matrix, int tokens) : view(encodings.add(carver, matrix, tokens).view()) {}
};

void project_to(const Matrix& matrix, const Stream& in, Epilogue epilogue, const Activations& out,
                const Context& context) {
  Carver carver(context.workspace);
  const Input input(carver, matrix, context.tokens.padded);
  const bool is_ready = in.normalized && encoding_for(*in.normalized) == encoding_for(matrix.format);
  if (!is_ready || in.source.data != nullptr) normalize(in, input.encodings, {}, context);
  run_product({matrix, input.view, epilogue, out, matrix.rows}, context);
}

ActivationsView encoded_for(const Matrix& matrix, PerToken<const bf16> in, const Context& context) {
  if (matrix.format == WeightFormat::kBFloat16) return as_input(in);
  Carver carver(context.workspace);
  const Input input(carver, matrix, context.tokens.padded);
  encode(in, matrix.cols, input.encodings, context);
  return input.view;
}

void add_product(const Matrix& matrix, const ActivationsView& input, const Stream& out, const Context& context) {
  run_product({matrix, input, Epilogue::kAddFloat, as_output(out.residual), out.hidden}, context);
}

}  // namespace

Activations carve_gated(Carver& carver, const Mlp& mlp, int64_t rows) {
  const Encoding encoding = encoding_for(mlp.down.format);
  if (encoding_for(mlp.gate_up.format) != encoding) throw std::logic_error("The matrices of an MLP differ in format");
  return Activations::carve(carver, encoding, rows, mlp.down.cols);
}

size_t workspace_bytes(const Matrix& matrix, int tokens) {
  Carver carver;
  const Input input(carver, matrix, tokens);
  return carver.bytes();
}

size_t workspace_bytes(const Mlp& mlp, int tokens) {
  Carver carver;
  carve_gated(carver, mlp, tokens);
  return workspace_bytes(mlp.gate_up, tokens) + carver.bytes();
}

void project(const Matrix& matrix, const Stream& in, PerToken<bf16> out, const Context& context) {
  project_to(matrix, in, Epilogue::kStoreBf16, as_output(out), context);
}

void project(const Matrix& matrix, const Stream& in, PerToken<float> out, const Context& context) {
  project_to(matrix, in, Epilogue::kStoreFloat, as_output(out), context);
}

void multiply(const Matrix& matrix, PerToken<const bf16> in, PerToken<bf16> out, const Context& context) {
  run_product({matrix, encoded_for(matrix, in, context), Epilogue::kStoreBf16, as_output(out), matrix.rows}, context);
}

void multiply(const Matrix& matrix, PerToken<const bf16> in, PerToken<float> out, const Context& context) {
  run_product({matrix, encoded_for(matrix, in, context), Epilogue::kStoreFloat, as_output(out), matrix.rows}, context);
}

void add_projection(const Matrix& matrix, PerToken<const bf16> in, const Stream& out, const Context& context) {
  add_product(matrix, encoded_for(matrix, in, context), out, context);
}

void add_mlp(const Mlp& mlp, const Stream& stream, const Context& context) {
  Carver carver(context.workspace);
  const Input input(carver, mlp.gate_up, context.tokens.padded);
  const Activations gated = carve_gated(carver, mlp, context.tokens.padded);
  normalize(stream, input.encodings, {}, context);
  run_product(gate_up_product(mlp, input.view, gated), context);
  add_product(mlp.down, gated.view(), stream, context);
}

}  // namespace headrace::cuda::wide
