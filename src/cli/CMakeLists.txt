headrace_library(bench
  SOURCES bench.cc bench_report.cc bench_window.cc local_client.cc
  PUBLIC headrace_server
  PRIVATE Boost::headers)

headrace_library(chat
  SOURCES chat.cc line_reader.cc transcript.cc
  PUBLIC headrace_server
  PRIVATE headrace_bench spdlog::spdlog ${CMAKE_DL_LIBS})

add_executable(headrace
  main.cc command_line.cc config_file.cc draft_log.cc flags.cc foreign_flags.cc model_flags.cc plan.cc serve.cc
  serve_flags.cc)
target_link_libraries(headrace
  PRIVATE headrace_bench headrace_chat headrace_server CLI11::CLI11 spdlog::spdlog yaml-cpp::yaml-cpp)
set_source_files_properties(main.cc PROPERTIES COMPILE_DEFINITIONS HEADRACE_VERSION="${PROJECT_VERSION}")
install(TARGETS headrace)
