headrace_test(models_test SOURCES drafter_test.cc load_test.cc model_folder.cc published_test.cc quantization_test.cc
  LIBRARIES headrace_models)

headrace_developer_executable(draft_probe tests SOURCES draft_probe.cc LIBRARIES headrace_backend headrace_models)
