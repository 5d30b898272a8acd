if(HEADRACE_CUDA)
  headrace_benchmark(attention_bench SOURCES attention_bench.cc LIBRARIES headrace_cuda_attention)
endif()
