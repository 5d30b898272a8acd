// Descriptions of arrays for the tensor memory accelerator (TMA). A kernel takes them as `const __grid_constant__`.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

namespace headrace::cuda {

struct TensorAxis {
  int64_t size = 0;          // Elements past it load as zero, and are not stored.
  int64_t stride_bytes = 0;  // A multiple of 16. The first axis is contiguous, and its stride is the element's size.
  int box = 1;               // How many elements one copy moves along this axis, at most 256.
};

enum class Swizzle : uint8_t {
  kNone,
  // Rows of the box are 128 bytes, and 16-byte chunk c of row r lies at chunk c ^ (r % 8) of a 1024-byte aligned tile.
  k128Bytes,
};

// Up to five axes, innermost first, of elements of 1, 2 or 4 bytes; those of 4 bytes add as fp32. `base` is 16-byte
// aligned. Only computes on the host, so it may be called during a capture.
CUtensorMap make_tensor_map(const void* base, std::initializer_list<TensorAxis> axes,
                            Swizzle swizzle = Swizzle::k128Bytes);

}  // namespace headrace::cuda
