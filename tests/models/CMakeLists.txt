headrace_test(models_test
  SOURCES drafter_test.cc layouts_test.cc load_test.cc model_folder.cc published_test.cc quantization_test.cc
  LIBRARIES headrace_backend headrace_models)
target_compile_definitions(models_test PRIVATE HEADRACE_CUDA=$<BOOL:${HEADRACE_CUDA}>)
if(HEADRACE_CUDA)
  add_dependencies(models_test headrace_cuda)
endif()

headrace_developer_executable(draft_probe tests SOURCES draft_probe.cc LIBRARIES headrace_backend headrace_models)
