headrace_test(models_test SOURCES load_test.cc model_folder.cc published_test.cc quantization_test.cc
  LIBRARIES headrace_models)
