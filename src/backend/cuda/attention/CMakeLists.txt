headrace_library(cuda_attention SOURCES batch.cc grouped.cu latent_decode.cu latent_prefill.cu split.cu
                 PUBLIC headrace_cuda_runtime PRIVATE headrace_cuda_wide)
