headrace_library(transfer
  SOURCES address.cc exporter.cc identity.cc importer.cc page_codec.cc protocol.cc transfers.cc transport.cc
  PUBLIC headrace_backend headrace_engine
  PRIVATE headrace_cpu_delta_rule Boost::headers spdlog::spdlog Threads::Threads ${CMAKE_DL_LIBS})

# Without UCX, the build refuses --kv-transfer-config.
find_path(UCX_INCLUDE_DIR ucp/api/ucp.h)
find_library(UCX_UCP_LIBRARY ucp)
find_library(UCX_UCS_LIBRARY ucs)
if(UCX_INCLUDE_DIR AND UCX_UCP_LIBRARY AND UCX_UCS_LIBRARY)
  add_library(headrace_ucx MODULE address.cc ucx/ucx_transport.cc)
  target_include_directories(headrace_ucx SYSTEM PRIVATE "${UCX_INCLUDE_DIR}")
  target_link_libraries(headrace_ucx PRIVATE headrace_core "${UCX_UCP_LIBRARY}" "${UCX_UCS_LIBRARY}")
  target_link_options(headrace_ucx PRIVATE LINKER:--as-needed LINKER:--exclude-libs,ALL)
  add_dependencies(headrace_transfer headrace_ucx)
  install(TARGETS headrace_ucx LIBRARY DESTINATION lib)
endif()
