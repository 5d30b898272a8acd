headrace_library(grammar_protocol SOURCES worker_protocol.cc PUBLIC headrace_core xgrammar)

headrace_library(grammar
  SOURCES
    call_writer.cc compiler.cc ebnf.cc keywords.cc matcher.cc patterns.cc reply_grammar.cc schema.cc string_meter.cc
    string_pattern.cc time_guard.cc type_guesser.cc value_writer.cc vocabulary.cc
  PUBLIC headrace_text
  PRIVATE headrace_grammar_protocol Boost::headers)

add_executable(headrace_grammar_worker worker.cc)
target_link_libraries(headrace_grammar_worker PRIVATE headrace_grammar_protocol Boost::headers)
set_target_properties(headrace_grammar_worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}")
add_dependencies(headrace_grammar headrace_grammar_worker)
install(TARGETS headrace_grammar_worker DESTINATION lib)
