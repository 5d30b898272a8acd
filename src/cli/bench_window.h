#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "cli/local_client.h"

namespace headrace {

// The time in which all streams are decoding. It opens when the last stream gets its first token, and closes when
// each has had `length` more, or when one ends.
class DecodeWindow {
 public:
  DecodeWindow(size_t streams, int length);

  void record(const StreamEvent& event);

  bool has_opened() const { return started_ == streams_.size(); }
  bool has_closed() const { return filled_ == streams_.size() || one_ended_; }

  // The sum of the streams' rates, each taken between its own first and last chunk in the window, so that the edges
  // cut no step in two. Nothing unless every stream had two such chunks.
  std::optional<double> tokens_per_second() const;

  // How many tokens a stream had generated in the middle of the window, on average.
  double mean_generated() const;

 private:
  struct Stream {
    bool has_started = false;
    bool is_filled = false;
    std::optional<StreamEvent> first;
    StreamEvent last;
  };

  std::vector<Stream> streams_;
  int length_;
  size_t started_ = 0;
  size_t filled_ = 0;
  bool one_ended_ = false;
};

}  // namespace headrace
