# The kinds of target, and the layout that build and install trees share:
#   bin/headrace    lib/*.so    share/headrace/*.py    (build trees also have tests/ and bench/)
# Every binary finds its libraries in ../lib, so a copy made with `cp -rL` runs on another machine.

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN/../lib")

include_directories("${PROJECT_SOURCE_DIR}/src")

# headrace_library(NAME SOURCES files... [PUBLIC libraries...] [PRIVATE libraries...])
# Defines the static library headrace_NAME.
function(headrace_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PUBLIC;PRIVATE")
  add_library(headrace_${name} STATIC ${arg_SOURCES})
  target_link_libraries(headrace_${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()

# headrace_test(NAME SOURCES files... [LIBRARIES libraries...])
# Defines the GoogleTest executable tests/NAME and registers it with CTest.
function(headrace_test name)
  headrace_developer_executable(${name} tests ${ARGN})
  target_link_libraries(${name} PRIVATE GTest::gmock GTest::gtest GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

# headrace_benchmark(NAME SOURCES files... [LIBRARIES libraries...])
# Defines the executable bench/NAME, which has a main() of its own.
function(headrace_benchmark name)
  headrace_developer_executable(${name} bench ${ARGN})
endfunction()

function(headrace_developer_executable name folder)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}/tests")
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${folder}")
endfunction()

# headrace_bundle(FILE PATH [BUILD_ONLY] [COMPONENT name])
# Links FILE to PATH in the build tree, and installs a copy at PATH.
function(headrace_bundle file path)
  cmake_parse_arguments(PARSE_ARGV 2 arg "BUILD_ONLY" "COMPONENT" "")
  file(REAL_PATH "${file}" file)
  cmake_path(GET path PARENT_PATH folder)
  cmake_path(GET path FILENAME name)
  file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/${folder}")
  file(CREATE_LINK "${file}" "${PROJECT_BINARY_DIR}/${path}" SYMBOLIC)
  if(NOT arg_COMPONENT)
    set(arg_COMPONENT ${CMAKE_INSTALL_DEFAULT_COMPONENT_NAME})
  endif()
  if(NOT arg_BUILD_ONLY)
    install(FILES "${file}" DESTINATION "${folder}" RENAME "${name}" COMPONENT ${arg_COMPONENT})
  endif()
endfunction()
