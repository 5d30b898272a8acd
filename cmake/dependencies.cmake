# Third-party libraries. Unless HEADRACE_DEPENDENCIES names a prefix that has them, the packages in deps/conda.lock
# are installed into the user's cache, once for each version of the lock.

set(HEADRACE_DEPENDENCIES "" CACHE PATH "A prefix that already holds the libraries of deps/conda.lock")
find_program(Python_EXECUTABLE python3 DOC "A Python with pip, and with py-rattler if there is no micromamba")

# Sets `result` to the folder NAME-<digest of the lock> in the cache, which the function `install`, given the lock and
# the folder, makes if it is missing.
function(install_once name lock install result)
  set(path "${PROJECT_SOURCE_DIR}/${lock}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
  set(cache "$ENV{XDG_CACHE_HOME}")
  if(NOT cache)
    set(cache "$ENV{HOME}/.cache")
  endif()
  file(SHA256 "${path}" digest)
  string(SUBSTRING ${digest} 0 12 digest)
  set(folder "${cache}/headrace/${name}-${digest}")
  set(${result} "${folder}" PARENT_SCOPE)

  file(LOCK "${folder}.lock" GUARD FUNCTION)
  if(NOT EXISTS "${folder}/complete")
    message(STATUS "Installing ${lock} into ${folder}")
    file(REMOVE_RECURSE "${folder}")
    cmake_language(CALL ${install} "${path}" "${folder}")
    file(TOUCH "${folder}/complete")
  endif()
endfunction()

function(install_conda_packages lock prefix)
  find_program(HEADRACE_MICROMAMBA micromamba)
  if(HEADRACE_MICROMAMBA)
    file(STRINGS "${lock}" packages)
    execute_process(COMMAND "${HEADRACE_MICROMAMBA}" create --yes --quiet --no-deps --override-channels
                            --channel conda-forge --prefix "${prefix}" ${packages} COMMAND_ERROR_IS_FATAL ANY)
  else()
    execute_process(COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/deps/install_conda_lock.py" "${lock}"
                            "${prefix}" COMMAND_ERROR_IS_FATAL ANY)
  endif()
endfunction()

# Puts each shared library into lib/ under its soname.
function(bundle_libraries)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "" "TARGETS;OPTIONS")
  foreach(target ${arg_TARGETS})
    get_target_property(type ${target} TYPE)
    if(type STREQUAL "SHARED_LIBRARY")
      get_target_property(configurations ${target} IMPORTED_CONFIGURATIONS)
      list(GET configurations 0 configuration)
      get_target_property(file ${target} IMPORTED_LOCATION_${configuration})
      get_target_property(soname ${target} IMPORTED_SONAME_${configuration})
      headrace_bundle("${file}" "lib/${soname}" ${arg_OPTIONS})
    endif()
  endforeach()
endfunction()

set(prefix "${HEADRACE_DEPENDENCIES}")
if(NOT prefix)
  install_once(deps deps/conda.lock install_conda_packages prefix)
endif()
list(PREPEND CMAKE_PREFIX_PATH "${prefix}")

# Locations that CMake remembers from another version of the lock would win over the new prefix.
if(NOT prefix STREQUAL HEADRACE_LAST_PREFIX)
  foreach(package CLI11 GTest fmt hwy nlohmann_json pcre2 spdlog utf8proc yaml-cpp)
    unset(${package}_DIR CACHE)
  endforeach()
  set(HEADRACE_LAST_PREFIX "${prefix}" CACHE INTERNAL "")
endif()

find_package(Threads REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(fmt CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(pcre2 CONFIG REQUIRED COMPONENTS 8BIT)
find_package(spdlog CONFIG REQUIRED)
find_package(utf8proc CONFIG REQUIRED)
find_package(yaml-cpp CONFIG REQUIRED)
# Its package file would ask for zlib and libcurl, which the core library does not use.
include("${prefix}/lib/cmake/prometheus-cpp/prometheus-cpp-targets.cmake")
bundle_libraries(TARGETS fmt::fmt hwy::hwy OPTIONS COMPONENT library)
bundle_libraries(TARGETS pcre2::pcre2-8-shared prometheus-cpp::core spdlog::spdlog utf8proc::utf8proc yaml-cpp::yaml-cpp)

# Only the headers of these two are used: the system's libcurl is opened at run time.
foreach(target Boost::headers CURL::headers)
  add_library(${target} INTERFACE IMPORTED)
  target_include_directories(${target} INTERFACE "${prefix}/include")
endforeach()

if(HEADRACE_TESTS)
  find_package(GTest CONFIG REQUIRED)
  bundle_libraries(TARGETS GTest::gtest GTest::gtest_main GTest::gmock OPTIONS BUILD_ONLY)
endif()
