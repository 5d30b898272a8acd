headrace_library(cpu
  SOURCES cpu_backend.cc executor.cc machine.cc network.cc region.cc sampler.cc thread_pool.cc weight_store.cc
          kernels/attention.cc kernels/delta_rule.cc kernels/matmul.cc kernels/vector.cc
          layers/attention.cc layers/delta_rule.cc layers/mlp.cc
  PUBLIC headrace_arena
  PRIVATE hwy::hwy Threads::Threads)

# On x86 this leaves the baseline, AVX2, AVX-512, and AVX-512 with BF16 products. The kernels need vectors of a fixed size.
target_compile_definitions(headrace_cpu PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_SPR|HWY_AVX10_2|HWY_ALL_SVE|HWY_RVV)")
# Kernels view their workspace as fp32 or as BF16.
target_compile_options(headrace_cpu PRIVATE -fno-strict-aliasing)
