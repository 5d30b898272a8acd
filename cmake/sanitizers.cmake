# HEADRACE_SANITIZE instruments what runs while requests are served. The rest keeps the objects of a release build, which
# the compile cache has: third-party code, what only starts the server, and the grammar worker, whose limit on memory
# leaves no room for a sanitizer.

if(HEADRACE_SANITIZE)
  foreach(folder backend backend/cpu engine grammar scheduler server text)
    get_property(targets DIRECTORY "src/${folder}" PROPERTY BUILDSYSTEM_TARGETS)
    list(REMOVE_ITEM targets headrace_grammar_protocol headrace_grammar_worker)
    foreach(target ${targets})
      target_compile_options(${target} PRIVATE -O1 -g1 -fsanitize=${HEADRACE_SANITIZE} -fno-sanitize-recover=all)
      target_compile_definitions(${target} PRIVATE HWY_COMPILE_ONLY_STATIC) # One copy of each CPU kernel.
      target_link_options(${target} PUBLIC -fsanitize=${HEADRACE_SANITIZE})
    endforeach()
  endforeach()
endif()
