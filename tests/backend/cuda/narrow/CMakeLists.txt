headrace_test(narrow_test SOURCES narrow_test.cc ../wide/reference.cc LIBRARIES headrace_cuda_narrow wide_random_weights)
