headrace_library(arena SOURCES arena.cc PUBLIC headrace_blocks headrace_core)
headrace_library(backend SOURCES backend.cc PUBLIC headrace_arena PRIVATE headrace_cpu spdlog::spdlog ${CMAKE_DL_LIBS})
