headrace_test(engine_test
  SOURCES engine_test.cc fake_backend.cc groups_test.cc handover_test.cc pipeline_test.cc prefix_cache_test.cc speculator_test.cc
          suffix_automaton_test.cc
  LIBRARIES headrace_engine)
