#include "text/detokenizer.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "text/tiny_tokenizer.h"
#include "text/unicode.h"

namespace headrace {
namespace {

using testing::ElementsAre;

class DetokenizerTest : public testing::Test {
 protected:
  static DetokenizerOptions stopping_at(std::vector<std::string> strings) {
    return {.stop = std::make_shared<const StopStrings>(std::move(strings))};
  }

  // What each token releases, and then what finishing does.
  std::vector<std::string> chunks(const std::vector<Token>& tokens, DetokenizerOptions options = {}) const {
    Detokenizer detokenizer(tokenizer, std::move(options));
    std::vector<std::string> result;
    result.reserve(tokens.size() + 1);
    for (const Token token : tokens) result.push_back(detokenizer.push(token));
    result.push_back(detokenizer.finish());
    return result;
  }

  std::string joined(const std::vector<Token>& tokens, DetokenizerOptions options) const {
    std::string text;
    for (const std::string& chunk : chunks(tokens, std::move(options))) {
      EXPECT_TRUE(is_utf8(chunk));
      text += chunk;
    }
    return text;
  }

  Tokenizer tokenizer{TinyTokenizerFolder().path()};
};

TEST_F(DetokenizerTest, HoldsACharacterUntilItIsWhole) {
  EXPECT_THAT(chunks(byte_tokens("€!")), ElementsAre("", "", "€", "!", ""));
}

TEST_F(DetokenizerTest, ReplacesMaximalSubpartsAsTheUnicodeStandardShows) {
  EXPECT_EQ(joined({0x61, 0xF1, 0x80, 0x80, 0xE1, 0x80, 0xC2, 0x62, 0x80, 0x63, 0x80, 0xBF, 0x64, 0xE2, 0x82}, {}),
            "a\uFFFD\uFFFD\uFFFDb\uFFFDc\uFFFD\uFFFDd\uFFFD");
}

TEST_F(DetokenizerTest, SkipsSpecialTokensAndIdsWithoutAToken) {
  const std::vector<Token> tokens{kStart, kA, tokenizer.size(), kThink};
  EXPECT_EQ(detokenize(tokenizer, tokens, true), "a<think>");
  EXPECT_EQ(detokenize(tokenizer, tokens, false), "<s>a<think>");
}

TEST_F(DetokenizerTest, HoldsTextOnlyWhileItCanBecomeAStopString) {
  EXPECT_THAT(chunks(byte_tokens("aaaxa"), stopping_at({"aab", ""})), ElementsAre("", "", "a", "aax", "", "a"));
}

TEST_F(DetokenizerTest, PassesOverAStopStringThatComesTooEarly) {
  Detokenizer detokenizer(tokenizer, stopping_at({"aa"}));
  std::string text = detokenizer.push(kAa, /*may_stop=*/false);
  EXPECT_EQ(detokenizer.stopped_by(), std::nullopt);
  text += detokenizer.push(kB);
  text += detokenizer.push(kAa);
  EXPECT_EQ(text, "aab");
  EXPECT_EQ(detokenizer.stopped_by(), "aa");
}

TEST_F(DetokenizerTest, DropsTheAddedSpaceOnlyAtTheStartOfAText) {
  tokenizer =
      Tokenizer(TinyTokenizerFolder(R"({"decoder": {"type": "Strip", "content": " ", "start": 1, "stop": 0}})").path());
  EXPECT_EQ(joined({kStart, ' ', ' ', kA}, {.starts_text = true}), " a");
  EXPECT_EQ(joined({' ', kA}, {}), " a");
}

// The definition: the text up to the first place where a stop string ends.
std::string cut_at_stop(const std::string& text, const std::vector<std::string>& stops, bool include) {
  for (size_t end = 1; end <= text.size(); ++end) {
    size_t longest = 0;
    for (const std::string& stop : stops) {
      if (text.substr(0, end).ends_with(stop)) longest = std::max(longest, stop.size());
    }
    if (longest > 0) return text.substr(0, include ? end : end - longest);
  }
  return text;
}

TEST_F(DetokenizerTest, StreamsWhatCuttingTheWholeTextGives) {
  const std::vector<Token> alphabet{kA, kB, kAb, kAa, kStart, 0xC3, 0xA9};
  const std::vector<std::string> letters{"a", "a", "b", "é"};
  std::mt19937 random(7);
  for (int round = 0; round < 5000; ++round) {
    std::vector<Token> tokens(random() % 24);
    for (Token& token : tokens) token = alphabet[random() % alphabet.size()];
    std::vector<std::string> stops(1 + random() % 3);
    for (std::string& stop : stops) {
      for (size_t length = 1 + random() % 6; length > 0; --length) stop += letters[random() % letters.size()];
    }
    DetokenizerOptions options = stopping_at(stops);
    options.include_stop_str_in_output = round % 2 == 0;
    ASSERT_EQ(joined(tokens, options),
              cut_at_stop(detokenize(tokenizer, tokens, true), stops, options.include_stop_str_in_output));
  }
}

}  // namespace
}  // namespace headrace
