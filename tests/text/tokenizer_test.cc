// Agreement with the reference tokenizers is tested in e2e/test_tokenizer.py.
#include "text/tokenizer.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <random>

#include "core/error.h"
#include "text/tiny_tokenizer.h"
#include "text/unicode.h"

namespace headrace {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr AddSpecialTokens kPlain = AddSpecialTokens::kNo;

Tokenizer tiny(std::string_view patch = "{}") { return Tokenizer(TinyTokenizerFolder(patch).path()); }

std::string repeated(std::string_view text, int times) {
  std::string result;
  for (int count = 0; count < times; ++count) result += text;
  return result;
}

TEST(Tokenizer, MergesByRankAndThenFromTheLeft) {
  EXPECT_THAT(tiny().encode("aab", kPlain), ElementsAre(kA, kAb));
  EXPECT_THAT(tiny().encode("aaa", kPlain), ElementsAre(kAa, kA));
}

TEST(Tokenizer, AddsItsOwnTokensOnlyWhenAsked) {
  EXPECT_THAT(tiny().encode("b", AddSpecialTokens::kYes), ElementsAre(kStart, kB));
  EXPECT_THAT(tiny().encode("", kPlain), ElementsAre());
}

TEST(Tokenizer, KnowsTheRolesInItsConfig) {
  EXPECT_EQ(tiny().named("bos_token"), kStart);
  EXPECT_EQ(tiny().named("pad_token"), std::nullopt);
}

TEST(Tokenizer, ReadsControlTokensOnlyWhereTrusted) {
  const std::array<size_t, 1> trusted{3};
  EXPECT_THAT(tiny().encode_trusting("<s><s><think><|end|>", trusted, kPlain),
              ElementsAre('<', 's', '>', kStart, kThink, '<', '|', 'e', 'n', 'd', '|', '>'));
}

TEST(Tokenizer, MergesNeverReachAControlToken) {
  const Tokenizer tokenizer =
      tiny(R"({"added_tokens": [{"id": 258, "content": "ab", "special": true, "normalized": true}],
               "post_processor": null, "model": {"ignore_merges": true}})");
  EXPECT_THAT(tokenizer.encode("ab", kPlain), ElementsAre(kAb));
  EXPECT_THAT(tokenizer.encode_trusting("ab", {}, kPlain), ElementsAre(kA, kB));
}

// Passages recur in other company, and the cache is so small that it forgets some.
TEST(Tokenizer, RememberedPassagesChangeNoToken) {
  const std::vector<std::string> parts{repeated("ab", 40), repeated("a", 71), repeated(" é", 30), "a", "<s>",
                                       "<think>"};
  const std::array<size_t, 1> trusted{0};
  for (const char* patch :
       {"{}", R"({"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}})"}) {
    const Tokenizer tokenizer = tiny(patch);
    PassageCache cache(20'000);
    std::mt19937 random(1);
    for (int round = 0; round < 500; ++round) {
      std::string text;
      for (int count = 0; count < 5; ++count) text += parts[random() % parts.size()];
      const PassageMemory memory{&cache, round % 2 == 0 ? "" : "salt"};
      ASSERT_EQ(tokenizer.encode_trusting(text, trusted, kPlain, kAnyTokenCount, {}, memory),
                tokenizer.encode_trusting(text, trusted, kPlain));
    }
  }
}

TEST(Tokenizer, RecallsAPassageOnlyForItsOwnSaltAndWithinTheLimit) {
  const std::string passage = repeated("b", 100);
  PassageCache cache;
  const auto encode = [&](std::string_view salt, size_t most_tokens) {
    return tiny().encode_trusting(passage, {}, kPlain, most_tokens, {}, {&cache, salt});
  };
  cache.remember("planted", passage, std::vector{kA});
  EXPECT_THAT(encode("planted", 100), ElementsAre(kA));
  EXPECT_THROW(encode("", 50), TooManyTokens);
  EXPECT_EQ(encode("", 100), std::vector<Token>(100, kB));
  EXPECT_THROW(encode("", 99), TooManyTokens);
}

// These two would take hours at a quadratic cost.
TEST(Tokenizer, EncodesALongRunOfOneCharacter) {
  EXPECT_EQ(tiny().encode(repeated("a", 400'000), kPlain), std::vector<Token>(200'000, kAa));
}

TEST(Unicode, OrdersALongRunOfCombiningMarks) {
  EXPECT_TRUE(to_nfc("e" + repeated("\u0301\u0316", 200'000)) ==
              "\u00E9" + repeated("\u0316", 200'000) + repeated("\u0301", 199'999));
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8) { EXPECT_THROW(tiny().encode("\xC3(", kPlain), UnencodableText); }

TEST(Tokenizer, StopsPastTheTokensThatAreWanted) {
  for (const std::string& text : {repeated("b", 100), repeated("<s>", 100), repeated("b<think>", 50)}) {
    EXPECT_EQ(tiny().encode(text, kPlain, 100).size(), 100);
    EXPECT_THROW(tiny().encode(text, kPlain, 99), TooManyTokens);
    EXPECT_THROW(tiny().encode(text, AddSpecialTokens::kYes, 100), TooManyTokens);
  }
}

TEST(Tokenizer, NeverMergesAnOversizedPiece) {
  const std::string piece((4 << 20) + 1, 'a');
  EXPECT_THAT([&] { tiny().encode(piece, kPlain); }, ThrowsMessage<UnencodableText>(HasSubstr("4194304")));
  EXPECT_THROW(tiny().encode(piece, kPlain, 1000), TooManyTokens);
  EXPECT_THROW(tiny().encode(repeated("<s>", 11) + "b<s>" + piece, kPlain, 10), TooManyTokens);
}

TEST(Tokenizer, NamesWhatItCannotFollow) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"({"normalizer": {"type": "Lowercase"}})", "Lowercase"},
      {R"({"pre_tokenizer": {"type": "Whitespace"}})", "Whitespace"},
      {R"({"pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "(a"}}})", "(a"},
      {R"({"post_processor": {"type": "BertProcessing"}})", "BertProcessing"},
      {R"({"decoder": {"type": "CTC"}})", "CTC"},
      {R"({"model": {"type": "Unigram"}})", "Unigram"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"merges": ["b b"]}})", "b b"},
      {R"({"model": {"vocab": {"c": -1}}})", "-1"},
      {R"({"model": {"vocab": null}})", "vocab"}};
  for (const auto& entry : cases) {
    EXPECT_THAT([&] { tiny(entry.first); },
                ThrowsMessage<SetupError>(AllOf(HasSubstr("tokenizer.json"), HasSubstr(entry.second))));
  }
}

TEST(Tokenizer, NamesTheBadLineOfARankFile) {
  const TinyTokenizerFolder folder;
  folder.write("tiktoken.model", "IQ== 0\r\nIg== 7\r\n");
  EXPECT_THAT([&] { return Tokenizer(folder.path()); }, ThrowsMessage<SetupError>(HasSubstr("tiktoken.model: line 2")));
}

TEST(Tokenizer, SaysWhatToDoWithoutItsFiles) {
  const TinyTokenizerFolder folder;
  std::filesystem::remove(folder.path() / "tokenizer.json");
  EXPECT_THAT([&] { return Tokenizer(folder.path()); }, ThrowsMessage<SetupError>(HasSubstr("--skip-tokenizer-init")));
}

}  // namespace
}  // namespace headrace
