// For the dialects whose reply is a list of parts, of which a stream opens, fills and closes one at a time.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/reply_writer.h"

namespace headrace {

struct ReplyPart {
  enum class Kind : uint8_t { kReasoning, kText, kCall };
  enum class State : uint8_t { kOpen, kWhole, kCut };

  Kind kind = Kind::kText;
  size_t index = 0;
  std::string id;
  std::string name;  // Of the tool that is called.
  std::string text;  // Or a call's arguments.
  State state = State::kOpen;
};

// Writes a reply that has one choice.
class PartWriter : public ReplyWriter {
 public:
  void write_whole(std::span<const ChoiceOutput> choices, const Usage& usage, std::string& out) final;
  void write_chunk(const ChoiceOutput& output, std::string& out) final;

 protected:
  std::span<const ReplyPart> parts() const { return parts_; }
  const Finish& finish() const { return finish_; }
  int64_t reasoning_tokens() const { return reasoning_tokens_; }

 private:
  virtual void write_reply(const Usage& usage, std::string& out) const = 0;
  virtual void write_opening(const ReplyPart& part, std::string& out) = 0;
  virtual void write_growth(const ReplyPart& part, std::string_view growth, std::string& out) = 0;
  virtual void write_closing(const ReplyPart& part, std::string& out) = 0;

  // `events` is null for a whole reply.
  void take(const ChoiceOutput& output, std::string* events);
  void add_prose(ReplyPart::Kind kind, std::string_view text, std::string* events);
  void open(ReplyPart::Kind kind, std::string_view name, std::string* events);
  void grow(std::string_view growth, std::string* events);
  void close(bool is_whole, std::string* events);

  std::vector<ReplyPart> parts_;
  ReplyText held_;
  Finish finish_;
  int64_t reasoning_tokens_ = 0;
};

}  // namespace headrace
