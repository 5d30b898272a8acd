# HEADRACE_SANITIZE instruments the code that the soak's requests run through, unoptimised because that builds fastest.
# The rest keeps the objects of a release build, which the compile cache has.

if(NOT HEADRACE_SANITIZE)
  return()
endif()

set(left_out
  "kernels/" "recurrence" # Highway's vectors are of no use unoptimised.
  "_loader" "tokenizer_json" "tiktoken" "weight_store" "speculative_config" # These only start the server.
  "drafter/" "call_" "tool" "python_" "kimi_k3") # The soak has no drafter and no tools.
list(JOIN left_out "|" left_out)

set(options -O0 -g1 -D_GLIBCXX_ASSERTIONS -fsanitize=${HEADRACE_SANITIZE} -fno-sanitize-recover=all -Wno-tsan)

# The linker keeps the first copy of an inline function, and TSan has to see shared_ptr count. So main.cc comes first.
set_property(SOURCE src/cli/main.cc TARGET_DIRECTORY headrace APPEND PROPERTY COMPILE_OPTIONS ${options})

foreach(target headrace_cpu headrace_cpu_delta_rule headrace_cpu_threads headrace_engine headrace_grammar
               headrace_scheduler headrace_server headrace_text)
  get_target_property(folder ${target} SOURCE_DIR)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources EXCLUDE REGEX "${left_out}")
  list(TRANSFORM sources PREPEND "${folder}/")
  set_property(SOURCE ${sources} TARGET_DIRECTORY ${target} APPEND PROPERTY COMPILE_OPTIONS ${options})
  target_link_options(${target} PUBLIC -fsanitize=${HEADRACE_SANITIZE})
endforeach()
