#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <ctime>
#include <future>
#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

#include "grammar/compiler.h"
#include "grammar/grammar_error.h"
#include "grammar/reply_grammar.h"
#include "grammar/time_guard.h"
#include "text/tiny_tokenizer.h"

namespace headrace {
namespace {

using testing::AllOf;
using testing::AnyOf;
using testing::Contains;
using testing::Each;
using testing::HasSubstr;
using testing::Lt;
using testing::Not;
using testing::ThrowsMessage;
using Mask = std::vector<uint32_t>;

constexpr int kVocabulary = 270;
constexpr size_t kWords = mask_words(kVocabulary);

Mask masks_of(Constraint& constraint, std::span<const Token> drafts = {}) {
  Mask masks(kWords * (1 + drafts.size()));
  constraint.fill_masks(drafts, masks);
  return masks;
}

std::vector<Token> allowed_by(std::span<const uint32_t> mask) {
  std::vector<Token> tokens;
  for (Token token = 0; token < kVocabulary; ++token) {
    if ((mask[token / 32] >> token % 32 & 1) != 0) tokens.push_back(token);
  }
  return tokens;
}

class GrammarTest : public testing::Test {
 protected:
  GrammarSource json(std::string_view schema, ReplyOutline outline = {}) const {
    ReplyGrammar grammar(tokenizer, kVocabulary, {.reasoning = ReasoningFormat::kQwen3});
    grammar.set_json(Json::parse(schema), Strictness::kRefuse, std::nullopt);
    return std::move(grammar).finish(outline);
  }

  static GrammarSource ebnf(const char* rules) { return {.opening = {R"(root ::= "")"}, .alternatives = {{{rules}}}}; }

