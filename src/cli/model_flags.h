#pragma once

#include "cli/flags.h"
#include "server/server.h"

namespace headrace {

// The flags of every command that loads a model. They have vLLM's names and meanings.
void add_model_flags(Flags& flags, ServerOptions& options);

// The chat template and the parsers. Call it after add_model_flags.
void add_conversation_flags(Flags& flags, ServerOptions& options);

// Keeps the text of a flag's JSON object in `target`.
void add_json_flag(Flags& flags, const std::string& name, std::string& target, const std::string& help);

// Refuses the flag beside --skip-tokenizer-init. Call it after add_model_flags.
void require_tokenizer(Flags& flags, const std::string& name, const ServerOptions& options);

}  // namespace headrace
