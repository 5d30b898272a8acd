#include "cli/bench_window.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace headrace {
namespace {

using testing::DoubleEq;
using testing::Optional;

StreamEvent at(double seconds, size_t stream, int tokens, bool is_last = false) {
  return {.stream = stream, .elapsed = std::chrono::duration<double>(seconds), .tokens = tokens, .is_last = is_last};
}

TEST(DecodeWindow, LeavesOutWhatComesBeforeTheLastStreamStarts) {
  DecodeWindow window(2, 2);
  window.record(at(0.0, 0, 1));
  window.record(at(0.1, 0, 2));
  EXPECT_FALSE(window.has_opened());
  for (int step = 0; step <= 2; ++step) {
    EXPECT_FALSE(window.has_closed());
    window.record(at(10 + 0.5 * step, 1, 1 + step));
    window.record(at(10 + 0.5 * step, 0, 3 + step));
  }
  EXPECT_TRUE(window.has_closed());
  EXPECT_THAT(window.tokens_per_second(), Optional(DoubleEq(4)));
  EXPECT_DOUBLE_EQ(window.mean_generated(), 3);
}

TEST(DecodeWindow, LeavesOutWhatComesAfterAStreamEnds) {
  DecodeWindow window(2, 100);
  for (const StreamEvent& event :
       {at(0, 0, 1), at(0, 1, 1), at(1, 0, 2), at(1, 1, 2), at(2, 0, 3, true), at(2, 1, 50)}) {
    window.record(event);
  }
  EXPECT_THAT(window.tokens_per_second(), Optional(DoubleEq(2)));
}

TEST(DecodeWindow, GivesNoCreditForChunksThatWereWaiting) {
  DecodeWindow window(1, 100);
  for (const StreamEvent& event : {at(1, 0, 1), at(1, 0, 2), at(1, 0, 3), at(2, 0, 4)}) window.record(event);
  EXPECT_THAT(window.tokens_per_second(), Optional(DoubleEq(1)));
}

TEST(DecodeWindow, HasNoRateIfTheStreamsNeverOverlap) {
  DecodeWindow window(2, 1);
  for (const StreamEvent& event : {at(0, 0, 1), at(1, 0, 2, true), at(2, 1, 1), at(3, 1, 2)}) window.record(event);
  EXPECT_EQ(window.tokens_per_second(), std::nullopt);
}

}  // namespace
}  // namespace headrace