  TinyTokenizerFolder folder;
  Tokenizer tokenizer{folder.path()};
  GrammarCompiler compiler{tokenizer, kVocabulary, {kEnd}};
};

// This tokenizer has no token for </think>, so the budget has to force its spelling.
TEST_F(GrammarTest, MasksUnderDraftsAreThoseOfSingleSteps) {
  const auto grammar = compiler.compile(json(R"({"items": {"maxLength": 4}, "minItems": 2, "maxItems": 4})",
                                             {.reasoning = ReasoningStart::kOpen, .thinking_budget = 5}));
  std::mt19937 random(1);
  for (int round = 0; round < 50; ++round) {
    std::vector<Token> tokens;
    Mask expected;
    for (const auto stepping = grammar->start(); stepping->restricts(); stepping->advance(tokens.back())) {
      ASSERT_LT(tokens.size(), 200);
      const Mask mask = masks_of(*stepping);
      expected.append_range(mask);
      const std::vector<Token> allowed = allowed_by(mask);
      tokens.push_back(allowed[random() % allowed.size()]);
    }

    const auto drafting = grammar->start();
    for (size_t done = 0; done < tokens.size();) {
      const size_t right = random() % std::min<size_t>(5, tokens.size() - done);
      std::vector<Token> drafts(tokens.begin() + done, tokens.begin() + done + right);
      drafts.insert(drafts.end(), {static_cast<Token>(random() % kVocabulary), kEnd, 'a'});
      const Mask masks = masks_of(*drafting, drafts);
      ASSERT_TRUE(std::equal(masks.begin(), masks.begin() + (right + 1) * kWords, expected.begin() + done * kWords));
      for (size_t step = 0; step <= right; ++step) drafting->advance(tokens[done++]);
    }
    EXPECT_FALSE(drafting->restricts());
  }
}

TEST_F(GrammarTest, NoStringHoldsAMarker) {
  for (const char* schema : {R"({"type": "string"})", R"({"maxLength": 30})", R"({"pattern": "a"})"}) {
    const auto constraint = compiler.compile(json(schema))->start();
    constraint->advance('"');
    EXPECT_EQ(allowed_by(masks_of(*constraint)).back(), kAa) << schema;
  }
}

// XGrammar treats a count above 128 in another way.
TEST_F(GrammarTest, ALongRepetitionStaysWithinItsString) {
  for (const char* pattern : {"^.{130}$", "^[^a]{130,}$", R"(^(\S|\s){130,200}$)", "^(b{2}|[^b]){130}$"}) {
    const auto constraint = compiler.compile(json(Json{{"pattern", pattern}}.dump()))->start();
    constraint->advance('"');
    for (int count = 0; count < 130; ++count) {
      ASSERT_THAT(allowed_by(masks_of(*constraint)), Each(Not(AnyOf('"', '\\', Lt(' '))))) << pattern << count;
      constraint->advance('x');
    }
    EXPECT_THAT(allowed_by(masks_of(*constraint)), Contains('"')) << pattern;
  }
}

// XGrammar works these masks out apart from the others, and does not serialise them.
TEST_F(GrammarTest, ACountedClassTakesTheTokensThatFit) {
  const auto constraint = compiler.compile(ebnf(R"(root ::= [^!]{2,3} "!")"))->start();
  constraint->advance('x');
  EXPECT_THAT(allowed_by(masks_of(*constraint)), AllOf(Contains(kA), Contains(kAa), Not(Contains('!'))));
  constraint->advance('x');
  EXPECT_THAT(allowed_by(masks_of(*constraint)), AllOf(Contains(kA), Not(Contains(kAa)), Contains('!')));
}

// The bounds are those of the Unicode standard's table of well-formed byte sequences.
TEST_F(GrammarTest, AClassTakesOnlyUtf8) {
  for (const char* rules : {"root ::= [^a]", "root ::= [^a]*", "root ::= [^a]{2,200}", R"(root ::= [b-\U0010ffff]+)"}) {
    const auto grammar = compiler.compile(ebnf(rules));
    const auto high_bytes_after = [&](std::vector<Token> bytes) {
      const auto constraint = grammar->start();
      for (const Token byte : bytes) constraint->advance(byte);
      bytes = allowed_by(masks_of(*constraint));
      std::erase_if(bytes, [](Token token) { return token < 0x80 || token > 0xFF; });
      return std::pair(bytes.at(0), bytes.back());
    };
    EXPECT_EQ(high_bytes_after({}), std::pair(0xC2, 0xF4)) << rules;
    EXPECT_EQ(high_bytes_after({0xE0}), std::pair(0xA0, 0xBF)) << rules;
    EXPECT_EQ(high_bytes_after({0xED}), std::pair(0x80, 0x9F)) << rules;
    EXPECT_EQ(high_bytes_after({0xEE}), std::pair(0x80, 0xBF)) << rules;
    EXPECT_EQ(high_bytes_after({0xF0}), std::pair(0x90, 0xBF)) << rules;
    EXPECT_EQ(high_bytes_after({0xF4}), std::pair(0x80, 0x8F)) << rules;
  }
}

TEST_F(GrammarTest, TheEndTokensSpellingCompletesNothing) {
  const auto constraint = compiler.compile(ebnf("root ::= text \">\"\ntext ::= TagDispatch()"))->start();
  EXPECT_THAT(allowed_by(masks_of(*constraint)), Not(Contains(kEnd)));
  constraint->advance('>');
  EXPECT_THAT(allowed_by(masks_of(*constraint)), Contains(kEnd));
}

TEST_F(GrammarTest, TheCacheKeepsWhatWasUsedLastWithinItsBound) {
  const GrammarCompiler small(tokenizer, kVocabulary, {kEnd}, std::chrono::minutes(1), 64 << 10);
  const auto numbered = [&](int number) { return json(Json{{"const", number}}.dump()); };
  const auto first = small.compile(numbered(0));
  for (int number = 1; number < 300; ++number) {
    small.compile(numbered(number));
    ASSERT_EQ(small.find(numbered(0)), first);
  }
  EXPECT_EQ(small.find(numbered(1)), nullptr);
  EXPECT_NE(small.compile(json(R"({"maxLength": 1})")), small.compile(json(R"({"maxLength": 2})")));
}

TEST_F(GrammarTest, AWorkerThatOverrunsIsReplaced) {
  constexpr const char* kEndless = R"(root ::= Regex("(.?){3000}", json_string=true))";
  const GrammarCompiler hasty(tokenizer, kVocabulary, {kEnd}, std::chrono::milliseconds(500));
  EXPECT_THAT([&] { hasty.compile(ebnf(kEndless)); }, ThrowsMessage<GrammarError>(HasSubstr("500 ms")));
  EXPECT_NE(hasty.compile(json(R"({"const": 1})")), nullptr);
}

class SlowConstraint final : public Constraint {
 public:
  explicit SlowConstraint(std::function<void()> work) : work_(std::move(work)) {}

  bool restricts() const override { return true; }
  void fill_masks(std::span<const Token> /*drafts*/, std::span<uint32_t> /*masks*/) override { work_(); }
  void advance(Token /*token*/) override {}

 private:
  std::function<void()> work_;
};

TEST(TimeGuard, SlowMasksUseUpAnOutputsTime) {
  const auto spin = [] {
    for (const std::clock_t start = std::clock(); std::clock() - start < CLOCKS_PER_SEC / 5;) {
    }
  };
  const auto guarded = guard_time(std::make_shared<SlowConstraint>(spin), MaskTime::kGradual);
  masks_of(*guarded);
  EXPECT_THROW(for (int step = 0; step < 3; ++step) masks_of(*guarded), GrammarError);
}

TEST(TimeGuard, AMaskThatDoesNotEndIsLeftBehind) {
  std::promise<void> released;
  const auto wait = [future = released.get_future().share()] { future.wait(); };
  EXPECT_THROW(masks_of(*guard_time(std::make_shared<SlowConstraint>(wait), MaskTime::kUnknown)), GrammarError);
  released.set_value();
}

}  // namespace
}  // namespace headrace
