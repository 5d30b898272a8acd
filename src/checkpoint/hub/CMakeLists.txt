headrace_library(hub
  SOURCES cache.cc client.cc digest.cc http.cc progress.cc resolve.cc settings.cc
  PUBLIC headrace_core
  PRIVATE Boost::headers CURL::headers spdlog::spdlog Threads::Threads ${CMAKE_DL_LIBS})
