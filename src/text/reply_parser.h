// Splits a model's output into reasoning, content and tool calls. It never takes back what it has given, and decides
// nothing by where a step ends, so a whole reply is the joined stream and a cut one is a prefix of it.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/ids.h"
#include "text/call_reader.h"
#include "text/reply_builder.h"
#include "text/reply_format.h"

namespace headrace {

// Follows one sequence, behind its Detokenizer.
class ReplyParser {
 public:
  // The format and the tools must outlive it.
  ReplyParser(const ReplyFormat& format, const ToolSet& tools, Place start)
      : format_(&format), reply_(tools), place_(start) {}

  // `released` is what the detokenizer gave for the token, and `text_length` its length() after that.
  ReplyText push(Token token, std::string_view released, size_t text_length);

  // `released` is the detokenizer's last text. What may have been the start of markup is dropped from a reply that
  // `was_cut` by its length. A call that is still open keeps the arguments that it has so far.
  ReplyText finish(std::string_view released, bool was_cut);

  bool has_only_whole_calls() const { return reply_.has_only_whole_calls(); }

 private:
  // Where a marker's token lies in the text, which the detokenizer may hold back as the start of a stop string.
  struct Marker {
    std::string marked;
    size_t begin;
    size_t end;
  };

  void receive(std::string_view text);
  void run(bool input_ended);
  void follow(const Rule& rule, std::string_view matched);
  void deliver(char byte);
  bool read_call(char byte);
  void leave_call();

  const ReplyFormat* format_;
  ReplyBuilder reply_;
  Place place_;

  std::vector<Marker> markers_;
  size_t text_length_ = 0;
  size_t received_ = 0;
  std::string input_;  // Marked text that may yet match a rule.
  std::string label_;

  std::unique_ptr<CallReader> reader_;
  size_t calls_before_reader_ = 0;
  std::string undecided_;  // What the reader has taken without opening a call.
};

}  // namespace headrace
