if(HEADRACE_CUDA)
  headrace_benchmark(delta_rule_bench SOURCES delta_rule_bench.cc LIBRARIES headrace_cuda_delta_rule)
endif()
