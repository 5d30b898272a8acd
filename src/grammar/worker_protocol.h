// Between a GrammarCompiler and its worker, each line is answered by one line.
//
// The first has the vocabulary's `spellings` in hexadecimal, its `end_tokens`, and the `seconds` that a grammar may
// take. Each later one is a GrammarSource, with each part as a notation and a text. Its answer is the packed grammar,
// or else kRefusalMark and a GrammarError's message as a string of JSON.
#pragma once

#include <xgrammar/compiler.h>

#include <optional>
#include <string>

namespace headrace {

inline constexpr char kRefusalMark = '!';

// It leaves the grammar unusable.
std::string pack(const xgrammar::CompiledGrammar& compiled);

// Nothing if the line is from another version of XGrammar, or for another vocabulary.
std::optional<xgrammar::CompiledGrammar> unpack(const std::string& line, const xgrammar::TokenizerInfo& vocabulary);

}  // namespace headrace
