#include "text/reply_format.h"

#include <algorithm>

#include "core/error.h"
#include "text/reply_rules.h"

namespace headrace {
namespace {

std::optional<ToolFormat> detect_tool_format(const Tokenizer& tokenizer, std::string_view chat_template) {
  const auto has = [&](std::string_view spelling) { return tokenizer.find_added(spelling) != nullptr; };
  if (has("<|open|>") && has("<|close|>") && has("<|sep|>")) return ToolFormat::kKimiK3;
  if (chat_template.contains("<|tool_call_argument_begin|>")) return ToolFormat::kKimiK2;
  if (chat_template.contains("<tool_call>")) {
    if (chat_template.contains("<parameter=")) return ToolFormat::kQwen3Xml;
    if (chat_template.contains(R"("name")") || chat_template.contains(R"(\"name\")")) return ToolFormat::kHermes;
  }
  if (has("<|python_start|>") && has("<|header_start|>")) {
    return chat_template.contains(R"({"name":)") && !chat_template.contains("[func_name") ? ToolFormat::kLlama4Json
                                                                                          : ToolFormat::kLlama4Pythonic;
  }
  return std::nullopt;
}

ReasoningFormat detect_reasoning_format(std::optional<ToolFormat> tools, std::string_view chat_template) {
  if (tools == ToolFormat::kKimiK3) return ReasoningFormat::kKimiK3;
  if (!chat_template.contains("<think>")) return ReasoningFormat::kNone;
  return tools == ToolFormat::kKimiK2 ? ReasoningFormat::kKimiK2 : ReasoningFormat::kQwen3;
}

}  // namespace

FormatChoice choose_formats(FormatChoice given, const Tokenizer& tokenizer, std::string_view chat_template) {
  if (!given.tools) {
    given.tools = given.reasoning == ReasoningFormat::kKimiK3 ? ToolFormat::kKimiK3
                                                              : detect_tool_format(tokenizer, chat_template);
  }
  if (!given.reasoning) given.reasoning = detect_reasoning_format(given.tools, chat_template);
  if ((given.tools == ToolFormat::kKimiK3) != (given.reasoning == ReasoningFormat::kKimiK3)) {
    throw SetupError("kimi_k3 is one format, so it must be both the --tool-call-parser and the --reasoning-parser");
  }
  return given;
}

ReplyFormat::ReplyFormat(const Tokenizer& tokenizer, ReasoningFormat reasoning, std::optional<ToolFormat> tools)
    : tokenizer_(&tokenizer),
      model_opens_reasoning_(reasoning != ReasoningFormat::kKimiK3),
      announces_calls_(tools != ToolFormat::kLlama4Json && tools != ToolFormat::kLlama4Pythonic) {
  for (const AddedToken& token : tokenizer.added_tokens()) {
    if (token.is_control()) controls_.insert(token.id);
  }
  if (tools) add_call_rules(*tools, *this);
  const ReasoningTags tags = add_reasoning_rules(reasoning, *this);
  reasoning_open_ = mark_tokens(tags.open);
  reasoning_close_ = mark_tokens(tags.close);
  add({Place::kStart}, "", Place::kOpening);
  add({Place::kOpening}, "", Place::kContent);
}

void ReplyFormat::add(std::initializer_list<Place> from, std::string_view pattern, Place to, Rule::Action action) {
  const Rule rule{mark_tokens(pattern), to, action};
  for (const Place place : from) rules_[static_cast<size_t>(place)].push_back(rule);
}

std::string ReplyFormat::mark_tokens(std::string_view pattern) {
  std::string result;
  for (; !pattern.empty(); pattern.remove_prefix(1)) {
    const std::string_view tag = pattern.substr(0, pattern.find('>') + 1);
    if (const AddedToken* token = tag.starts_with('<') ? tokenizer_->find_added(tag) : nullptr) {
      markers_.insert(token->id);
      result += kTokenMark;
    }
    result += pattern.front();
  }
  return result;
}

std::string ReplyFormat::marked(Token token) const {
  return markers_.contains(token) ? kTokenMark + std::string(tokenizer_->bytes(token)) : std::string();
}

Place ReplyFormat::start_after(std::span<const Token> prompt) const {
  return reasoning_after(prompt) == ReasoningStart::kOpen ? Place::kReasoning : Place::kStart;
}

ReasoningStart ReplyFormat::reasoning_after(std::span<const Token> prompt) const {
  if (reasoning_open_.empty()) return ReasoningStart::kClosed;
  // Only the last turn counts, which begins after a control token that is not one of ours.
  const auto bounds_turn = [&](Token token) { return controls_.contains(token) && !markers_.contains(token); };
  std::string turn;
  for (const Token token : std::span(std::find_if(prompt.rbegin(), prompt.rend(), bounds_turn).base(), prompt.end())) {
    if (markers_.contains(token)) turn += kTokenMark;
    turn += tokenizer_->bytes(token);
  }
  const size_t opened = turn.rfind(reasoning_open_);
  if (opened == std::string::npos) return model_opens_reasoning_ ? ReasoningStart::kMayOpen : ReasoningStart::kClosed;
  return turn.find(reasoning_close_, opened) == std::string::npos ? ReasoningStart::kOpen : ReasoningStart::kClosed;
}

}  // namespace headrace
