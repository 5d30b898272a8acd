// What a request demands of the output's form, in the same terms for every dialect. It points into the request's JSON.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "grammar/source.h"
#include "server/field.h"
#include "server/served_model.h"

namespace headrace {

struct ContentRule {
  enum class Kind : uint8_t { kJsonObject, kJsonSchema, kRegex, kChoice, kGrammar, kStructuralTag };

  Kind kind;
  Field value;  // A schema or a structural tag may be JSON in a string.
  Strictness strictness = Strictness::kRefuse;
  std::optional<std::string_view> gap;  // See ReplyGrammar::set_json.
};

struct CallableTool {
  Field source;
  std::string_view name;
  Field parameters;
  bool strict = false;
};

// For a reply that is split into reasoning, content and calls.
struct ChatRules {
  Field source;                     // What to name if the rules as a whole cannot be enforced.
  std::vector<CallableTool> tools;  // Only those that this reply may call.
  bool must_call = false;
  bool parallel = true;
  std::optional<int> thinking_budget;
  bool include_reasoning = true;
};

struct OutputRules {
  std::optional<ContentRule> content;
  std::optional<ChatRules> chat;
};

struct Request;

// Sets how the request's output is parsed, and its grammar if it needs one. No choice has more than `max_tokens`.
void apply_output_rules(const OutputRules& rules, int max_tokens, const ServedModel& model, Request& request);

}  // namespace headrace
