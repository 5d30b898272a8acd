#pragma once

#include <vector>

#include "core/ids.h"
#include "server/field.h"
#include "server/served_model.h"

namespace headrace {

// The prompt for a body's `messages`, `tools` and template settings. It waits for the template's worker.
//
// The template sees each message as it was sent, except that null members are left out, `content` is always a string
// (text parts are joined by newlines), and the `arguments` of an earlier tool call are an object.
std::vector<Token> encode_conversation(const Field& body, const ServedModel& model, TextLength length);

}  // namespace headrace
