headrace_library(engine
  SOURCES engine.cc pipeline.cc sequence_output.cc
  PUBLIC headrace_core
  PRIVATE headrace_scheduler spdlog::spdlog Threads::Threads)
