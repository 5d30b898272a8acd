#include "grammar/value_writer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>
#include <utility>

#include "core/overloaded.h"

namespace headrace {
namespace {

constexpr std::string_view kKeyCharacters = "-.0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ_abcdefghijklmnopqrstuvwxyz";
constexpr size_t kLongestSharedKeyStart = 64;

constexpr const char* kQuote = R"("\"")";
// Without `\/`, which Python reads differently, and without half of a surrogate pair, which is no character.
constexpr const char* kShortEscape = R"("\\" ["\\bfnrt])";
constexpr const char* kLongEscape =
    R"("\\u" ([0-9a-cefA-CEF] [0-9a-fA-F] | [dD] [0-7] | [dD] [89abAB] [0-9a-fA-F] [0-9a-fA-F] "\\u" [dD] [c-fC-F]))"
    " [0-9a-fA-F] [0-9a-fA-F]";

StringForm quoted_form() {
  std::string forbidden = R"("\)";
  for (char control = 0; control < ' '; ++control) forbidden += control;
  return {.end_kind = StringEnd::kQuote, .end = kQuote, .forbidden = forbidden};
}

Expression repeated(const Expression& expression, Count count) {
  return fmt::format("({}){{{},{}}}", expression, count.least, count.most ? std::to_string(*count.most) : "");
}

Count without_first(Count count, size_t taken) {
  return {count.least - std::min(count.least, taken), count.most ? std::optional(*count.most - taken) : std::nullopt};
}

}  // namespace

// Shapes can lead to one another in chains of any length, so the outermost call defines them all in a loop.
Expression ValueWriter::value(ShapeId shape) {
  const auto [entry, is_new] = names_.try_emplace(shape);
  if (is_new) {
    entry->second = ebnf_.new_name();
    undefined_.push_back(shape);
  }
  if (std::exchange(is_defining_, true)) return entry->second;
  while (!undefined_.empty()) {
    const ShapeId next = undefined_.back();
    undefined_.pop_back();
    std::vector<Expression> options;
    for (const Option& option : shapes_[next].options) options.push_back(value(option));
    ebnf_.define(names_[next], either(options));
  }
  is_defining_ = false;
  return entry->second;
}

Expression ValueWriter::value(const Option& option) {
  return std::visit(Overloaded{[this](const ConstantOption& one) { return constant(*one.value); },
                               [this](const NumberOption& number) { return ebnf_.regex(number.pattern); },
                               [this](const StringOption& text) {
                                 return fmt::format("{} {}", kQuote, characters(text, quoted_form()));
                               },
                               [this](const ArrayOption& items) { return list(items); },
                               [this](const ObjectOption& record) { return object(record); }},
                    option);
}

// The space shares a rule with what follows it. Alone in one, it would leave every token that starts with a space to
// be tried for each mask.
Expression ValueWriter::after(char punctuation, const Expression& next) {
  if (style_.gap) return fmt::format(R"("{}" {} {})", punctuation, *style_.gap, next);
  return ebnf_.rule(fmt::format(R"("{0}" {1} | "{0} " {1})", punctuation, ebnf_.rule(next)));
}

Expression ValueWriter::constant(const Json& value) {
  if (style_.is_python && value.is_null()) return literal("None");
  if (style_.is_python && value.is_boolean()) return literal(value == true ? "True" : "False");
  if (!value.is_structured()) return literal(value.dump());
  Expression items;
  for (const auto& [key, item] : value.items()) {
    const Expression one = value.is_array() ? constant(item) : constant(Json(key)) + " " + after(':', constant(item));
    items += items.empty() ? one : " " + after(',', one);
  }
  const std::string_view brackets = value.is_array() ? "[]" : "{}";
  return fmt::format(R"("{}" {} "{}")", brackets[0], items, brackets[1]);
}

