headrace_library(models
  SOURCES common.cc kimi_linear.cc llama.cc load.cc qwen3_next.cc rope.cc weight_source.cc
  PUBLIC headrace_blocks
  PRIVATE headrace_checkpoint)
