# Languages, flags and the compile cache.

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

if(HEADRACE_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES 90a-real)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)

  set(CMAKE_CUDA_STANDARD 20) # The newest that nvcc has, so headers that kernels include keep to it.
  set(CMAKE_CUDA_EXTENSIONS OFF)
  string(APPEND CMAKE_CUDA_FLAGS " --expt-relaxed-constexpr -lineinfo"
                                 " -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers")
endif()

# ccache hashes the paths of sources, so each build folder reaches them through links with the same relative names.
# Every checkout and build folder on a machine then shares one set of objects.
find_program(HEADRACE_CCACHE ccache)
if(HEADRACE_CCACHE AND CMAKE_GENERATOR STREQUAL "Ninja" AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/source")
  foreach(folder src tests bench)
    file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${folder}" "${PROJECT_BINARY_DIR}/source/${folder}" SYMBOLIC)
  endforeach()
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CMAKE_CURRENT_LIST_DIR}/cached_compile" "${PROJECT_SOURCE_DIR}" "${HEADRACE_CCACHE}")
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()
