headrace_library(cuda_wide SOURCES activations.cu product.cu routing.cu wide.cc PUBLIC headrace_cuda_runtime)
