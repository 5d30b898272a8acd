// Runs lowered operations on a CUDA device, whichever is current. A build without CUDA refuses them.
#pragma once

#include "ops/lower.h"

namespace headrace::ops {

void decode_on_gpu(const Decode& decode, int device, Stream stream);
int64_t gpu_workspace_bytes(const Prefill& prefill);
void prefill_on_gpu(const Prefill& prefill, void* workspace, int device, Stream stream);

}  // namespace headrace::ops
