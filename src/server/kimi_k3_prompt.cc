#include "server/kimi_k3_prompt.h"

#include <fmt/format.h>

#include <algorithm>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <utility>

#include "core/error.h"
#include "server/limits.h"
#include "text/python_json.h"
#include "text/unicode.h"

namespace headrace {
namespace {

// The model was trained on these exact words.
constexpr std::string_view kToolsNote = "# Tools\nHere are the available tools, described in JSONSchema.\n\n";
constexpr std::string_view kAddedToolsNote =
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\nHere are the specs for the extended tools.\n\n";
constexpr std::string_view kEffortNote =
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\nNow the system is invoked with "
    "`thinking_effort={}`.";
constexpr std::string_view kChoiceNote =
    "The system is invoked with `tool_choice={}`.\nYou MUST {} in the next message.";
constexpr std::string_view kFormatNote =
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting.";
constexpr std::string_view kSchemaNote = "\nThe JSON data must match the following schema:\n";

// Only its own markers become control tokens. Whatever else it is given is text.
class TagWriter {
 public:
  struct Attribute {
    std::string_view key;
    std::optional<std::string_view> value;  // Without one, it is left out.
  };
  using Attributes = std::initializer_list<Attribute>;

  TagWriter(const Tokenizer& tokenizer, size_t most_tokens, PassageMemory memory)
      : tokenizer_(tokenizer), most_tokens_(most_tokens), memory_(memory) {}

  void open(std::string_view tag, Attributes attributes = {}) {
    add(open_);
    text(tag);
    for (const auto& [key, value] : attributes) {
      if (!value) continue;
      text(fmt::format(" {}", key));
      text("=\"");
      text(escaped(*value));
      text("\"");
    }
    add(separator_);
  }

  void close(std::string_view tag) {
    add(close_);
    text(tag);
    add(separator_);
    if (tag == "message") add(end_of_message_);
  }

  void element(std::string_view tag, Attributes attributes, std::span<const std::string_view> segments) {
    open(tag, attributes);
    for (const std::string_view segment : segments) text(segment);
    close(tag);
  }

  void element(std::string_view tag, Attributes attributes, std::string_view segment) {
    element(tag, attributes, std::span(&segment, 1));
  }

  std::vector<Token> take() { return std::move(tokens_); }

 private:
  static std::string escaped(std::string_view value) {
    std::string out;
    for (const char byte : value) {
      if (byte == '&' || byte == '"') {
        out += byte == '&' ? "&amp;" : "&quot;";
      } else {
        out += byte;
      }
    }
    return out;
  }

  Token marker(std::string_view spelling) const { return tokenizer_.encode(spelling, AddSpecialTokens::kNo).at(0); }

  void text(std::string_view segment) {
    const size_t room = most_tokens_ - tokens_.size();
    for (const Token token : tokenizer_.encode_trusting(segment, {}, AddSpecialTokens::kNo, room, {}, memory_)) {
      add(token);
    }
  }

  void add(Token token) {
    if (tokens_.size() == most_tokens_) throw TooManyTokens();
    if (std::cmp_equal(tokens_.size(), kMaxPromptTokens)) {
      throw RequestError("messages", fmt::format("messages takes more than {} tokens", kMaxPromptTokens));
    }
    tokens_.push_back(token);
  }

