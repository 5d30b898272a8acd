# The library that other engines call: lib/libheadrace_ops.so, include/headrace, a CMake package and a Python module.
add_library(headrace_ops SHARED argument.cc gpu.cc lower.cc ops.cc python.cc ring.cc)
target_include_directories(headrace_ops PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:include>")
target_compile_features(headrace_ops INTERFACE cxx_std_17)
target_link_libraries(headrace_ops PRIVATE headrace_cpu_delta_rule fmt::fmt)
target_compile_definitions(headrace_ops PRIVATE HEADRACE_CUDA=$<BOOL:${HEADRACE_CUDA}>)
if(HEADRACE_CUDA)
  target_link_libraries(headrace_ops PRIVATE headrace_cuda_delta_rule)
endif()

# Only the public header's symbols are exported, so that the CUDA runtime inside never meets the caller's.
set_target_properties(headrace_ops PROPERTIES EXPORT_NAME ops CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_link_options(headrace_ops PRIVATE LINKER:--no-undefined,--exclude-libs=ALL,--as-needed)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(headrace-config-version.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS headrace_ops EXPORT headrace LIBRARY DESTINATION lib)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/headrace" DESTINATION include)
install(EXPORT headrace NAMESPACE headrace:: FILE headrace-config.cmake DESTINATION lib/cmake/headrace)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/headrace-config-version.cmake" DESTINATION lib/cmake/headrace)

# With <build>/python on its path, Python finds the package in the shape that a wheel gives it.
foreach(file __init__.py ops.py ops_library.py)
  headrace_bundle("${PROJECT_SOURCE_DIR}/python/headrace/${file}" python/headrace/${file} BUILD_ONLY)
endforeach()
file(CREATE_LINK ../../lib "${PROJECT_BINARY_DIR}/python/headrace/lib" SYMBOLIC)
