// The part of NCCL's C interface that the back end uses. The CUDA toolkit has no NCCL and one rank needs none, so it is
// declared here and loaded at run time.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace headrace::cuda {

struct Nccl {
  struct Communicator;
  struct Id {
    char bytes[128];
  };

  enum class Result : int { kSuccess = 0 };
  enum class Type : int { kInt8 = 0, kFloat32 = 7 };
  enum class Operation : int { kSum = 0 };

  using Reduction = Result(const void* in, void* out, size_t out_count, Type, Operation, Communicator*, cudaStream_t);

  // Loads it for the life of the process. Throws a SetupError if it is missing.
  static Nccl load();

  // Throws a std::runtime_error with NCCL's account of a failure.
  void check(Result result) const;

  Result (*get_unique_id)(Id* id);
  Result (*init_rank)(Communicator** made, int ranks, Id id, int rank);
  Result (*destroy)(Communicator*);
  Result (*get_async_error)(Communicator*, Result* error);
  const char* (*get_error_string)(Result);
  const char* (*get_last_error)(Communicator*);

  Reduction* all_reduce;
  Reduction* reduce_scatter;
  Result (*all_gather)(const void* in, void* out, size_t in_count, Type, Communicator*, cudaStream_t);
};

}  // namespace headrace::cuda
