headrace_library(cpu_threads SOURCES machine.cc thread_pool.cc PUBLIC Threads::Threads PRIVATE headrace_core hwy::hwy)

# The pool operations stand alone, because the public library links them too.
headrace_library(cpu_delta_rule
  SOURCES delta_rule/delta_rule.cc delta_rule/head_run.cc delta_rule/recurrence.cc
  PUBLIC headrace_cpu_threads
  PRIVATE hwy::hwy)

headrace_library(cpu
  SOURCES cpu_backend.cc executor.cc network.cc region.cc residual_stream.cc sampler.cc turn.cc weight_store.cc
          drafter/block.cc drafter/chain.cc drafter/features.cc drafter/proposer.cc
          kernels/attention.cc kernels/convolution.cc kernels/matmul.cc kernels/vector.cc
          layers/attention.cc layers/delta_rule.cc layers/mlp.cc layers/peer_tokens.cc
          layers/routed_experts.cc layers/router.cc
  PUBLIC headrace_arena headrace_cpu_delta_rule
  PRIVATE hwy::hwy)

foreach(target headrace_cpu_delta_rule headrace_cpu)
  # On x86 this leaves the baseline, AVX2, AVX-512, and AVX-512 with BF16 products. Kernels need a fixed vector size.
  target_compile_definitions(${target} PRIVATE
    "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_SPR|HWY_AVX10_2|HWY_ALL_SVE|HWY_RVV)")
  # Kernels view the same bytes as fp32 or as BF16.
  target_compile_options(${target} PRIVATE -fno-strict-aliasing)
endforeach()
