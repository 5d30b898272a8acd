// Between a GrammarCompiler and its worker, each line is answered by one line.
//
// The first has the vocabulary's `spellings` in hexadecimal, its `end_tokens`, and the `seconds` that a grammar may
// take. Each later one is a GrammarSource, with each part as a notation and a text. Its answer is the compiled grammar
// as XGrammar writes it, or else this mark and a GrammarError's message as a string of JSON.
#pragma once

namespace headrace {

inline constexpr char kRefusalMark = '!';

}  // namespace headrace
