// Kimi K2.5 and its successors are shown their tools as TypeScript-like declarations.
#pragma once

#include <optional>
#include <string>

#include "core/json.h"

namespace headrace {

// `tools` is a valid list of functions. Returns nothing if one of their schemas has no such form: the model then
// expects all of them as JSON. Throws a RequestError if the text would pass 64 MiB.
std::optional<std::string> typescript_tools(const Json& tools);

}  // namespace headrace
