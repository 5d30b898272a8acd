headrace_benchmark(engine_bench SOURCES engine_bench.cc LIBRARIES headrace_engine)
add_subdirectory(wide)
add_subdirectory(attention)
