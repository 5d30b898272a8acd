#include "server/served_model.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/portable.h"
#include "server/api_error.h"

namespace headrace {

uint64_t ServedModel::draw_seed() const { return random_bits(seed, seeds_drawn++); }

void ServedModel::check_name(const Field& name) const {
  const std::string_view given = name.text().value_or("");
  if (given.empty() || std::ranges::contains(names, given)) return;
  throw ApiError(404, fmt::format("the model `{:.200}` does not exist; this server has `{}`", given, names.front()),
                 name.path());
}

const Tokenizer& ServedModel::tokenizer_for(const Field& user) const {
  if (tokenizer == nullptr) user.refuse("needs the tokenizer, and this server runs with --skip-tokenizer-init");
  return *tokenizer;
}

std::vector<Token> ServedModel::encode_with(const Field& source, TextLength length,
                                            const std::function<std::vector<Token>(size_t)>& encoder) const {
  // A prompt that is only somewhat too long is counted to its end, so that its client learns how much to cut.
  const size_t most_tokens = length == TextLength::kAny ? kAnyTokenCount : size_t{2} * max_model_len;
  tokenizer_for(source);
  try {
    return encoder(most_tokens);
  } catch (const TooManyTokens&) {
    const std::string problem =
        fmt::format("is too long, at over {} tokens. {}, with the reply.", most_tokens, context_limit());
    throw PromptTooLong(source.error(problem), static_cast<int64_t>(most_tokens) + 1);
  } catch (const UnencodableText& error) {
    source.refuse(error.what());
  }
}

std::vector<Token> ServedModel::encode(const Field& text, bool add_special_tokens, TextLength length) const {
  return encode_with(text, length, [&](size_t most_tokens) {
    return tokenizer->encode(*text.required().text(), AddSpecialTokens{add_special_tokens}, most_tokens);
  });
}

std::string ServedModel::context_limit() const {
  return fmt::format("This model's maximum context length is {} tokens", max_model_len);
}

}  // namespace headrace
