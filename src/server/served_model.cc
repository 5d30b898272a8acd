#include "server/served_model.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/portable.h"
#include "server/api_error.h"

namespace headrace {

uint64_t ServedModel::draw_seed() const { return random_bits(seed, seeds_drawn++); }

void ServedModel::check_name(const Field& name) const {
  const std::string_view given = name.text().value_or("");
  if (given.empty() || std::ranges::find(names, given) != names.end()) return;
  throw ApiError(404, fmt::format("the model `{:.200}` does not exist; this server has `{}`", given, names.front()),
                 name.path());
}

const Tokenizer& ServedModel::tokenizer_for(const Field& user) const {
  if (tokenizer == nullptr) user.refuse("needs the tokenizer, and this server runs with --skip-tokenizer-init");
  return *tokenizer;
}

std::vector<Token> ServedModel::encode(const Field& text, bool add_special_tokens) const {
  return tokenizer_for(text).encode(*text.required().text(), AddSpecialTokens{add_special_tokens});
}

}  // namespace headrace
