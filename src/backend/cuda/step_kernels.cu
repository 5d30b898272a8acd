#include "backend/cuda/runtime/math.cuh"
#include "backend/cuda/step_kernels.h"

namespace headrace::cuda {
namespace {

constexpr int kThreads = 256;

// One block for each token.
__global__ void embed_kernel(Matrix table, StepArrays step, int decode_rows, const Token* last_tokens,
                             PerToken<float> residual) {
  wait_for_earlier_kernels();
  let_next_kernel_start();  // After the wait, so that no kernel of this step overlaps an earlier step.
  const int index = blockIdx.x;
  if (index >= step.header->tokens) return;

  const Token token = index < decode_rows ? last_tokens[index_of(step.rows[index].lane)] : step.tokens[index];
  const auto* values = static_cast<const uint2*>(table.data) + int64_t{token} * table.cols / 4;
  for (int i = threadIdx.x; i < table.cols / 4; i += kThreads) {
    const float2 first = unpack_bf16(values[i].x);
    const float2 second = unpack_bf16(values[i].y);
    reinterpret_cast<float4*>(residual[index])[i] = {first.x, first.y, second.x, second.y};
  }
}

// One block for each task.
__global__ void select_kernel(const SampleTask* tasks, int hidden, PerToken<const float> residual,
                              PerToken<float> selected) {
  let_next_kernel_start();
  const auto* source = reinterpret_cast<const float4*>(residual[tasks[blockIdx.x].source]);
  wait_for_earlier_kernels();
  for (int i = threadIdx.x; i < hidden / 4; i += kThreads)
    reinterpret_cast<float4*>(selected[blockIdx.x])[i] = source[i];
}

__global__ void publish_kernel(const StepHeader* header) {
  wait_for_earlier_kernels();
  *header->distinct_experts_result = header->distinct_experts;
}

}  // namespace

void embed(const Matrix& table, const StepArrays& step, const StepShape& shape, const Token* last_tokens,
           PerToken<float> residual, cudaStream_t stream) {
  launch(embed_kernel, {dim3(shape.tokens), dim3(kThreads)}, stream, table, step, shape.decode_rows, last_tokens,
         residual);
}

void select_sources(const SampleTask* tasks, int count, int hidden, PerToken<const float> residual,
                    PerToken<float> selected, cudaStream_t stream) {
  launch(select_kernel, {dim3(count), dim3(kThreads)}, stream, tasks, hidden, residual, selected);
}

void publish_counters(const StepHeader* header, cudaStream_t stream) {
  launch(publish_kernel, {dim3(1), dim3(1)}, stream, header);
}

}  // namespace headrace::cuda
