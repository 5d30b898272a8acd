#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/runtime/views.h"

namespace headrace::cuda {

// Gives weights their places in one block of device memory, and then fills them. Without memory it only measures.
class WeightStore {
 public:
  using Parts = std::vector<const Weight*>;

  explicit WeightStore(void* memory = nullptr) : memory_(memory), carver_(memory) {}

  // Stacks `parts`, which have one format and width, as `groups` matrices of equally many parts each.
  // Throws a SetupError if the kernels cannot take them.
  Matrix matrix(const Parts& parts, int groups = 1);

  // The parts' values in fp32, one part after another.
  const float* floats(const Parts& parts);
  const float* floats(std::span<const float> values) { return copy(values); }

  template <typename T>
  const T* copy(std::span<const T> values) {
    return reinterpret_cast<const T*>(copy_bytes(std::as_bytes(values)));
  }

  size_t bytes() const { return carver_.bytes(); }

  // Streams all that was placed from the checkpoint to the device, in slabs, converting each as it arrives.
  void load(const std::function<void(int64_t done, int64_t total)>& on_progress) const;

 private:
  // Some rows of a weight, few enough for the staging buffers.
  struct Slab {
    const Weight* weight;
    int first_row;
    int rows;
    std::byte* data;
    std::byte* scales;

    int64_t size() const { return int64_t{rows} * weight->cols; }
  };

  struct Copy {
    std::vector<std::byte> bytes;
    std::byte* data;
  };

  class Uploader;

  void add_slabs(const Weight& weight, std::byte* data, std::byte* scales);
  const std::byte* copy_bytes(std::span<const std::byte> bytes);

  void* memory_;
  Carver carver_;
  std::vector<Slab> slabs_;
  std::vector<Copy> copies_;
};

// The rows that a part takes in a stacked matrix.
inline int padded_rows(const Weight& weight) { return round_up(weight.rows, kScaleBlock); }

}  // namespace headrace::cuda
