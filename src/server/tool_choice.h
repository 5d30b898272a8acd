#pragma once

#include "server/field.h"
#include "server/served_model.h"
#include "text/reply_builder.h"

namespace headrace {

// The tools that the reply to a chat request may call: none under `tool_choice: "none"`.
// Refuses the settings that only constrained sampling could honour.
ToolSet read_callable_tools(const Field& body, const ServedModel& model);

}  // namespace headrace
