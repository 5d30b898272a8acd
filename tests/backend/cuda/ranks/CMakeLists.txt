add_library(thread_nccl MODULE thread_nccl.cc)
target_link_libraries(thread_nccl PRIVATE CUDA::cudart_static)
set_target_properties(thread_nccl PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")

headrace_test(cuda_shards_test SOURCES cuda_shards_test.cc LIBRARIES headrace_backend_rig)
add_dependencies(cuda_shards_test thread_nccl)
