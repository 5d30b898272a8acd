#include "server/choice.h"

#include <algorithm>
#include <utility>

namespace headrace {

void ChoiceOutput::append(ChoiceOutput later) {
  if (later.first) {
    *this = std::move(later);
    return;
  }
  text.append(std::move(later.text));
  tokens.append_range(later.tokens);
  scores.append_range(later.scores);
  tokens_so_far = later.tokens_so_far;
  reasoning_tokens = later.reasoning_tokens;
  finish = std::move(later.finish);
}

Choice::Choice(const Request& request, size_t index, const Tokenizer* tokenizer) : request_(&request), index_(index) {
  if (tokenizer != nullptr) detokenizer_.emplace(*tokenizer, request.text);
  if (request.format != nullptr) parser_.emplace(*request.format, request.tools, request.first_place);
}

ChoiceOutput Choice::advance(Progress progress) {
  ChoiceOutput output{.index = index_,
                      .first = !std::exchange(started_, true),
                      .cached_tokens = progress.cached_tokens,
                      .prompt_scores = std::move(progress.prompt)};
  for (const ScoredToken& drawn : progress.tokens) {
    output.finish = take(drawn, progress.finish == FinishReason::kStop && &drawn == &progress.tokens.back(), output);
    if (output.finish) break;
  }
  if (!output.finish && progress.finish) output.finish.emplace();
  if (output.finish && detokenizer_) finish_text(output);
  if (!request_->include_reasoning) output.text.reasoning.clear();
  output.tokens_so_far = token_count_;
  output.reasoning_tokens = reasoning_tokens_;
  return output;
}

std::optional<Finish> Choice::take(const ScoredToken& drawn, bool is_stop_token, ChoiceOutput& output) {
  ++token_count_;
  output.tokens.push_back(drawn.token);
  if (request_->logprobs) output.scores.push_back(drawn);

  if (detokenizer_ && (!is_stop_token || request_->text.include_stop_str_in_output)) {
    const std::string text = detokenizer_->push(drawn.token, token_count_ > request_->min_tokens);
    ReplyText added = parser_ ? parser_->push(drawn.token, text, detokenizer_->length()) : ReplyText{.content = text};
    if (!added.reasoning.empty()) reasoning_tokens_ = token_count_;
    output.text.append(std::move(added));
    if (const auto stop = detokenizer_->stopped_by()) return Finish{.stopped = true, .stop_reason = std::string(*stop)};
  }
  if (!is_stop_token) return std::nullopt;
  if (!std::ranges::contains(request_->stop_token_ids, drawn.token)) return Finish{.stopped = true};
  return Finish{.stopped = true, .stop_reason = drawn.token};
}

void Choice::finish_text(ChoiceOutput& output) {
  const std::string text = detokenizer_->finish();
  output.text.append(parser_ ? parser_->finish(text, !output.finish->stopped) : ReplyText{.content = text});
  output.finish->calls_tools = parser_ && parser_->has_only_whole_calls();
}

}  // namespace headrace
