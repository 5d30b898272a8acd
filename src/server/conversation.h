#pragma once

#include <vector>

#include "core/ids.h"
#include "server/field.h"
#include "server/served_model.h"

namespace headrace {

// The prompt for a body's `messages`, `tools`, thinking controls and template settings, all of which it validates.
// It may wait for the template's worker. docs/text.md says what a template sees.
std::vector<Token> encode_conversation(const Field& body, const ServedModel& model, TextLength length);

// False if the template refuses a system message that is not the first message. The model must have a tokenizer.
bool takes_late_system_messages(const ServedModel& model);

}  // namespace headrace
