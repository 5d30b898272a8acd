// A conversation to a prompt, through the checkpoint's own Jinja template.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/ids.h"
#include "core/json.h"
#include "text/tokenizer.h"

namespace headrace {

// The formats that need more than a template.
enum class ChatFamily : uint8_t {
  kOther,
  kKimiK2,  // A template with Kimi's tool call sections: K2 to K2.7, and Kimi Linear.
  kKimiK3,  // No template. The server writes its prompts itself.
};

// The template sees these values as they are.
struct ChatInput {
  const Json& messages;          // An array of objects.
  const Json* tools = nullptr;   // An array.
  const Json* kwargs = nullptr;  // An object: `chat_template_kwargs`.
  bool add_generation_prompt = true;
  bool continue_final_message = false;
  AddSpecialTokens add_special_tokens = AddSpecialTokens::kNo;
  size_t most_tokens = kAnyTokenCount;
  PassageMemory memory;
};

struct ChatPrompt {
  std::string text;
  // Only the template's own text yields control tokens. Their spelling in a message stays text, and forges no turn. So
  // does that of the tags which the template writes, except in the assistant's own content.
  std::vector<Token> tokens;
};

class ChatTemplate {
 public:
  // Takes the template from `file` (--chat-template), else from the checkpoint's folder, which need not have one.
  // The first render starts a worker process. The tokenizer must outlive it.
  ChatTemplate(const std::filesystem::path& folder, const Tokenizer& tokenizer,
               const std::optional<std::filesystem::path>& file = std::nullopt,
               std::chrono::milliseconds time_limit = std::chrono::seconds(10));
  ~ChatTemplate();
  ChatTemplate(const ChatTemplate&) = delete;
  ChatTemplate& operator=(const ChatTemplate&) = delete;

  // The template's text, if there is one.
  const std::optional<std::string>& source() const;

  ChatFamily family() const;

  // Whether the model takes conversations at all.
  bool renders() const { return source() || family() == ChatFamily::kKimiK3; }

  // Thread-safe and blocking, so keep it off the network thread. Throws a RequestError if there is no template, or it
  // refuses the conversation or passes a limit; a SetupError if the worker cannot run or the template is not Jinja;
  // and what Tokenizer::encode throws.
  ChatPrompt render(const ChatInput& input) const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace headrace
