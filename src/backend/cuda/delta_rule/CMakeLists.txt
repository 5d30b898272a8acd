headrace_library(cuda_delta_rule
  SOURCES decode_few.cu decode_many.cu delta_rule.cu finish.cu prepare.cu recur.cu
  PUBLIC headrace_cuda_runtime)
