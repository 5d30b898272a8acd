#include "engine/suffix_automaton.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>
#include <span>
#include <vector>

namespace headrace {
namespace {

struct Match {
  int length = 0;
  int end = 0;
};

Match search(const std::vector<Token>& text) {
  const int size = static_cast<int>(text.size());
  Match best;
  for (int end = 1; end < size; ++end) {
    int length = 0;
    while (length < end && text[end - 1 - length] == text[size - 1 - length]) ++length;
    if (length > best.length) best = {length, end};
  }
  return best;
}

TEST(SuffixAutomaton, AgreesWithBruteForceAfterEveryToken) {
  for (int seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const int alphabet = std::vector{1, 2, 3, 7, 40}[seed % 5];
    SuffixAutomaton automaton;
    std::vector<Token> text;
    for (size_t source = 0; text.size() < 300; ++source) {
      if (random() % 9 == 0) source = random() % (2 * text.size() + 1);
      text.push_back(source < text.size() ? text[source] : static_cast<Token>(random() % alphabet) << seed % 13);
      automaton.append(text.back());

      const Match match = search(text);
      ASSERT_EQ(automaton.match_length(), match.length) << "seed " << seed;
      if (match.length == 0) continue;
      std::vector<Token> copied = text;
      for (int index = 0; index < Guess::kMaxTokens - 1; ++index) copied.push_back(copied[match.end + index]);
      const Guess guess = automaton.guess();
      ASSERT_EQ(guess.position, std::ssize(text) - 1);
      ASSERT_THAT(guess.tokens, testing::ElementsAreArray(std::span(copied).last(guess.count))) << "seed " << seed;
      ASSERT_EQ(automaton.next(), guess.tokens[1]);
    }
  }
}

// A quadratic step would take hours on either half.
TEST(SuffixAutomaton, TakesAMillionTokensThatAreAllAlikeOrAllDifferent) {
  constexpr int kHalf = 500'000;
  SuffixAutomaton automaton;
  for (int index = 0; index < kHalf; ++index) automaton.append(0);
  EXPECT_EQ(automaton.match_length(), kHalf - 1);
  for (Token token = 1; token <= kHalf; ++token) automaton.append(token);
  automaton.append(1234);
  EXPECT_EQ(automaton.match_length(), 1);
  EXPECT_EQ(automaton.next(), 1235);
}

}  // namespace
}  // namespace headrace