  const Tokenizer& tokenizer_;
  size_t most_tokens_;
  PassageMemory memory_;
  Token open_ = marker("<|open|>");
  Token close_ = marker("<|close|>");
  Token separator_ = marker("<|sep|>");
  Token end_of_message_ = marker("<|end_of_msg|>");
  std::vector<Token> tokens_;
};

std::string with_json_block(std::string_view introduction, const Json& value) {
  return fmt::format("{}```json\n{}\n```", introduction, python_json(with_sorted_keys(value), JsonSpacing::kCompact));
}

void write_note(TagWriter& out, std::string_view type, std::string_view body) {
  out.element("message", {{"role", "system"}, {"type", type}}, body);
}

// The model knows three levels, although its note lists four.
std::string_view known_effort(std::string_view effort) {
  if (effort == "max" || effort == "xhigh") return "max";
  return effort == "high" || effort == "medium" ? "high" : "low";
}

std::string_view type_of(std::string_view json) {
  if (json.starts_with('"')) return "string";
  if (json.starts_with('{')) return "object";
  if (json.starts_with('[')) return "array";
  if (json == "true" || json == "false") return "boolean";
  return json == "null" ? "null" : "number";
}

std::string unquoted(std::string_view json) { return Json::parse(json).get<std::string>(); }

// `rest` is within a valid JSON object. Takes the next key or value off it, with the punctuation that follows.
std::string_view take_json(std::string_view& rest) {
  size_t end = 0;
  bool quoted = false;
  for (int depth = 0;; ++end) {
    const char byte = rest[end];
    if (byte == '"') quoted = !quoted;
    if (byte == '\\') ++end;
    if (quoted) continue;
    if (depth == 0 && (byte == ':' || byte == ',' || byte == '}')) break;
    if (byte == '{' || byte == '[') ++depth;
    if (byte == '}' || byte == ']') --depth;
  }
  const std::string_view taken = trim_right(trim_left(rest.substr(0, end)));
  rest = rest[end] == '}' ? std::string_view() : rest.substr(end + 1);
  return taken;
}

// Values keep the client's spelling, so that a call which comes back has the tokens that the model gave it.
void write_arguments(TagWriter& out, std::string_view json) {
  if (!trim_left(json).starts_with('{') || !Json::accept(json)) return out.element("json", {{"type", "object"}}, json);
  for (std::string_view rest = trim_left(json.substr(json.find('{') + 1)); !rest.empty() && rest.front() != '}';) {
    const std::string key = unquoted(take_json(rest));
    const std::string_view value = take_json(rest);
    const std::string_view type = type_of(value);
    out.element("argument", {{"key", key}, {"type", type}}, type == "string" ? unquoted(value) : std::string(value));
  }
}

void write_calls(TagWriter& out, std::span<const PastCall> calls) {
  out.open("tools");
  for (size_t index = 0; const PastCall& call : calls) {
    out.open("call", {{"tool", call.name}, {"index", std::to_string(++index)}});
    if (call.arguments.is_text()) {
      write_arguments(out, *call.arguments.text());
    } else if (call.arguments) {
      write_arguments(out, python_json(*call.arguments.json(), JsonSpacing::kAfterSeparators));
    }
    out.close("call");
  }
  out.close("tools");
}

std::optional<std::string_view> name_of(const Message& message) {
  return message.name.empty() ? std::nullopt : std::optional(message.name);
}

void write_assistant(TagWriter& out, const Message& message, bool thinks) {
  out.open("message", {{"role", "assistant"}, {"name", name_of(message)}});
  if (thinks) out.element("think", {}, trim_left(message.reasoning).empty() ? "" : message.reasoning);
  out.element("response", {}, message.parts);
  if (!message.calls.empty()) write_calls(out, message.calls);
  out.close("message");
}

// The model pairs results with calls by their place alone. `count` is of the results since the last assistant message.
void write_results(TagWriter& out, std::span<const Message> run, size_t& count) {
  std::vector<const Message*> results;
  for (const Message& result : run) results.push_back(&result);
  const bool by_id = std::ranges::all_of(run, &Message::answers_by_id);
  if (by_id) std::ranges::stable_sort(results, {}, [](const Message* result) { return result->answers->number; });
  for (const Message* result : results) {
    const std::string_view tool = by_id || result->name.empty() ? result->answers->name : result->name;
    out.element("message", {{"role", "tool"}, {"tool", tool}, {"index", std::to_string(++count)}}, result->parts);
  }
}

void write_added_tools(TagWriter& out, const Message& message) {
  if (!std::ranges::all_of(message.parts, &std::string_view::empty)) {
    message.source["content"].refuse("must be empty in a message that adds tools");
  }
  write_note(out, "tool-declare", with_json_block(kAddedToolsNote, *message.tools.json()));
}

void write_messages(TagWriter& out, std::span<const Message> messages, bool thinks) {
  size_t results = 0;
  for (auto next = messages.begin(); next != messages.end();) {
    const auto first = next++;
    if (first->role == "tool") {
      next = std::find_if(next, messages.end(), [](const Message& message) { return message.role != "tool"; });
      write_results(out, {first, next}, results);
    } else if (first->role == "assistant") {
      results = 0;
      write_assistant(out, *first, thinks);
    } else if (first->tools) {
      write_added_tools(out, *first);
    } else {
      out.element("message", {{"role", first->role == "user" ? "user" : "system"}, {"name", name_of(*first)}},
                  first->parts);
    }
  }
}

void write_tool_choice(TagWriter& out, const Field& choice) {
  if (choice.equals(R"("none")")) {
    write_note(out, "tool-choice", fmt::format(kChoiceNote, "none", "NOT call any tools"));
  } else if (choice.equals(R"("required")") || (choice && !choice.is_text())) {
    write_note(out, "tool-choice", fmt::format(kChoiceNote, "required", "call tools"));
  }
}

void write_response_format(TagWriter& out, const Field& format) {
  const std::string_view type = format["type"].text().value_or("text");
  if (type == "text" || type == "structural_tag") return;
  std::string note = fmt::format(kFormatNote, type);
  if (type == "json_schema") {
    const Field wrapper = format["json_schema"].required();
    note += with_json_block(kSchemaNote, *(wrapper["schema"] ? wrapper["schema"] : wrapper).json());
  } else if (type != "json_object") {
    format["type"].refuse("must be one of text, json_object, json_schema, structural_tag");
  }
  write_note(out, "response-format", note);
}

void check_tool_names(const Field& tools) {
  for (const Field& tool : tools.items(kMaxMessages)) {
    const Field name = tool["function"]["name"];
    if (const char first = name.text()->front(); first >= '0' && first <= '9') {
      name.refuse("must not start with a digit for Kimi K3");
    }
  }
}

}  // namespace

std::vector<Token> kimi_k3_prompt(const Conversation& conversation, const Field& body, const Tokenizer& tokenizer,
                                  size_t most_tokens, PassageMemory memory) {
  if (conversation.continues_final_message) body["continue_final_message"].refuse("is not supported for Kimi K3");
  if (!body["documents"].items(kMaxMessages).empty()) body["documents"].refuse("is not supported for Kimi K3");
  const bool thinks = conversation.thinking.enabled.value_or(true);

  TagWriter out(tokenizer, most_tokens, memory);
  if (conversation.tools) write_note(out, "tool-declare", with_json_block(kToolsNote, *conversation.tools.json()));
  if (thinks) {
    const std::string_view effort = known_effort(conversation.thinking.effort.value_or("max"));
    write_note(out, "thinking-effort", fmt::format(kEffortNote, effort));
  }
  write_messages(out, conversation.messages, thinks);
  write_tool_choice(out, body["tool_choice"]);
  write_response_format(out, body["response_format"]);
  if (conversation.adds_generation_prompt) {
    out.open("message", {{"role", "assistant"}});
    out.open(thinks ? "think" : "response");
  }
  return out.take();
}

void check_as_moonshot_does(const Field& body) {
  check_tool_names(body["tools"]);
  for (const Field& message : body["messages"].items(kMaxMessages)) {
    check_tool_names(message["tools"]);
    if (message["role"].text() == "tool" && message["tool_call_id"].text().value_or("").empty()) {
      message["tool_call_id"].refuse("is required for Kimi K3");
    }
  }
}

}  // namespace headrace