// Each state that takes any character costs a walk over the vocabulary to compile. So a string is one loop, after a
// state for each character that it must have, and a meter keeps it from growing too long.
Expression ValueWriter::characters(const StringOption& text, const StringForm& form) {
  if (text.pattern) return fmt::format("{} {}", ebnf_.foreign_regex(*text.pattern, /*within_string=*/true), form.end);
  const auto [least, most] = text.characters;
  if (most == 0) return form.end;

  const auto step_to = [&, most = most](const Expression& next, const std::string& also_forbidden) {
    std::string body = fmt::format("{} {}", character_but(form.forbidden + also_forbidden), next);
    if (form.end_kind == StringEnd::kQuote) body += fmt::format(" | {} {}", kShortEscape, next);
    if (form.end_kind == StringEnd::kQuote && !most) body += fmt::format(" | {} {}", kLongEscape, next);
    if (most) body += " | " + ebnf_.probe({*most, form.end_kind});
    return body;
  };
  Expression rest = form.free_rest;
  if (most || rest.empty()) {
    rest = ebnf_.loop([&](const Expression& self) { return fmt::format("{} | {}", form.end, step_to(self, "")); });
  }
  for (size_t place = std::max<size_t>(least, form.forbidden_first.empty() ? 0 : 1); place > 0; --place) {
    rest = ebnf_.rule(
        step_to(rest, (place == 1 ? form.forbidden_first : "") + (place == least ? form.forbidden_last : "")));
  }
  return least == 0 && !form.forbidden_first.empty() ? fmt::format("({} | {})", form.end, rest) : rest;
}

Expression ValueWriter::list(const ArrayOption& list) {
  std::vector<ShapeId> spelled_out = list.first;
  if (spelled_out.empty() && list.rest) spelled_out.push_back(*list.rest);
  Expression rest = R"("]")";
  if (list.rest) {
    const Count count = without_first(list.items, spelled_out.size());
    if (count.most != 0) rest = ebnf_.rule(repeated(after(',', value(*list.rest)), count) + " " + rest);
  }
  for (size_t index = spelled_out.size(); index-- > 0;) {
    const Expression item = value(spelled_out[index]);
    rest = ebnf_.rule(fmt::format("{} {}{}", index > 0 ? after(',', item) : item, rest,
                                  index >= list.items.least ? R"( | "]")" : ""));
  }
  return R"("[" )" + rest;
}

Expression ValueWriter::object(const ObjectOption& record) {
  const auto pair = [this](const Expression& key, ShapeId shape) { return key + " " + after(':', value(shape)); };
  MemberForm form{.has_commas = true, .end = R"("}")", .declared = [&](const Member& member) {
                    return pair(constant(Json(member.key)), member.value);
                  }};
  if (record.others) {
    const Expression key =
        record.members.empty() ? value(record.others->keys) : fmt::format("{0} {1} {0}", kQuote, other_key(record));
    form.other = pair(key, record.others->values);
  }
  return R"("{" )" + members(record, form);
}

Expression ValueWriter::members(const ObjectOption& record, const MemberForm& form) {
  const auto separated = [&](const Expression& next) { return form.has_commas ? after(',', next) : next; };
  // What may follow from some member on, if one has been written already and if none has.
  Expression later = form.end;
  Expression first = form.end;
  if (form.other) {
    const Count count = record.others->count;
    const Expression other = ebnf_.rule(*form.other);
    later = ebnf_.rule(repeated(separated(other), without_first(count, 1)) + " " + form.end);
    first = ebnf_.rule(fmt::format("{} {}{}", other, later, count.least == 0 ? " | " + form.end : ""));
  }
  std::vector<Member> ordered = record.members;
  if (style_.required_first) std::ranges::stable_partition(ordered, &Member::required);
  for (const Member& member : std::views::reverse(ordered)) {
    const Expression from_here = ebnf_.rule(form.declared(member) + " " + later);
    const auto or_else = [&](const Expression& taken, const Expression& skipped) {
      return member.required ? taken : fmt::format("{} | {}", taken, skipped);
    };
    first = ebnf_.rule(or_else(from_here, first));
    later = ebnf_.rule(or_else(separated(from_here), later));
  }
  return first;
}

Expression ValueWriter::other_key(const ObjectOption& record) {
  std::vector<std::string_view> keys{""};
  for (const Member& member : record.members) keys.emplace_back(member.key);
  return key_besides(keys, 0);
}

Expression ValueWriter::key_besides(const std::vector<std::string_view>& endings, size_t depth) {
  std::map<char, std::vector<std::string_view>> by_first;
  for (const std::string_view ending : endings) {
    if (!ending.empty()) by_first[ending.front()].push_back(ending.substr(1));
  }
  std::vector<Expression> ways;
  std::string departures;
  for (const char character : kKeyCharacters) {
    if (!by_first.contains(character)) {
      departures += character;
    } else if (depth < kLongestSharedKeyStart) {
      ways.push_back(literal({&character, 1}) + " " + key_besides(by_first[character], depth + 1));
    }
  }
  if (!departures.empty())
    ways.push_back(character_in(departures) + " " + ebnf_.rule(character_in(kKeyCharacters) + "*"));
  if (std::ranges::none_of(endings, &std::string_view::empty)) ways.emplace_back(kNothing);
  return ebnf_.rule(either(ways));
}

}  // namespace headrace
