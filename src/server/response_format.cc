#include "server/response_format.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>
#include <vector>

namespace headrace {
namespace {

using enum ContentRule::Kind;

struct Spelling {
  ContentRule::Kind kind;
  std::string_view member;  // Of `structured_outputs`.
  std::string_view older;   // Of the body.
};

constexpr std::array kSpellings{
    Spelling{kJsonSchema, "json", "guided_json"},
    Spelling{kRegex, "regex", "guided_regex"},
    Spelling{kChoice, "choice", "guided_choice"},
    Spelling{kGrammar, "grammar", "guided_grammar"},
    Spelling{kStructuralTag, "structural_tag", "structural_tag"},
};

// The second and third ask for what always holds.
constexpr std::array<std::string_view, 5> kOtherMembers{
    "json_object", "disable_additional_properties", "disable_fallback", "disable_any_whitespace", "whitespace_pattern"};

void add_response_format(const Field& format, std::vector<ContentRule>& rules) {
  if (!format) return;
  const std::string_view type = *format["type"].required().text();
  if (type == "json_object") {
    rules.push_back({kJsonObject, format});
  } else if (type == "json_schema") {
    const Field wrapper = format["json_schema"].required();
    wrapper["name"].required().text();
    rules.push_back({kJsonSchema, wrapper["schema"].required(),
                     wrapper["strict"].flag(true) ? Strictness::kRefuse : Strictness::kPassOver});
  } else if (type == "structural_tag") {
    rules.push_back({kStructuralTag, format});
  } else if (type != "text") {
    format["type"].refuse("must be one of text, json_object, json_schema, structural_tag");
  }
}

void refuse_unknown_members(const Field& structured) {
  constexpr size_t kMostMembers = 64;
  for (const auto& [key, member] : structured.members(kMostMembers)) {
    const bool is_known =
        std::ranges::count(kSpellings, key, &Spelling::member) + std::ranges::count(kOtherMembers, key) > 0;
    if (member && !is_known) member.refuse("is not supported");
  }
}

void read_gap(const Field& body, std::vector<ContentRule>& rules) {
  const Field structured = body["structured_outputs"];
  const Field pattern =
      structured["whitespace_pattern"] ? structured["whitespace_pattern"] : body["guided_whitespace_pattern"];
  const bool is_json = !rules.empty() && (rules.front().kind == kJsonObject || rules.front().kind == kJsonSchema);
  if (pattern && !is_json) pattern.refuse("is only for JSON");
  if (is_json) rules.front().gap = structured["disable_any_whitespace"].flag(false) && !pattern ? "" : pattern.text();
}

}  // namespace

std::optional<ContentRule> read_content_rule(const Field& body) {
  const Field structured = body["structured_outputs"];
  refuse_unknown_members(structured);
  std::vector<ContentRule> rules;
  add_response_format(body["response_format"], rules);
  if (structured["json_object"].flag(false)) rules.push_back({kJsonObject, structured["json_object"]});
  for (const auto& [kind, member, older] : kSpellings) {
    for (const Field& field : {structured[member], body[older]}) {
      if (field) rules.push_back({kind, field});
    }
  }
  if (rules.size() > 1) rules[1].value.refuse("cannot be given together with " + rules[0].value.path());
  read_gap(body, rules);
  return rules.empty() ? std::nullopt : std::optional(std::move(rules.front()));
}

}  // namespace headrace
