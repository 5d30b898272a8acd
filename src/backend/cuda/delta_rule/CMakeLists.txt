headrace_library(cuda_delta_rule SOURCES decode.cu finish.cu prefill.cu prepare.cu recur.cu PUBLIC headrace_cuda_runtime)
