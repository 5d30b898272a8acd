headrace_test(blocks_test SOURCES blocks_test.cc slices_test.cc LIBRARIES headrace_blocks)
