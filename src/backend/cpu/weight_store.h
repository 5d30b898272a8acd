#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "backend/cpu/kernels/matmul.h"
#include "backend/cpu/region.h"
#include "backend/cpu/thread_pool.h"

namespace headrace::cpu {

// The part of a weight that becomes a matrix.
struct Slice {
  int first_row = 0;
  int rows = 0;
  bool transposed = false;
};

// Owns the packed matrices. They are all declared before any is read, so that their size can be refused at once.
class WeightStore {
 public:
  explicit WeightStore(DType activations) : activations_(activations) {}

  // The matrix has values only after `load`, which `weight` must live to see.
  const Matrix* add(const Weight& weight) { return add(weight, {.rows = weight.rows}); }
  const Matrix* add(const Weight& weight, Slice slice);

  int64_t bytes() const { return bytes_; }

  // With `from_mapped_files`, each weight's part of its file leaves the resident set once it has been packed.
  void load(ThreadPool& pool, bool from_mapped_files, const std::function<void(int64_t, int64_t)>& on_progress);

 private:
  struct Entry {
    const Weight* weight;
    Slice slice;
    Matrix matrix;
  };

  DType activations_;
  std::deque<Entry> entries_;
  int64_t bytes_ = 0;
  Region region_;
};

// Reads a small weight whole.
std::vector<float> read_vector(const Weight& weight);

// Reads one row, rounded to fp32 or BF16 as the weight's format says.
void read_row(const Weight& weight, int row, float* out);
void read_row(const Matrix& matrix, int row, float* out);

}  // namespace headrace::cpu
