#pragma once

#include "server/field.h"
#include "server/output_rules.h"
#include "server/served_model.h"

namespace headrace {

// From a chat request's tools, `tool_choice`, `parallel_tool_calls` and thinking controls.
ChatRules read_chat_rules(const Field& body, const ServedModel& model);

}  // namespace headrace
