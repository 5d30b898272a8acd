headrace_test(bench_test SOURCES bench_window_test.cc LIBRARIES headrace_bench)

add_library(failing_device MODULE failing_device.cc ../engine/fake_backend.cc)
target_include_directories(failing_device PRIVATE ..)
target_link_libraries(failing_device PRIVATE headrace_engine GTest::gmock GTest::gtest)
set_target_properties(failing_device PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
