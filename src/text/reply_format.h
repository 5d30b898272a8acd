// How a family of models marks its reasoning and its calls: the table that a ReplyParser follows.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/ids.h"
#include "text/reply_builder.h"
#include "text/tokenizer.h"

namespace headrace {

enum class ToolFormat : uint8_t { kHermes, kKimiK2, kKimiK3, kLlama4Json, kLlama4Pythonic, kQwen3Xml };
enum class ReasoningFormat : uint8_t { kNone, kKimiK2, kKimiK3, kQwen3 };

struct FormatChoice {
  std::optional<ToolFormat> tools;
  std::optional<ReasoningFormat> reasoning;
};

// Fills in what was not `given` from the checkpoint's tokens and template. The result always has `reasoning`.
// Throws a SetupError if the two do not go together.
FormatChoice choose_formats(FormatChoice given, const Tokenizer& tokenizer, std::string_view chat_template);

// Where in a reply the parser is, which decides what becomes of text.
enum class Place : uint8_t {
  kStart,
  kReasoning,
  kOpening,  // Before the content's first byte.
  kContent,
  kBetweenCalls,  // Dropped.
  kName,          // Kept as the label for the next rule's action.
  kInCall,        // Dropped.
  kKey,           // A label too.
  kValue,
  kArguments,   // JSON, passed on as it is.
  kJsonCall,    // A CallReader takes over, and leads to kBetweenCalls, or to kContent if there was no call.
  kPythonCall,  // Likewise.
  kEnd,         // Dropped.
};

// How a prompt leaves the reasoning.
enum class ReasoningStart : uint8_t { kOpen, kMayOpen, kClosed };

// In a pattern, it stands for any white space or none.
inline constexpr char kGap = '~';

struct Rule {
  using Action = void (*)(ReplyBuilder& reply, std::string_view label);

  std::string pattern;
  Place to;
  Action action = nullptr;
};

class ReplyFormat {
 public:
  // Without `tools`, a call is ordinary text. The tokenizer must outlive it.
  ReplyFormat(const Tokenizer& tokenizer, ReasoningFormat reasoning, std::optional<ToolFormat> tools);

  // Of a place's rules, the first that matches is followed. A <marker> for which the tokenizer has a token matches
  // only that token, and never its spelling.
  void add(std::initializer_list<Place> from, std::string_view pattern, Place to, Rule::Action action = nullptr);

  std::span<const Rule> rules(Place place) const { return rules_[static_cast<size_t>(place)]; }

  // The token's spelling after a kTokenMark if it is a marker, and otherwise empty.
  std::string marked(Token token) const;

  // A prompt may leave the reasoning open.
  Place start_after(std::span<const Token> prompt) const;
  ReasoningStart reasoning_after(std::span<const Token> prompt) const;

  // Whether a marker comes before each call.
  bool announces_calls() const { return announces_calls_; }

 private:
  std::string mark_tokens(std::string_view pattern);

  const Tokenizer* tokenizer_;
  std::array<std::vector<Rule>, static_cast<size_t>(Place::kEnd) + 1> rules_;
  std::set<Token> markers_;
  std::set<Token> controls_;
  std::string reasoning_open_;
  std::string reasoning_close_;
  bool model_opens_reasoning_;
  bool announces_calls_;
};

}  // namespace headrace
