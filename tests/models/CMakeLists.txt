headrace_test(models_test SOURCES load_test.cc LIBRARIES headrace_models)
