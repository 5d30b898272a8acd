headrace_library(cuda_attention SOURCES expansion.cu grouped.cu latent_decode.cu latent_prefill.cu PUBLIC headrace_cuda_runtime
                 PRIVATE headrace_cuda_wide)
