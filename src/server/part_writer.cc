#include "server/part_writer.h"

#include "server/random_id.h"

namespace headrace {

using enum ReplyPart::Kind;

void PartWriter::write_whole(std::span<const ChoiceOutput> choices, const Usage& usage, std::string& out) {
  take(choices.front(), nullptr);
  write_reply(usage, out);
}

void PartWriter::write_chunk(const ChoiceOutput& output, std::string& out) { take(output, &out); }

// A stretch does not tell when a call ends, so prose that follows the first call waits for the end of the reply.
void PartWriter::take(const ChoiceOutput& output, std::string* events) {
  const ReplyText& text = output.text;
  if (!parts_.empty() && parts_.back().kind == kCall) {
    held_.append({.reasoning = text.reasoning, .content = text.content});
  } else {
    add_prose(kReasoning, text.reasoning, events);
    add_prose(kText, text.content, events);
  }
  for (const ToolCall& call : text.calls) {
    if (!call.name.empty()) open(kCall, call.name, events);
    grow(call.arguments, events);
  }
  if (!output.finish) return;

  finish_ = *output.finish;
  reasoning_tokens_ = output.reasoning_tokens;
  if (!parts_.empty() && parts_.back().kind == kCall) close(finish_.calls_tools, events);
  add_prose(kReasoning, held_.reasoning, events);
  add_prose(kText, held_.content, events);
  close(finish_.stopped, events);
}

void PartWriter::add_prose(ReplyPart::Kind kind, std::string_view text, std::string* events) {
  if (text.empty()) return;
  if (parts_.empty() || parts_.back().kind != kind) open(kind, "", events);
  grow(text, events);
}

void PartWriter::open(ReplyPart::Kind kind, std::string_view name, std::string* events) {
  close(true, events);
  parts_.push_back({.kind = kind, .index = parts_.size(), .id = random_id(), .name = std::string(name)});
  if (events != nullptr) write_opening(parts_.back(), *events);
}

void PartWriter::grow(std::string_view growth, std::string* events) {
  parts_.back().text += growth;
  if (events != nullptr && !growth.empty()) write_growth(parts_.back(), growth, *events);
}

void PartWriter::close(bool is_whole, std::string* events) {
  if (parts_.empty() || parts_.back().state != ReplyPart::State::kOpen) return;
  parts_.back().state = is_whole ? ReplyPart::State::kWhole : ReplyPart::State::kCut;
  if (events != nullptr) write_closing(parts_.back(), *events);
}

}  // namespace headrace
