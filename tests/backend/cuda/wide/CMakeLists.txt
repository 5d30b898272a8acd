add_library(wide_random_weights STATIC random_weights.cu)
target_include_directories(wide_random_weights PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(wide_random_weights PUBLIC headrace_cuda_runtime)

add_library(wide_reference STATIC reference.cc roundings.cu)
target_include_directories(wide_reference PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(wide_reference PUBLIC headrace_cuda_wide wide_random_weights)

headrace_test(wide_test SOURCES wide_test.cc workspace_test.cc LIBRARIES wide_reference)
