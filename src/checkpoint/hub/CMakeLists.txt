headrace_library(hub
  SOURCES cache.cc client.cc http.cc progress.cc resolve.cc settings.cc
  PUBLIC headrace_core
  PRIVATE CURL::headers spdlog::spdlog Threads::Threads ${CMAKE_DL_LIBS})
