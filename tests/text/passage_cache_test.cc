#include "text/passage_cache.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

namespace headrace {
namespace {

TEST(PassageCache, RecallsOnlyUnderTheSameSalt) {
  PassageCache cache;
  cache.remember("a", "bc", std::vector{1, 2});
  std::vector tokens{7};
  EXPECT_FALSE(cache.recall("", "bc", tokens));
  EXPECT_FALSE(cache.recall("ab", "c", tokens));
  EXPECT_TRUE(cache.recall("a", "bc", tokens));
  EXPECT_EQ(tokens, (std::vector{7, 1, 2}));
  cache.clear();
  EXPECT_FALSE(cache.recall("a", "bc", tokens));
}

TEST(PassageCache, KeepsWhatIsInUseAndForgetsTheRest) {
  PassageCache cache(2000);
  std::vector<Token> tokens;
  cache.remember("", "used", std::vector{1});
  cache.remember("", "unused", std::vector{2});
  for (int count = 0; count < 30; ++count) {
    cache.remember("", std::to_string(count), std::vector{3});
    ASSERT_TRUE(cache.recall("", "used", tokens));
  }
  EXPECT_FALSE(cache.recall("", "unused", tokens));
}

TEST(PassageCache, HoldsNoMoreThanItsBytes) {
  PassageCache cache(100'000);
  const auto passage = [](int number) { return std::to_string(number) + std::string(5'000, 'a'); };
  for (int number = 0; number < 100; ++number) cache.remember("", passage(number), std::vector<Token>(1'250));
  std::vector<Token> tokens;
  EXPECT_TRUE(cache.recall("", passage(99), tokens));
  for (int number = 0; number < 90; ++number) EXPECT_FALSE(cache.recall("", passage(number), tokens));
  cache.remember("", "huge", std::vector<Token>(25'000));
  EXPECT_FALSE(cache.recall("", "huge", tokens));
}

}  // namespace
}  // namespace headrace
