headrace_library(checkpoint
  SOURCES checkpoint.cc config.cc safetensors.cc
  PUBLIC headrace_core)
add_subdirectory(hub)
