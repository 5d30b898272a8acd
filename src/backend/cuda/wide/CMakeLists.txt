headrace_library(cuda_wide SOURCES activations.cu experts.cc nibble_product.cu product.cu routing.cu wide.cc
                 PUBLIC headrace_cuda_runtime)
