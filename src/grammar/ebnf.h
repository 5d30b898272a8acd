// Writes grammars in XGrammar's EBNF. An expression is a string that can stand in a sequence as it is.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/ids.h"
#include "grammar/source.h"
#include "text/tokenizer.h"

namespace headrace {

using Expression = std::string;

inline constexpr const char* kNothing = R"("")";
inline constexpr size_t kMaxGrammarBytes = size_t{4} << 20;

Expression literal(std::string_view text);
Expression either(std::span<const Expression> alternatives);
Expression maybe(const Expression& expression);

// One character that is among, or is not among, some of ASCII's. No marker's token is a character.
Expression character_in(std::string_view ascii);
Expression character_but(std::string_view ascii);

// Any function may throw a GrammarError.
class Ebnf {
 public:
  // The tokenizer must outlive it.
  Ebnf(const Tokenizer& tokenizer, int vocabulary_size) : tokenizer_(tokenizer), vocabulary_size_(vocabulary_size) {}

  // Gives an expression a name, so that its states exist only once however often it is used.
  Expression rule(const std::string& body);

  // Likewise, for a body that refers to its own rule.
  Expression loop(const std::function<std::string(const Expression& self)>& body);

  // For rules that refer to each other, or that have options, which follow the name in `head`.
  Expression new_name();
  void define(std::string_view head, std::string_view body);

  // Like literal(), but a <marker> for which the tokenizer has a token is that token.
  Expression markup(std::string_view text) const;

  // Any tokens, so long as they spell none of `excluded`.
  Expression free_text(std::span<const std::string_view> excluded);

  // `pattern` is the client's. Within a string it matches no quote, backslash or control character.
  Expression foreign_regex(std::string_view pattern, bool within_string);
  Expression regex(std::string_view pattern, bool within_string = false);

  Expression probe(StringLimit limit);

  // The rules so far as one grammar, after which it starts afresh.
  GrammarPart take(std::string_view root);

  const std::vector<StringLimit>& limits() const { return limits_; }
  bool has_foreign_rules() const { return has_foreign_rules_; }

 private:
  const Tokenizer& tokenizer_;
  int vocabulary_size_;
  std::string rules_;
  std::map<std::string, Expression> names_;  // By body.
  size_t name_count_ = 0;
  size_t bytes_ = 0;
  std::vector<StringLimit> limits_;
  bool has_foreign_rules_ = false;
};

}  // namespace headrace
