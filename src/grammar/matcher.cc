#include "grammar/matcher.h"

#include <xgrammar/matcher.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "core/constraint.h"
#include "grammar/grammar_error.h"
#include "grammar/time_guard.h"

namespace headrace {
namespace {

struct CompiledRules {
  xgrammar::CompiledGrammar grammar;
  std::vector<StringLimit> limits;
  std::shared_ptr<const GrammarVocabulary> vocabulary;
};

bool allows(std::span<const uint32_t> mask, Token token) { return (mask[token / 32] >> token % 32 & 1) != 0; }

class Matcher final : public Constraint {
 public:
  explicit Matcher(std::shared_ptr<const CompiledRules> rules)
      : rules_(std::move(rules)),
        info_(rules_->vocabulary->info),
        matcher_(rules_->grammar),
        meter_(rules_->vocabulary->lengths, rules_->limits),
        wide_mask_(mask_words(info_.GetVocabSize())) {}

  bool restricts() const override { return !matcher_.IsTerminated(); }

  void fill_masks(std::span<const Token> drafts, std::span<uint32_t> masks) override {
    const size_t words = wide_mask_.size() - mask_words(kProbes);
    fill(masks.first(words));
    const StringMeter meter = meter_;
    int taken = 0;
    for (const Token draft : drafts) {
      if (!allows(wide_mask_, draft) || std::ranges::contains(info_.GetStopTokenIds(), draft)) break;
      advance(draft);
      ++taken;
      masks = masks.subspan(words);
      fill(masks.first(words));
    }
    std::ranges::fill(masks.subspan(words), ~uint32_t{0});
    if (taken == 0) return;
    matcher_.Rollback(taken);
    meter_ = meter;
    has_asked_ = false;
  }

  void advance(Token token) override {
    if (matcher_.IsTerminated()) return;
    if (!has_asked_) ask_matcher();
    if (!matcher_.AcceptToken(token)) throw std::runtime_error("a token was drawn that the grammar forbids");
    meter_.advance(info_.GetDecodedVocab()[token]);
    has_asked_ = false;
  }

 private:
  void ask_matcher() {
    auto words = static_cast<int64_t>(wide_mask_.size());
    DLTensor tensor{.data = wide_mask_.data(),
                    .device = {kDLCPU, 0},
                    .ndim = 1,
                    .dtype = xgrammar::GetBitmaskDLType(),
                    .shape = &words};
    matcher_.FillNextTokenBitmask(&tensor);
    meter_.read_probes(std::span(wide_mask_).last(mask_words(kProbes)));
    has_asked_ = true;
  }

  // The engine's masks may be memory that is slow to read, so the work is done in our own.
  void fill(std::span<uint32_t> mask) {
    ask_matcher();
    const std::span<uint32_t> own = std::span(wide_mask_).first(mask.size());
    meter_.forbid_too_long(own);
    if (std::ranges::all_of(own, [](uint32_t word) { return word == 0; })) throw GrammarError("allows no token");
    std::ranges::copy(own, mask.begin());
  }

  std::shared_ptr<const CompiledRules> rules_;
  const xgrammar::TokenizerInfo& info_;
  xgrammar::GrammarMatcher matcher_;
  StringMeter meter_;
  bool has_asked_ = false;           // The meter, and a thinking budget, need the mask of each token that is taken.
  std::vector<uint32_t> wide_mask_;  // With the probes.
};

class MatcherGrammar final : public Grammar {
 public:
  MatcherGrammar(CompiledRules rules, MaskTime mask_time)
      : rules_(std::make_shared<const CompiledRules>(std::move(rules))), mask_time_(mask_time) {}

  std::shared_ptr<Constraint> start() const override {
    return guard_time(std::make_shared<Matcher>(rules_), mask_time_);
  }

 private:
  std::shared_ptr<const CompiledRules> rules_;
  MaskTime mask_time_;
};

}  // namespace

std::shared_ptr<const Grammar> make_grammar(const xgrammar::CompiledGrammar& compiled, const GrammarSource& source,
                                            std::shared_ptr<const GrammarVocabulary> vocabulary) {
  std::vector<uint32_t> first_mask(mask_words(vocabulary->info.GetVocabSize() - kProbes));
  auto grammar =
      std::make_shared<const MatcherGrammar>(CompiledRules{compiled, source.limits, std::move(vocabulary)},
                                             source.has_foreign_rules ? MaskTime::kUnknown : MaskTime::kGradual);
  grammar->start()->fill_masks({}, first_mask);
  return grammar;
}

}  // namespace headrace
