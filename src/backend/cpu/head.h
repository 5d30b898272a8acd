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
        spare_(setup.scratch.add(2 * setup.threads, setup.model.vocabulary_size)) {
    const int members = setup.model.place.layout.tensor;
    if (members == 1) return;
    own_part_ = setup.scratch.add(rows_, matrix->outputs);
    all_parts_ = setup.scratch.add(int64_t{members} * rows_, matrix->outputs);
  }

  const Matrix* matrix() const { return matrix_; }
  int rows() const { return rows_; }  // In a tile.

  // Each row of the result has room for the whole vocabulary, even if the matrix has fewer outputs.
  Rows project(Rows normed, int count, Executor& executor) const {
    const bool is_split = executor.exchange().place().layout.tensor > 1;
    executor.multiply({{matrix_, normed, executor.rows(is_split ? own_part_ : logits_), count}});
    if (is_split) join_parts(count, executor);
    return executor.rows(logits_);
  }

  LogitRow logits(int row, int thread, const Executor& executor) const {
    const Rows spare = executor.rows(spare_);
    return {{executor.rows(logits_)[row], vocabulary_size_}, spare[2 * thread], spare[2 * thread + 1]};
  }

 private:
  void join_parts(int count, Executor& executor) const {
    const Rows parts = executor.rows(all_parts_);
    executor.exchange().gather(Scope::kGroup, executor.rows(own_part_), parts, count);
    const size_t size = matrix_->outputs;
    const size_t end = std::min(vocabulary_size_, size * executor.exchange().place().layout.tensor);
    executor.pool().run(count, [&](int row, int /*thread*/) {
      for (size_t first = 0; first < end; first += size) {
        const int member = static_cast<int>(first / size);
        std::copy_n(parts[member * count + row], std::min(size, end - first), executor.rows(logits_)[row] + first);
      }
    });
  }

  const Matrix* matrix_;
  size_t vocabulary_size_;
  int rows_;
  Buffer logits_, spare_;
  Buffer own_part_, all_parts_;  // Of a head that is split over the group.
};

}  // namespace headrace::cpu
