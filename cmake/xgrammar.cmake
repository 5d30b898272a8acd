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

# Its automata allow too much or are slow, so corrected copies of two files are built.
function(correct wrong right)
  string(REPLACE "${wrong}" "${right}" changed "${text}")
  if(changed STREQUAL text)
    message(FATAL_ERROR "${source} is not the XGrammar of deps/xgrammar.lock")
  endif()
  set(text "${changed}" PARENT_SCOPE)
endfunction()

function(use_corrected name)
  set(copy "${PROJECT_BINARY_DIR}/xgrammar/${name}")
  file(WRITE "${copy}.new" "${text}")
  file(COPY_FILE "${copy}.new" "${copy}" ONLY_IF_DIFFERENT)
  set_source_files_properties("${copy}" PROPERTIES INCLUDE_DIRECTORIES "${source}/cpp")
  list(REMOVE_ITEM files "${source}/cpp/${name}")
  set(files ${files} "${copy}" PARENT_SCOPE)
endfunction()

file(READ "${source}/cpp/fsm_builder.cc" text)
# `x?` and `x{n,}` could enter x in the middle: `(ab+)?` matched "b".
correct("child.Optional()" "FSMWithStartEnd::Union({child, FSMWithStartEnd(FSM(1), 0, {0}, false)})")
correct("// Handling {n,}" [[if (!has_upper_bound) {
    std::vector<FSMWithStartEnd> copies(state.lower_bound, child);
    copies.push_back(child.Star());
    return ResultOk(FSMWithStartEnd::Concat(copies));
  }]])
# A repetition above 128 became a rule of its own, with which each mask tries most of the vocabulary.
correct("Build(regex, builder, rule_hint, true)" "Build(regex, nullptr, rule_hint, true)")
# A class matched surrogates and overlong sequences, which are not UTF-8.
correct([[if (high > kMax1ByteUnicode) {
      uint32_t multi_byte_low = std::max<uint32_t>(low, kMax1ByteUnicode + 1);]]
  [[const uint32_t highest = high;
    for (CodepointRange valid : {CodepointRange{0x80, 0x7FF}, {0x800, 0xD7FF}, {0xE000, 0xFFFF}, {0x10000, 0x10FFFF}}) {
      const uint32_t multi_byte_low = std::max(low, valid.first), high = std::min(highest, valid.second);
      if (multi_byte_low > high) continue;]])
use_corrected(fsm_builder.cc)

file(READ "${source}/cpp/grammar_functor.cc" text)
# A class in EBNF matched surrogates too.
correct("{0x7F, 0x7FF, 0xFFFF, 0x10FFFF}" "{0x7F, 0x7FF, 0xD7FF, 0xFFFF, 0x10FFFF}")
correct("low = end + 1;" "low = end == 0xD7FF ? 0xE000 : end + 1;")
use_corrected(grammar_functor.cc)

add_library(xgrammar STATIC EXCLUDE_FROM_ALL ${files})
target_include_directories(xgrammar SYSTEM PUBLIC "${source}/include" "${source}/3rdparty/dlpack/include"
                                                  "${source}/3rdparty/picojson"
                                           INTERFACE "${source}/cpp")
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
