# XGrammar, built from its source archive on PyPI. Its own CMake files would impose -Werror and link-time optimisation.

set(HEADRACE_XGRAMMAR "" CACHE PATH "A folder that already holds the unpacked source archive of deps/xgrammar.lock")

function(unpack_source_archive lock folder)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m pip download --quiet --no-deps --no-binary xgrammar --require-hashes
                          --requirement "${lock}" --dest "${folder}.download" COMMAND_ERROR_IS_FATAL ANY)
  file(GLOB archive "${folder}.download/*.tar.gz")
  file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${folder}.download")
  string(REGEX REPLACE "\\.tar\\.gz$" "" unpacked "${archive}")
  file(RENAME "${unpacked}" "${folder}")
  file(REMOVE_RECURSE "${folder}.download")
endfunction()

set(source "${HEADRACE_XGRAMMAR}")
if(NOT source)
  install_once(xgrammar deps/xgrammar.lock unpack_source_archive source)
endif()

file(GLOB files "${source}/cpp/*.cc" "${source}/cpp/converter_ext/*.cc" "${source}/cpp/support/*.cc")
add_library(xgrammar STATIC EXCLUDE_FROM_ALL ${files})
target_include_directories(xgrammar SYSTEM PUBLIC "${source}/include" "${source}/3rdparty/dlpack/include"
                                           PRIVATE "${source}/3rdparty/picojson")
target_compile_definitions(xgrammar PRIVATE XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0)
target_compile_options(xgrammar PRIVATE -w)
target_link_libraries(xgrammar PUBLIC Threads::Threads)
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17)

# The licences of what is linked into the executable. That of picojson is the comment that opens its header.
file(READ "${source}/3rdparty/picojson/picojson.h" picojson)
string(FIND "${picojson}" "#pragma" end)
string(SUBSTRING "${picojson}" 0 ${end} picojson)
file(CONFIGURE OUTPUT LICENSE.picojson CONTENT "${picojson}" @ONLY)
install(FILES "${source}/LICENSE" "${source}/NOTICE" "${PROJECT_BINARY_DIR}/LICENSE.picojson"
        DESTINATION share/licenses/xgrammar)
