headrace_library(cuda_runtime
  SOURCES runtime/check.cc runtime/handles.cc runtime/tensor_map.cc
  PUBLIC headrace_core CUDA::cudart_static)

add_subdirectory(attention)
add_subdirectory(delta_rule)
add_subdirectory(narrow)
add_subdirectory(wide)

add_library(headrace_cuda MODULE
  cuda_backend.cc device.cu forward.cc layers.cc residual_mix.cu scratch.cc step_buffer.cc step_kernels.cu
  sampler/lanes.cc sampler/sample.cu
  weights/convert.cu weights/weight_store.cc)
target_link_libraries(headrace_cuda PRIVATE
  headrace_arena headrace_cuda_attention headrace_cuda_delta_rule headrace_cuda_narrow headrace_cuda_wide Threads::Threads)
target_link_options(headrace_cuda PRIVATE LINKER:--no-undefined)
install(TARGETS headrace_cuda LIBRARY DESTINATION lib)
