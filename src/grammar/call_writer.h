// The rules for calls in each model's own format, such that a ReplyParser reads valid arguments from whatever they
// allow.
#pragma once

#include <string_view>
#include <vector>

#include "grammar/ebnf.h"
#include "grammar/schema.h"
#include "text/reply_format.h"

namespace headrace {

struct CallRule {
  Expression call;
  ToolParameters parameters;  // How the parser is to read its bare values.
};

// `shapes` are those of the tool's parameters. Throws a GrammarError if the format cannot write such a call.
CallRule write_call(ToolFormat format, std::string_view name, const std::vector<ValueShape>& shapes,
                    Strictness strictness, Ebnf& ebnf);

// One call or, if `parallel`, one or more, with what the format puts around them.
Expression write_calls(ToolFormat format, const Expression& call, bool parallel, Ebnf& ebnf);

// The markers by which the parser knows that calls begin.
std::vector<std::string_view> call_openings(ToolFormat format);

// Content in which the parser finds no call, and none of `excluded` either.
Expression write_content_without_calls(ToolFormat format, std::vector<std::string_view> excluded, Ebnf& ebnf);

}  // namespace headrace
