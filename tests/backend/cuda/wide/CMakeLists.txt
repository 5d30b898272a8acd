add_library(wide_random_weights STATIC random_weights.cu)
target_include_directories(wide_random_weights PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(wide_random_weights PUBLIC headrace_cuda_runtime)

headrace_test(wide_test SOURCES reference.cc wide_test.cc workspace_test.cc LIBRARIES headrace_cuda_wide wide_random_weights)
