#include "backend/cuda/runtime/tensor_map.h"

#include <fmt/format.h>

#include <array>
#include <stdexcept>

#include "backend/cuda/runtime/check.h"

namespace headrace::cuda {
namespace {

constexpr size_t kMaxAxes = 5;

// Found at run time, so that nothing links against the driver.
auto* find_encoder() {
  constexpr unsigned kFirstVersionWithTensorMaps = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kFirstVersionWithTensorMaps,
                                         cudaEnableDefault, nullptr));
  if (function == nullptr) throw std::runtime_error("The NVIDIA driver is too old: it lacks cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

CUtensorMapDataType type_of_size(int64_t bytes) {
  if (bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  return bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
}

}  // namespace

CUtensorMap make_tensor_map(const void* base, std::initializer_list<TensorAxis> axes, Swizzle swizzle) {
  static auto* const encode = find_encoder();

  std::array<cuuint64_t, kMaxAxes> sizes{};
  std::array<cuuint64_t, kMaxAxes> strides{};
  std::array<cuuint32_t, kMaxAxes> box{};
  constexpr std::array<cuuint32_t, kMaxAxes> kEveryElement{1, 1, 1, 1, 1};
  cuuint32_t rank = 0;
  for (const TensorAxis& axis : axes) {
    sizes.at(rank) = axis.size;
    strides.at(rank) = axis.stride_bytes;
    box.at(rank) = axis.box;
    ++rank;
  }

  CUtensorMap map{};
  const CUresult result =
      encode(&map, type_of_size(axes.begin()->stride_bytes), rank, const_cast<void*>(base), sizes.data(), &strides[1],
             box.data(), kEveryElement.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
             swizzle == Swizzle::kNone ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw std::logic_error(
        fmt::format("The driver refused a tensor map of {} axes, {} by {} in its first two: error {}", rank, sizes[0],
                    sizes[1], static_cast<int>(result)));
  }
  return map;
}

}  // namespace headrace::cuda
