headrace_library(cuda_narrow SOURCES narrow_stream.cc product.cu route.cu stream_update.cu PUBLIC headrace_cuda_runtime)
