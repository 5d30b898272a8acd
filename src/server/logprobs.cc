#include "server/logprobs.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "text/detokenizer.h"

namespace headrace {
namespace {

// JSON has no infinity, and this is what the OpenAI API writes for it.
float shown(float logprob) { return std::fmax(logprob, -9999.0F); }

// The `count` most likely tokens. The scored token keeps its own number there: lm_eval compares the two for equality.
std::vector<TokenLogprob> most_likely(const ScoredToken& scored, int count) {
  std::vector<TokenLogprob> entries(scored.top, scored.top + std::min(count, scored.top_count));
  for (TokenLogprob& entry : entries) {
    if (entry.token == scored.token) entry.logprob = scored.logprob;
  }
  return entries;
}

std::vector<TokenLogprob> most_likely_and_own(const ScoredToken& scored, int count) {
  std::vector<TokenLogprob> entries = most_likely(scored, count);
  if (!std::ranges::contains(entries, scored.token, &TokenLogprob::token)) {
    entries.push_back({scored.token, scored.logprob});
  }
  return entries;
}

size_t count_characters(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

void LogprobWriter::write_lists(JsonWriter& json, std::optional<Token> unscored, std::span<const ScoredToken> prompt,
                                std::span<const ScoredToken> drawn, size_t& offset) const {
  const auto write_scores = [&](std::string_view name, const auto& write_one) {
    json.key(name).begin_array();
    if (unscored) json.value(nullptr);
    std::ranges::for_each(prompt, write_one);
    std::ranges::for_each(drawn, write_one);
    json.end_array();
  };
  std::vector<std::string> spellings;
  if (unscored) spellings.push_back(spell(*unscored));
  for (const auto& part : {prompt, drawn}) {
    for (const ScoredToken& scored : part) spellings.push_back(spell(scored.token));
  }

  json.begin_object().key("text_offset").begin_array();
  for (const std::string& spelling : spellings) {
    json.value(offset);
    offset += count_characters(spelling);
  }
  json.end_array().key("tokens").array(spellings);
  write_scores("token_logprobs", [&](const ScoredToken& scored) { json.value(shown(scored.logprob)); });
  write_scores("top_logprobs", [&](const ScoredToken& scored) { write_alternatives(json, scored); });
  json.end_object();
}

void LogprobWriter::write_content(JsonWriter& json, std::span<const ScoredToken> drawn) const {
  json.begin_object().key("content").begin_array();
  for (const ScoredToken& scored : drawn) {
    write_content_members(json.begin_object(), {scored.token, scored.logprob});
    json.key("top_logprobs").begin_array();
    for (const TokenLogprob& entry : most_likely(scored, *request_.logprobs)) {
      write_content_members(json.begin_object(), entry);
      json.end_object();
    }
    json.end_array().end_object();
  }
  json.end_array().member("refusal", nullptr).end_object();
}

void LogprobWriter::write_prompt(JsonWriter& json, std::span<const ScoredToken> prompt) const {
  json.begin_array().value(nullptr);
  for (const ScoredToken& scored : prompt) {
    json.begin_object();
    int place = 0;
    for (const auto [token, logprob] : most_likely_and_own(scored, *request_.prompt_logprobs)) {
      ++place;
      json.key(fmt::to_string(token)).begin_object().member("logprob", shown(logprob));
      json.member("rank", token == scored.token ? scored.rank : place);
      json.member("decoded_token",
                  tokenizer_ != nullptr ? std::optional(token_text(*tokenizer_, token)) : std::nullopt);
      json.end_object();
    }
    json.end_object();
  }
  json.end_array();
}

std::string LogprobWriter::spell(Token token) const {
  if (tokenizer_ == nullptr || request_.return_tokens_as_token_ids) return fmt::format("token_id:{}", token);
  return token_text(*tokenizer_, token);
}

// Of tokens that are spelled alike, such as parts of characters, the map keeps the most likely.
void LogprobWriter::write_alternatives(JsonWriter& json, const ScoredToken& scored) const {
  std::vector<std::string> written;
  json.begin_object();
  for (const auto [token, logprob] : most_likely_and_own(scored, *request_.logprobs)) {
    std::string spelling = spell(token);
    if (std::ranges::contains(written, spelling)) continue;
    json.member(spelling, shown(logprob));
    written.push_back(std::move(spelling));
  }
  json.end_object();
}

void LogprobWriter::write_content_members(JsonWriter& json, TokenLogprob entry) const {
  json.member("token", spell(entry.token)).member("logprob", shown(entry.logprob)).key("bytes").begin_array();
  for (const char byte : tokenizer_->bytes(entry.token)) json.value(static_cast<unsigned char>(byte));
  json.end_array();
}

}  // namespace headrace
