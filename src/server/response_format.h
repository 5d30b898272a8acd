#pragma once

#include <optional>

#include "server/field.h"
#include "server/output_rules.h"

namespace headrace {

// From OpenAI's `response_format`, vLLM's `structured_outputs`, or the older fields that this replaced.
std::optional<ContentRule> read_content_rule(const Field& body);

}  // namespace headrace
