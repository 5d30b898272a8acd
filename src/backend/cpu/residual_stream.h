#pragma once

#include <vector>

#include "backend/cpu/executor.h"
#include "blocks/model.h"

namespace headrace::cpu {

// What a pass's tokens carry from block to block: the sum of the outputs and, with attention residuals, saved vectors.
class ResidualStream {
 public:
  ResidualStream(const Model& model, int max_tokens, ScratchPlan& scratch);

  // The embedding starts it, and each block adds to it.
  Rows sum(const Executor& executor) const { return executor.rows(sum_); }

  // The input of a block's norm, or for the site after the last block of the final norm. Each site is read once in a
  // pass, in order, because reading may save the sum.
  Rows read(int site, int tokens, Executor& executor) const;

 private:
  struct Site {
    std::vector<float> score;  // Times the norm's weight.
    float epsilon;
    int saved;  // By earlier sites.
    bool saves;
  };

  void mix(const Site& site, int token, const Executor& executor) const;

  size_t width_;
  std::vector<Site> sites_;
  Buffer sum_, mixed_, shares_;
  std::vector<Buffer> saved_;
};

}  // namespace headrace::cpu
