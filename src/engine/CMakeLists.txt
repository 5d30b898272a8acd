headrace_library(engine
  SOURCES crew.cc engine.cc masker.cc pipeline.cc sequence_output.cc
  PUBLIC headrace_core
  PRIVATE headrace_scheduler spdlog::spdlog Threads::Threads)
