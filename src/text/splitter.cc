#include "text/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fmt/format.h>
#include <pcre2.h>

#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <utility>

#include "core/error.h"
#include "text/tokenizer.h"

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

// One thread's working memory for PCRE2.
class Matcher {
 public:
  // The default limit counts steps, and one long run of spaces would reach it.
  Matcher() { pcre2_set_match_limit(context_.get(), std::numeric_limits<uint32_t>::max()); }

  // The bounds of the first match at or after `from` that is not empty.
  std::optional<std::pair<size_t, size_t>> find(const pcre2_code* code, std::string_view text, size_t from) const {
    if (from == text.size()) return std::nullopt;
    const int result = pcre2_match(code, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                                   PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match_.get(), context_.get());
    if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
    if (result < 0) throw UnencodableText("cannot be split by the tokenizer: " + describe(result));
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match_.get());
    return std::pair(bounds[0], bounds[1]);
  }

 private:
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match_{pcre2_match_data_create(1, nullptr),
                                                                             pcre2_match_data_free};
  std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context_{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

}  // namespace

Splitter::Splitter(std::string_view pattern) {
  if (pattern.contains("&&")) {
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

void Splitter::split(std::string_view text, const std::function<void(std::string_view)>& visit) const {
  thread_local const Matcher matcher;
  size_t done = 0;
  while (const auto match = matcher.find(code_.get(), text, done)) {
    const auto [start, end] = *match;
    if (start > done) visit(text.substr(done, start - done));
    visit(text.substr(start, end - start));
    done = end;
  }
  if (done < text.size()) visit(text.substr(done));
}

}  // namespace headrace
