#include "text/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fmt/format.h>
#include <pcre2.h>

#include <array>
#include <cstdint>
#include <limits>
#include <string>

#include "core/error.h"

namespace headrace {
namespace {

std::string describe(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// PCRE2 accepts these escapes as they are but means other sets: its \s has U+180E, and its \p{Han} has punctuation.
std::string to_pcre2(std::string_view pattern) {
  std::string result;
  while (!pattern.empty()) {
    size_t taken = pattern[0] == '\\' ? 2 : 1;
    const bool is_property = pattern.starts_with("\\p{") || pattern.starts_with("\\P{");
    if (pattern.starts_with("\\s")) {
      result += "\\p{White_Space}";
    } else if (pattern.starts_with("\\S")) {
      result += "\\P{White_Space}";
    } else if (is_property && pattern.find('}') > 5) {  // A category's name has one letter or two.
      taken = 3;
      result.append(pattern.substr(0, taken)).append("sc=");
    } else {
      result += pattern.substr(0, taken);
    }
    pattern.remove_prefix(std::min(taken, pattern.size()));
  }
  return result;
}

}  // namespace

Splitter::Splitter(std::string_view pattern) {
  if (pattern.find("&&") != std::string_view::npos) {
    throw SetupError(fmt::format("the class intersection in the pattern {} is not supported", pattern));
  }
  const std::string source = to_pcre2(pattern);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code =
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                    PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error, &offset, nullptr);
  if (code == nullptr) throw SetupError(fmt::format("the pattern {} is not supported: {}", pattern, describe(error)));
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // Where this fails, pcre2_match interprets the pattern.
  code_.reset(code, pcre2_code_free);
}

std::vector<std::string_view> Splitter::split(const std::vector<std::string_view>& texts) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                  pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  // The default limit counts steps, and one long run of spaces would reach it.
  pcre2_set_match_limit(context.get(), std::numeric_limits<uint32_t>::max());
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());

  std::vector<std::string_view> pieces;
  for (const std::string_view text : texts) {
    size_t done = 0;
    while (done < text.size()) {
      const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), done,
                                     PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), context.get());
      if (result == PCRE2_ERROR_NOMATCH) break;
      if (result < 0) throw RequestError("prompt", "the tokenizer cannot split this text: " + describe(result));
      if (bounds[0] > done) pieces.push_back(text.substr(done, bounds[0] - done));
      pieces.push_back(text.substr(bounds[0], bounds[1] - bounds[0]));
      done = bounds[1];
    }
    if (done < text.size()) pieces.push_back(text.substr(done));
  }
  return pieces;
}

}  // namespace headrace
