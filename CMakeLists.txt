cmake_minimum_required(VERSION 4.4)

set(CMAKE_BUILD_TYPE Release CACHE STRING "Release, Debug or RelWithDebInfo")
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "C++ flags of a release build")
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "CUDA flags of a release build")

project(headrace VERSION 0.1.0 LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "Headrace needs GCC 16 or later, and ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}. "
                      "Name a newer one in CXX, and delete ${PROJECT_BINARY_DIR}.")
endif()

find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE nvcc_version)
  if(nvcc_version MATCHES "release ([0-9]+)" AND CMAKE_MATCH_1 GREATER_EQUAL 13)
    set(found_cuda ON)
  elseif(NOT DEFINED HEADRACE_CUDA)
    message(WARNING "${CMAKE_CUDA_COMPILER} is older than CUDA 13, so only the CPU back end is built.")
  endif()
endif()
option(HEADRACE_CUDA "Build the CUDA back end" ${found_cuda})
option(HEADRACE_TESTS "Build the tests and benchmarks" ON)
set(HEADRACE_SANITIZE "" CACHE STRING "Sanitizers for the code that serves requests, as -fsanitize lists them")

include(cmake/compilers.cmake)
include(cmake/targets.cmake)
include(cmake/dependencies.cmake)
include(cmake/xgrammar.cmake)

headrace_bundle(python/headrace/template_worker.py share/headrace/template_worker.py)

add_subdirectory(src)
include(cmake/sanitizers.cmake)
if(HEADRACE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
