headrace_library(backend_rig SOURCES rig.cc script.cc shard_play.cc states.cc subject.cc thread_ranks.cc
                                     tiny_drafters.cc tiny_models.cc
  PUBLIC headrace_backend GTest::gtest)
target_include_directories(headrace_backend_rig PRIVATE "${PROJECT_SOURCE_DIR}/tests")

# On a GPU, --gtest_filter='*Cuda*' selects the cases that load ../lib/libheadrace_cuda.so.
headrace_test(backend_test
  SOURCES arena_test.cc conformance_test.cc drafter_test.cc drafts_test.cc extremes_test.cc sampler_test.cc
          snapshots_test.cc
  LIBRARIES headrace_backend_rig)
target_compile_definitions(backend_test PRIVATE HEADRACE_CUDA=$<BOOL:${HEADRACE_CUDA}>)
if(HEADRACE_CUDA)
  target_link_libraries(backend_test PRIVATE CUDA::cudart_static)
endif()
set_tests_properties(backend_test PROPERTIES RUN_SERIAL ON)  # One case watches the whole card's free memory.
