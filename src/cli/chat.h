#pragma once

#include <optional>
#include <string>

#include "server/server.h"

namespace headrace {

// What is left out has the API's default.
struct ChatOptions {
  std::optional<std::string> system_prompt;
  std::optional<float> temperature;
  std::optional<int> max_tokens;
  std::optional<std::string> reasoning_effort;
};

// `headrace chat`: answers each line of the standard input, until that ends. Returns the exit status.
int run_chat(ServerOptions server_options, const ChatOptions& options);

}  // namespace headrace
