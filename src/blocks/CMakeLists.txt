headrace_library(blocks
  SOURCES cache_layout.cc cost.cc inventory.cc numbers.cc shard.cc weights.cc
  PUBLIC headrace_core)
