headrace_library(cuda_runtime
  SOURCES runtime/check.cc runtime/handles.cc runtime/tensor_map.cc
  PUBLIC headrace_core CUDA::cudart_static)

add_subdirectory(attention)
add_subdirectory(delta_rule)
add_subdirectory(narrow)
add_subdirectory(wide)

add_library(headrace_cuda MODULE
  cuda_backend.cc device.cu device_model.cc forward.cc gather.cu memory_plan.cc pass.cc placer.cc program.cc
  residual_mix.cu step_graphs.cc
  drafter/drafting.cc drafter/markov.cu drafter/seats.cu
  pages/page_copier.cu pages/spill_memory.cc
  ranks/exchange.cc ranks/gpu_choice.cc ranks/nccl.cc ranks/routed_stage.cc ranks/rows.cu ranks/shard_memory.cc
  ranks/shard_stream.cc
  sampler/lanes.cc sampler/sample.cu
  step/lane_kernels.cu step/step_arrays.cc step/step_buffer.cc
  weights/convert.cu weights/weight_store.cc)
target_link_libraries(headrace_cuda PRIVATE
  headrace_arena headrace_cuda_attention headrace_cuda_delta_rule headrace_cuda_narrow headrace_cuda_wide
  Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(headrace_cuda PRIVATE LINKER:--no-undefined)
install(TARGETS headrace_cuda LIBRARY DESTINATION lib)
