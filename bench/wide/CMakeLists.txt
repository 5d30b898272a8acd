if(HEADRACE_CUDA)
  headrace_benchmark(wide_bench SOURCES wide_bench.cc LIBRARIES headrace_cuda_wide wide_random_weights)
  headrace_benchmark(expert_bench SOURCES expert_bench.cc
                     LIBRARIES headrace_cuda_narrow headrace_cuda_wide wide_random_weights)
endif()
