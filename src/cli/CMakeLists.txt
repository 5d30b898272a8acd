headrace_library(bench
  SOURCES bench.cc bench_client.cc bench_report.cc bench_window.cc
  PUBLIC headrace_server
  PRIVATE Boost::headers)

add_executable(headrace draft_log.cc main.cc serve.cc)
target_link_libraries(headrace PRIVATE headrace_bench headrace_server CLI11::CLI11 spdlog::spdlog)
set_source_files_properties(main.cc PROPERTIES COMPILE_DEFINITIONS HEADRACE_VERSION="${PROJECT_VERSION}")
install(TARGETS headrace)
