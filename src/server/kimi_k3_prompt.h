// Kimi K3 has no chat template. Its prompt is a tree of tags, written as segments that are each tokenized alone.
#pragma once

#include <cstddef>
#include <vector>

#include "core/ids.h"
#include "server/field.h"
#include "server/messages.h"
#include "text/tokenizer.h"

namespace headrace {

// `body` gives `tool_choice` and `response_format`. Throws a RequestError, or what Tokenizer::encode throws.
std::vector<Token> kimi_k3_prompt(const Conversation& conversation, const Field& body, const Tokenizer& tokenizer,
                                  size_t most_tokens, PassageMemory memory);

// Refuses a valid chat completion that K3's format can express, but that Moonshot's API and its conformance tests
// take to be a mistake.
void check_as_moonshot_does(const Field& body);

}  // namespace headrace
