headrace_library(scheduler
  SOURCES page_arena.cc scheduler.cc seat.cc sequence.cc
  PUBLIC headrace_core)
