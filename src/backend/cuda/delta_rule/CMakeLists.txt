headrace_library(cuda_delta_rule
  SOURCES mixer_decode.cu mixer_prefill.cu pool_decode.cu pool_prefill.cu recur.cu
  PUBLIC headrace_cuda_runtime)
