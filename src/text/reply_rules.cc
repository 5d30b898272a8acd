#include "text/reply_rules.h"

#include <boost/algorithm/string/replace.hpp>
#include <string>

#include "text/unicode.h"

namespace headrace {
namespace {

using enum Place;

std::string_view trim(std::string_view text) { return trim_left(trim_right(text)); }

void close_call(ReplyBuilder& reply, std::string_view /*label*/) { reply.close_call(); }
void close_parameter(ReplyBuilder& reply, std::string_view /*label*/) { reply.close_parameter(); }

// <tool_call>\n{"name": "run", "arguments": {"cmd": "make"}}\n</tool_call>
void add_hermes(ReplyFormat& format) {
  format.add({kReasoning, kContent, kBetweenCalls}, "~<tool_call>~{", kJsonCall);
  format.add({kBetweenCalls}, "</tool_call>~", kContent);
}

// <tool_call>\n<function=run>\n<parameter=cmd>\nmake\n</parameter>\n</function>\n</tool_call>
// Values have no escapes, so a closing tag ends one only if the next tag follows.
void add_qwen3_xml(ReplyFormat& format) {
  const auto open_call = [](ReplyBuilder& reply, std::string_view name) { reply.open_call(trim(name)); };
  const auto open_parameter = [](ReplyBuilder& reply, std::string_view key) {
    reply.open_parameter(key, reply.literal_starts(key));
  };
  format.add({kReasoning, kContent, kBetweenCalls}, "~<tool_call>~<function=", kName);
  format.add({kName}, ">", kInCall, open_call);
  format.add({kInCall}, "<parameter=", kKey);
  format.add({kInCall}, "</function>", kBetweenCalls, close_call);
  for (const std::string newline : {"\n", ""}) {
    format.add({kKey}, ">" + newline, kValue, open_parameter);
    format.add({kValue}, newline + "</parameter>~<parameter=", kKey, close_parameter);
    format.add({kValue}, newline + "</parameter>~</function>", kBetweenCalls, close_call);
  }
  format.add({kBetweenCalls}, "<function=", kName);
  format.add({kInCall, kBetweenCalls}, "</tool_call>~", kContent, close_call);
}

// <|tool_call_begin|>functions.run:0<|tool_call_argument_begin|>{"cmd": "make"}<|tool_call_end|>, within a section.
void add_kimi_k2(ReplyFormat& format) {
  const auto open_call = [](ReplyBuilder& reply, std::string_view id) {
    constexpr std::string_view kPrefix = "functions.";
    id = trim(id);
    if (id.starts_with(kPrefix)) id.remove_prefix(kPrefix.size());
    reply.open_call(id.substr(0, id.rfind(':')));
  };
  format.add({kReasoning, kContent}, "<|tool_calls_section_begin|>", kBetweenCalls);
  format.add({kReasoning, kContent}, "<|tool_call_begin|>", kName);
  format.add({kBetweenCalls, kName, kArguments}, "~<|tool_call_begin|>", kName, close_call);
  format.add({kName}, "<|tool_call_argument_begin|>~", kArguments, open_call);
  format.add({kName, kArguments}, "~<|tool_call_end|>", kBetweenCalls, close_call);
  format.add({kBetweenCalls, kName, kArguments}, "~<|tool_calls_section_end|>~", kContent, close_call);
}

std::string k3_attribute(std::string_view tag, const std::string& name) {
  const std::string lead = " " + name + "=\"";
  const size_t found = tag.find(lead);
  if (found == std::string_view::npos) return {};
  tag.remove_prefix(found + lead.size());
  std::string value(tag.substr(0, tag.find('"')));
  boost::replace_all(value, "&quot;", "\"");
  boost::replace_all(value, "&amp;", "&");
  return value;
}

// <|open|>call tool="run" index="1"<|sep|><|open|>argument key="cmd" type="string"<|sep|>make<|close|>argument<|sep|>
void add_kimi_k3(ReplyFormat& format) {
  const auto open_call = [](ReplyBuilder& reply, std::string_view tag) { reply.open_call(k3_attribute(tag, "tool")); };
  const auto open_parameter = [](ReplyBuilder& reply, std::string_view tag) {
    const std::string type = k3_attribute(tag, "type");
    reply.open_parameter(k3_attribute(tag, "key"), type.empty() || type == "string" ? "" : kAnyLiteral);
  };
  format.add({kReasoning, kContent, kBetweenCalls, kInCall}, "<|open|>call", kName, close_call);
  format.add({kName}, "<|sep|>", kInCall, open_call);
  format.add({kInCall, kValue}, "<|open|>argument", kKey);
  format.add({kKey}, "<|sep|>", kValue, open_parameter);
  format.add({kInCall}, R"(<|open|>json type="object"<|sep|>)", kArguments);
  format.add({kInCall}, "<|open|>json<|sep|>", kArguments);
  format.add({kInCall, kValue, kArguments}, "<|close|>call", kBetweenCalls, close_call);
  format.add({kValue, kArguments}, "<|close|>", kInCall, close_parameter);
}

// No marker announces a Llama 4 call, so only the start of the content can be one.
void add_llama4_wrapper(ReplyFormat& format) {
  format.add({kOpening, kContent, kBetweenCalls}, "~<|python_start|>", kOpening);
  format.add({kContent, kBetweenCalls}, "~<|python_end|>", kContent);
  format.add({kBetweenCalls}, "~", kContent);
}

// {"name": "run", "parameters": {"cmd": "make"}}
void add_llama4_json(ReplyFormat& format) {
  format.add({kOpening, kBetweenCalls}, "~{", kJsonCall);
  format.add({kBetweenCalls}, "~;", kBetweenCalls);
  format.add({kBetweenCalls}, "~,", kBetweenCalls);
  add_llama4_wrapper(format);
}

// [run(cmd="make"), status()]
void add_llama4_pythonic(ReplyFormat& format) {
  format.add({kOpening, kBetweenCalls}, "~[~", kPythonCall);
  format.add({kBetweenCalls}, "~]", kBetweenCalls);
  format.add({kBetweenCalls}, "~,~]", kBetweenCalls);
  format.add({kBetweenCalls}, "~,~", kPythonCall);
  add_llama4_wrapper(format);
}

// Any tag ends the channel that is open, and text outside the channels is dropped.
ReasoningTags add_kimi_k3_channels(ReplyFormat& format) {
  constexpr ReasoningTags kTags{"<|open|>think<|sep|>", "<|close|>think<|sep|>"};
  const auto outside_calls = {kReasoning, kContent, kBetweenCalls};
  format.add(outside_calls, kTags.open, kReasoning);
  format.add(outside_calls, "<|open|>response<|sep|>", kContent);
  format.add(outside_calls, "<|close|>message", kEnd);
  for (const char* marker : {"<|open|>", "<|close|>"}) format.add(outside_calls, marker, kBetweenCalls);
  return kTags;
}

// `gap` is for a template that puts white space of its own around the tags.
ReasoningTags add_think_tags(ReplyFormat& format, const std::string& gap) {
  format.add({kStart}, "~<think>" + gap, kReasoning);
  format.add({kReasoning}, gap + "</think>" + gap, kOpening);
  return {"<think>", "</think>"};
}

}  // namespace

void add_call_rules(ToolFormat tools, ReplyFormat& format) {
  switch (tools) {
    case ToolFormat::kHermes:
      return add_hermes(format);
    case ToolFormat::kKimiK2:
      return add_kimi_k2(format);
    case ToolFormat::kKimiK3:
      return add_kimi_k3(format);
    case ToolFormat::kLlama4Json:
      return add_llama4_json(format);
    case ToolFormat::kLlama4Pythonic:
      return add_llama4_pythonic(format);
    case ToolFormat::kQwen3Xml:
      return add_qwen3_xml(format);
  }
}

ReasoningTags add_reasoning_rules(ReasoningFormat reasoning, ReplyFormat& format) {
  if (reasoning == ReasoningFormat::kNone) return {};
  if (reasoning == ReasoningFormat::kKimiK3) return add_kimi_k3_channels(format);
  return add_think_tags(format, reasoning == ReasoningFormat::kQwen3 ? "~" : "");
}

}  // namespace headrace
