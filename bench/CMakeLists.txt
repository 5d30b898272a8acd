headrace_benchmark(engine_bench SOURCES engine_bench.cc LIBRARIES headrace_engine)
add_subdirectory(wide)
add_subdirectory(attention)

if(TARGET CUDA::cupti)
  add_library(kernel_trace MODULE kernel_trace.cc)
  target_link_libraries(kernel_trace PRIVATE CUDA::cupti fmt::fmt)
endif()
add_subdirectory(delta_rule)
