headrace_library(models
  SOURCES kimi_linear.cc llama.cc load.cc rope.cc weight_source.cc
  PUBLIC headrace_blocks
  PRIVATE headrace_checkpoint)
