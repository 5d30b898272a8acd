// The parts of a reply, and how they are put together whatever the model's format.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace headrace {

// Stands before the spelling of a marker that arrived as its own token. UTF-8 has no such byte, so no text can forge
// it.
inline constexpr char kTokenMark = '\xFF';

// The bytes with which any value other than a string may begin, in JSON or as Python prints it.
inline constexpr std::string_view kAnyLiteral = "{[-0123456789tfnTFN \t\r\n";

// For formats that write values bare: by parameter, the first bytes of the values other than strings that it takes.
using ToolParameters = std::map<std::string, std::string, std::less<>>;
using ToolSet = std::map<std::string, ToolParameters, std::less<>>;

// A stretch of one call.
struct ToolCall {
  size_t index = 0;
  std::string name;  // Only in the call's first stretch.
  std::string arguments;

  bool operator==(const ToolCall&) const = default;
};

// A stretch of a reply. Later stretches only add to it.
struct ReplyText {
  std::string reasoning;
  std::string content;
  std::vector<ToolCall> calls;

  void append(ReplyText later);
  size_t bytes() const;

  bool operator==(const ReplyText&) const = default;
};

// Text may hold token marks, which are left out. Arguments outside a call are dropped.
class ReplyBuilder {
 public:
  // The tools must outlive it.
  explicit ReplyBuilder(const ToolSet& tools) : tools_(&tools) {}

  void add_reasoning(char byte);
  void add_content(std::string_view text);

  // A call without a name is dropped.
  void open_call(std::string_view name);
  void close_call();

  // A call's arguments come either as JSON text, or as parameters with bare values.
  void add_arguments(std::string_view json);
  void add_to_string(std::string_view text);  // Escapes it, for a JSON string that is open.

  // The value is a string, unless it begins with one of `literal_starts` and is JSON, True, False or None.
  void open_parameter(std::string_view key, std::string_view literal_starts);
  void add_to_value(char byte);
  void close_parameter();

  // What the open call's schema says of a parameter. One that it does not declare is a string.
  std::string_view literal_starts(std::string_view key) const;

  bool is_declared(std::string_view name) const { return tools_->contains(name); }
  size_t calls_opened() const { return opened_; }
  bool has_only_whole_calls() const { return opened_ > 0 && closed_ == opened_; }

  // What was added since the last time.
  ReplyText take();

 private:
  enum class Arguments { kNoCall, kNone, kJson, kParameters, kHeldValue, kStringValue };

  void begin_string_value();

  const ToolSet* tools_;
  ReplyText text_;
  size_t opened_ = 0;
  size_t closed_ = 0;
  const ToolParameters* parameters_ = nullptr;
  Arguments arguments_ = Arguments::kNoCall;
  std::string_view literal_starts_;
  std::string held_value_;
};

// The JSON that a bare value spells, with Python's three constants translated; empty if it spells none.
std::string_view as_json_literal(std::string_view value);

}  // namespace headrace
