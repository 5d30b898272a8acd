#pragma once

#include <chrono>

#include "engine/engine.h"

namespace headrace {

// Logs how the drafts have fared since its last line, if there were any.
class DraftLog {
 public:
  // At most once in ten seconds.
  void update(const DraftStats& stats);
  void flush(const DraftStats& stats);

 private:
  DraftStats logged_;
  std::chrono::steady_clock::time_point logged_at_ = std::chrono::steady_clock::now();
};

}  // namespace headrace
