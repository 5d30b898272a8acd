headrace_library(engine
  SOURCES crew.cc engine.cc forecast.cc groups.cc masker.cc page_accesses.cc pipeline.cc sequence_output.cc
    speculator.cc step_costs.cc suffix_automaton.cc
  PUBLIC headrace_core
  PRIVATE headrace_scheduler spdlog::spdlog Threads::Threads)
