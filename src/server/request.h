// The one request that lies under every dialect of the API, and the validator that builds it.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "core/ids.h"
#include "engine/engine.h"
#include "grammar/source.h"
#include "server/field.h"
#include "server/output_rules.h"
#include "server/served_model.h"
#include "text/detokenizer.h"
#include "text/reply_format.h"

namespace headrace {

struct Prompt {
  std::vector<Token> tokens;
  std::optional<std::string> text;  // As the client wrote it, if it did and nothing was cut off.
};

// The settings that dialects spell differently. The validator reads all others from the body itself.
struct DialectSettings {
  Field prompt;  // Where `prompts` came from.
  std::vector<Prompt> prompts;
  Field max_tokens;
  std::optional<int> default_max_tokens;  // Without it, as many as fit.
  Field logprobs;                         // Where `top_logprobs` came from.
  std::optional<int> top_logprobs;
  bool echo = false;
  bool starts_text = false;  // See DetokenizerOptions.
  OutputRules output;
};

// What is needed to turn the engine's tokens into a reply.
struct Request {
  std::vector<Prompt> prompts;
  size_t choices_per_prompt = 1;

  DetokenizerOptions text;
  std::vector<Token> stop_token_ids;  // The client's own, without the model's end tokens.
  int min_tokens = 0;

  const ReplyFormat* format = nullptr;  // Without one, all text is content.
  Place first_place = Place::kStart;
  ToolSet tools;
  bool include_reasoning = true;

  std::optional<GrammarSource> grammar;  // Until it has been compiled, the generations have no constraints.
  std::string grammar_field;

  bool echo = false;
  std::optional<int> logprobs;  // How many alternatives each token shows; with `echo`, the prompt's too.
  std::optional<int> prompt_logprobs;
  bool return_token_ids = false;
  bool return_tokens_as_token_ids = false;

  bool stream = false;
  bool include_usage = false;
  bool continuous_usage = false;

  size_t choice_count() const { return prompts.size() * choices_per_prompt; }
  const Prompt& prompt_of(size_t choice) const { return prompts[choice / choices_per_prompt]; }
};

struct ValidRequest {
  Request request;
  std::vector<Generation> generations;  // One for each choice.
};

// How long the text of a body's prompt may be.
TextLength prompt_length(const Field& body);

// Throws a RequestError, or returns generations that are safe to run.
ValidRequest validate_request(const Field& body, DialectSettings settings, const ServedModel& model);

// Throws a SetupError if the checkpoint's own sampling defaults are values that a request could not have.
void validate_defaults(const ServedModel& model);

}  // namespace headrace
