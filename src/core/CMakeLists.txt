headrace_library(core
  SOURCES error.cc json.cc mapped_file.cc spawn.cc
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json)
