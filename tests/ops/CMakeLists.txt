headrace_test(ops_test SOURCES ops_test.cc LIBRARIES headrace_ops)
target_compile_definitions(ops_test PRIVATE HEADRACE_CUDA=$<BOOL:${HEADRACE_CUDA}>)
