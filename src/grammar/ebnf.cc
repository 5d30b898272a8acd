#include "grammar/ebnf.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "grammar/grammar_error.h"

namespace headrace {
namespace {

std::string ascii_ranges(std::string_view ascii, bool among) {
  const auto counts = [&](int code) { return code < 0x80 && ascii.contains(static_cast<char>(code)) == among; };
  std::string ranges;
  for (int code = 0; code < 0x80; ++code) {
    if (!counts(code)) continue;
    const int first = code;
    while (counts(code + 1)) ++code;
    ranges += fmt::format(R"(\u{:04x}-\u{:04x})", first, code);
  }
  return ranges;
}

}  // namespace

Expression literal(std::string_view text) {
  std::string escaped;
  for (const char byte : text) {
    if (byte == '"' || byte == '\\') escaped += '\\';
    if (static_cast<unsigned char>(byte) < ' ') {
      escaped += fmt::format(R"(\u{:04x})", static_cast<int>(byte));
    } else {
      escaped += byte;
    }
  }
  return '"' + escaped + '"';
}

Expression either(std::span<const Expression> alternatives) {
  return fmt::format("({})", fmt::join(alternatives, " | "));
}

Expression maybe(const Expression& expression) { return fmt::format("({})?", expression); }

Expression character_in(std::string_view ascii) { return fmt::format("[{}]", ascii_ranges(ascii, true)); }

Expression character_but(std::string_view ascii) {
  return fmt::format(R"([{}\u0080-\uD7FF\uE000-\U0010FFFF])", ascii_ranges(ascii, false));
}

Expression Ebnf::rule(const std::string& body) {
  return loop([&](const Expression& /*self*/) { return body; });
}

Expression Ebnf::loop(const std::function<std::string(const Expression& self)>& body) {
  const auto [entry, is_new] = names_.try_emplace(body("self"));
  if (is_new) {
    entry->second = new_name();
    define(entry->second, body(entry->second));
  }
  return entry->second;
}

Expression Ebnf::new_name() { return fmt::format("r{}", name_count_++); }

void Ebnf::define(std::string_view head, std::string_view body) {
  bytes_ += head.size() + body.size();
  if (bytes_ > kMaxGrammarBytes) {
    throw GrammarError(fmt::format("needs a grammar of more than {} MiB", kMaxGrammarBytes >> 20));
  }
  rules_ += fmt::format("{} ::= {}\n", head, body);
}

Expression Ebnf::markup(std::string_view text) const {
  std::vector<Expression> parts;
  size_t done = 0;
  for (size_t at = text.find('<'); at != text.npos; at = text.find('<', at + 1)) {
    const AddedToken* token = tokenizer_.find_added(text.substr(at, text.find('>', at) + 1 - at));
    if (token == nullptr) continue;
    if (at > done) parts.push_back(literal(text.substr(done, at - done)));
    parts.push_back(fmt::format("Token({})", token->id));
    done = at + token->text.size();
  }
  if (done < text.size() || parts.empty()) parts.push_back(literal(text.substr(done)));
  return fmt::to_string(fmt::join(parts, " "));
}

Expression Ebnf::free_text(std::span<const std::string_view> excluded) {
  std::string list;
  for (const std::string_view text : excluded) list += literal(text) + ",";
  return rule(fmt::format("TagDispatch(excludes=({}))", list));
}

Expression Ebnf::foreign_regex(std::string_view pattern, bool within_string) {
  has_foreign_rules_ = true;
  return regex(pattern, within_string);
}

Expression Ebnf::regex(std::string_view pattern, bool within_string) {
  return rule(fmt::format(R"(Regex({}, json_string={}, flags="u"))", literal(pattern), within_string));
}

Expression Ebnf::probe(StringLimit limit) {
  const auto index = std::ranges::find(limits_, limit) - limits_.begin();
  if (index == std::ssize(limits_)) limits_.push_back(limit);
  // The last probe stays unused, so that the meter knows free text by it.
  if (index == kProbes - 1) throw GrammarError(fmt::format("has over {} different values of `maxLength`", index));
  return fmt::format("Token({})", first_probe(vocabulary_size_) + index);
}

GrammarPart Ebnf::take(std::string_view root) {
  define("root", root);
  names_.clear();
  return {std::exchange(rules_, {})};
}

}  // namespace headrace
