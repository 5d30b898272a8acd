headrace_library(blocks
  SOURCES cache_layout.cc cost.cc inventory.cc numbers.cc weights.cc
  PUBLIC headrace_core)
