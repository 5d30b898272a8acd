headrace_library(ranks
  SOURCES launcher.cc leader.cc lifeline.cc member.cc ranks.cc world.cc
  PUBLIC headrace_backend headrace_models
  PRIVATE spdlog::spdlog Threads::Threads ${CMAKE_DL_LIBS})
set_source_files_properties(ranks.cc PROPERTIES COMPILE_DEFINITIONS HEADRACE_VERSION="${PROJECT_VERSION}")

# Without MPI, the build serves one rank.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_FOUND)
  add_library(headrace_mpi MODULE mpi/mpi_world.cc)
  target_link_libraries(headrace_mpi PRIVATE headrace_core MPI::MPI_CXX)
  target_link_options(headrace_mpi PRIVATE LINKER:--as-needed LINKER:--exclude-libs,ALL)
  add_library(headrace_loopback MODULE mpi/loopback.cc)
  add_dependencies(headrace_ranks headrace_mpi headrace_loopback)
  install(TARGETS headrace_mpi headrace_loopback LIBRARY DESTINATION lib)
endif()
