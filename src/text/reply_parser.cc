#include "text/reply_parser.h"

#include <algorithm>
#include <utility>

namespace headrace {
namespace {

constexpr std::string_view kSpaces = " \t\r\n";
constexpr size_t kLongestGap = 64;  // Bounds what a pattern holds back, and with that the work for each byte.

struct Match {
  enum Kind { kNo, kUndecided, kYes } kind;
  size_t length = 0;
};

Match match(std::string_view pattern, std::string_view text, bool text_ended) {
  size_t length = 0;
  for (const char wanted : pattern) {
    if (wanted == kGap) {
      const std::string_view window = text.substr(length, kLongestGap);
      length += std::min(window.find_first_not_of(kSpaces), window.size());
      if (length == text.size() && !text_ended) return {Match::kUndecided};
    } else if (length == text.size()) {
      return {Match::kUndecided};
    } else if (text[length++] != wanted) {
      return {Match::kNo};
    }
  }
  return {Match::kYes, length};
}

std::pair<const Rule*, Match> first_match(std::span<const Rule> rules, std::string_view text, bool text_ended) {
  for (const Rule& rule : rules) {
    if (const Match found = match(rule.pattern, text, text_ended); found.kind != Match::kNo) return {&rule, found};
  }
  return {nullptr, {Match::kNo}};
}

}  // namespace

ReplyText ReplyParser::push(Token token, std::string_view released, size_t text_length) {
  const size_t added = text_length - std::exchange(text_length_, text_length);
  if (std::string marked = format_->marked(token); !marked.empty()) {
    const size_t spelled = std::min(added, marked.size() - 1);  // A special token may add no text.
    markers_.push_back({std::move(marked), text_length - spelled, text_length});
  }
  receive(released);
  run(false);
  return reply_.take();
}

ReplyText ReplyParser::finish(std::string_view released, bool was_cut) {
  receive(released);
  run(true);
  const std::string rest = undecided_ + input_;
  const bool is_blank = rest.find_first_not_of(kSpaces) == std::string::npos;
  if (is_blank || (!was_cut && !rest.contains(kTokenMark))) {
    if (reader_) {
      leave_call();
    } else if (place_ <= Place::kContent) {
      for (const char byte : rest) deliver(byte);
    }
  }
  return reply_.take();
}

void ReplyParser::receive(std::string_view text) {
  const auto take_until = [&](size_t offset) {
    const std::string_view taken = text.substr(0, offset - std::min(offset, received_));
    text.remove_prefix(taken.size());
    received_ += taken.size();
    return taken;
  };
  auto marker = markers_.begin();
  for (; marker != markers_.end(); ++marker) {
    input_ += take_until(marker->begin);
    take_until(marker->end);
    if (received_ < marker->end) break;
    input_ += marker->marked;
  }
  markers_.erase(markers_.begin(), marker);
  input_ += take_until(std::string_view::npos);
}

void ReplyParser::run(bool input_ended) {
  std::string_view rest = input_;
  while (!rest.empty()) {
    if (reader_) {
      if (read_call(rest.front())) rest.remove_prefix(1);
      continue;
    }
    const auto [rule, found] = first_match(format_->rules(place_), rest, input_ended);
    if (found.kind == Match::kUndecided) break;
    if (found.kind == Match::kYes) {
      follow(*rule, rest.substr(0, found.length));
      rest.remove_prefix(found.length);
    } else {
      deliver(rest.front());
      rest.remove_prefix(1);
    }
  }
  input_.erase(0, input_.size() - rest.size());
}

void ReplyParser::follow(const Rule& rule, std::string_view matched) {
  if (rule.action != nullptr) rule.action(reply_, label_);
  label_.clear();
  place_ = rule.to;
  if (place_ != Place::kJsonCall && place_ != Place::kPythonCall) return;
  calls_before_reader_ = reply_.calls_opened();
  const bool announced = format_->announces_calls() || calls_before_reader_ > 0;
  reader_ = place_ == Place::kJsonCall ? read_json_call(announced) : read_python_call(announced);
  undecided_ = matched;
}

void ReplyParser::deliver(char byte) {
  switch (place_) {
    case Place::kReasoning:
      return reply_.add_reasoning(byte);
    case Place::kStart:
    case Place::kOpening:
    case Place::kContent:
      return reply_.add_content({&byte, 1});
    case Place::kName:
    case Place::kKey:
      if (byte != kTokenMark) label_ += byte;
      return;
    case Place::kValue:
      return reply_.add_to_value(byte);
    case Place::kArguments:
      return reply_.add_arguments({&byte, 1});
    default:
      return;
  }
}

// Returns whether the byte was taken.
bool ReplyParser::read_call(char byte) {
  const CallReader::Step step = reader_->take(byte, reply_);
  const bool taken = step != CallReader::Step::kLeft;
  if (taken && reply_.calls_opened() == calls_before_reader_) undecided_ += byte;
  if (step != CallReader::Step::kTaken) leave_call();
  return taken;
}

void ReplyParser::leave_call() {
  const bool was_call = reply_.calls_opened() > calls_before_reader_;
  if (!was_call) reply_.add_content(undecided_);
  place_ = was_call ? Place::kBetweenCalls : Place::kContent;
  undecided_.clear();
  reader_.reset();
}

}  // namespace headrace
