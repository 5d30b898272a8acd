headrace_library(cuda_runtime SOURCES runtime/check.cc runtime/tensor_map.cc PUBLIC headrace_core CUDA::cudart_static)

add_subdirectory(attention)
add_subdirectory(delta_rule)
add_subdirectory(wide)
