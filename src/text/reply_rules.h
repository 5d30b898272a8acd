// The rules of each format.
#pragma once

#include <string_view>

#include "text/reply_format.h"

namespace headrace {

struct ReasoningTags {
  std::string_view open;
  std::string_view close;
};

// The rules for calls go first, because a call may begin before the reasoning is closed.
void add_call_rules(ToolFormat tools, ReplyFormat& format);
ReasoningTags add_reasoning_rules(ReasoningFormat reasoning, ReplyFormat& format);

}  // namespace headrace
