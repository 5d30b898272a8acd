headrace_library(models
  SOURCES common.cc deepseek.cc dflash.cc drafters.cc eagle3.cc kimi_linear.cc llama.cc llama4.cc load.cc
    quantization.cc qwen3_next.cc rope.cc weight_source.cc
  PUBLIC headrace_blocks
  PRIVATE headrace_checkpoint)
