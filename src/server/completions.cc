// POST /v1/completions
#include <memory>
#include <utility>
#include <vector>

#include "server/limits.h"
#include "server/openai.h"
#include "server/response_format.h"
#include "text/detokenizer.h"

namespace headrace {
namespace {

constexpr int kDefaultMaxTokens = 16;

class CompletionWriter final : public OpenAiWriter {
 public:
  CompletionWriter(const std::shared_ptr<const Request>& request, const ServedModel& model, const std::string& id)
      : OpenAiWriter(request, model, "cmpl-" + id, "text_completion"), text_offsets_(request->choice_count()) {}

 private:
  void write_choice_members(JsonWriter& json, const ChoiceOutput& output) override {
    const Prompt& prompt = request().prompt_of(output.index);
    const bool echoes = request().echo && output.first;
    json.member("text", echoes ? text_of(prompt) + output.text.content : output.text.content).key("logprobs");
    size_t& offset = text_offsets_[output.index];
    if (!request().logprobs) {
      json.value(nullptr);
    } else if (echoes) {
      logprobs().write_lists(json, prompt.tokens.front(), output.prompt_scores, output.scores, offset);
    } else {
      logprobs().write_lists(json, std::nullopt, {}, output.scores, offset);
    }
    write_prompt_members(json, output);
  }

  std::string text_of(const Prompt& prompt) const {
    if (prompt.text) return *prompt.text;
    if (model().tokenizer == nullptr) return {};
    return detokenize(*model().tokenizer, prompt.tokens, /*skip_special_tokens=*/false);
  }

  std::vector<size_t> text_offsets_;
};

// A string, a list of token ids, or a list of either.
std::vector<Prompt> read_prompts(const Field& body, const ServedModel& model) {
  const Field field = body["prompt"].required();
  const bool add_special_tokens = body["add_special_tokens"].flag(true);
  if (!field.is_text() && !field.front()) field.refuse("must be a string, a list of token ids, or a list of either");
  const bool is_single = field.is_text() || field.front().is_number();
  const TextLength length = prompt_length(body);

  std::vector<Prompt> prompts;
  for (const Field& item : is_single ? std::vector{field} : field.items(kMaxChoices)) {
    if (item.is_text()) {
      prompts.push_back({.tokens = model.encode(item, add_special_tokens, length), .text = std::string(*item.text())});
    } else {
      prompts.push_back({.tokens = item.tokens(model.vocabulary_size)});
    }
  }
  return prompts;
}

}  // namespace

Job read_completion(const Field& body, std::string_view request_id_header, const ServedModel& model) {
  refuse_unsupported_fields(body);
  if (const Field budget = body["thinking_token_budget"]) budget.refuse("is only for chat, whose reasoning is parsed");
  ValidRequest valid = validate_request(body,
                                        {.prompt = body["prompt"],
                                         .prompts = read_prompts(body, model),
                                         .max_tokens = body["max_tokens"],
                                         .default_max_tokens = kDefaultMaxTokens,
                                         .logprobs = body["logprobs"],
                                         .top_logprobs = body["logprobs"].integer(0, kMaxTopLogprobs),
                                         .echo = body["echo"].flag(false),
                                         .output = {.content = read_content_rule(body)}},
                                        model);
  return make_job<CompletionWriter>(std::move(valid), model, read_request_id(body, request_id_header));
}

}  // namespace headrace
