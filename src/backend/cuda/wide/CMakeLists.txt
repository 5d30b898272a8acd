headrace_library(cuda_wide SOURCES activations.cu experts.cc mlp_products.cc nibble_product.cu product.cu routing.cu
                                   wide.cc
                 PUBLIC headrace_cuda_runtime)
