// The constraint that follows a compiled grammar.
#pragma once

#include <xgrammar/compiler.h>

#include <memory>
#include <string>
#include <vector>

#include "core/ids.h"
#include "grammar/compiler.h"
#include "grammar/source.h"
#include "grammar/string_meter.h"

namespace headrace {

struct GrammarVocabulary {
  GrammarVocabulary(const std::vector<std::string>& spellings, const std::vector<Token>& end_tokens)
      : info(spellings, xgrammar::VocabType::RAW, std::nullopt, end_tokens), lengths(spellings) {}

  xgrammar::TokenizerInfo info;
  TokenLengths lengths;
};

// Throws a GrammarError if the grammar allows no first token.
std::shared_ptr<const Grammar> make_grammar(const xgrammar::CompiledGrammar& compiled, const GrammarSource& source,
                                            std::shared_ptr<const GrammarVocabulary> vocabulary);

}  // namespace headrace
