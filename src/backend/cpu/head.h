#pragma once

#include <algorithm>

#include "backend/cpu/layers/layer.h"
#include "backend/cpu/sampler.h"

namespace headrace::cpu {

// Turns normed streams into logits, a tile of them at a time, and has each thread's scratch for sampling from them.
class Head {
 public:
  static constexpr int kMaxRows = 96;

  Head(const Matrix* matrix, LayerSetup& setup)
      : matrix_(matrix),
        vocabulary_size_(setup.model.vocabulary_size),
        rows_(std::min(kMaxRows, setup.max_tokens)),
        logits_(setup.scratch.add(rows_, setup.model.vocabulary_size)),
        spare_(setup.scratch.add(2 * setup.threads, setup.model.vocabulary_size)) {}

  const Matrix* matrix() const { return matrix_; }
  int rows() const { return rows_; }  // In a tile.

  // Each row of the result has room for the whole vocabulary, even if the matrix has fewer outputs.
  Rows project(Rows normed, int count, Executor& executor) const {
    executor.multiply({{matrix_, normed, executor.rows(logits_), count}});
    return executor.rows(logits_);
  }

  LogitRow logits(int row, int thread, const Executor& executor) const {
    const Rows spare = executor.rows(spare_);
    return {{executor.rows(logits_)[row], vocabulary_size_}, spare[2 * thread], spare[2 * thread + 1]};
  }

 private:
  const Matrix* matrix_;
  size_t vocabulary_size_;
  int rows_;
  Buffer logits_, spare_;
};

}  // namespace headrace::cpu
