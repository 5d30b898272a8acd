// What the tokenizer needs to know about UTF-8 and about characters.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace headrace {

inline constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

struct Character {
  char32_t code;
  size_t size;  // In bytes.
};

bool is_utf8(std::string_view bytes);

// Appends `bytes` to `text`, with U+FFFD for each stretch that cannot be a character (Unicode's "maximal subparts").
// Returns the end of `bytes` that it left out because later bytes may still complete it.
std::string_view append_lossy_utf8(std::string_view bytes, std::string& text);

// The functions below take valid UTF-8; the first two, a text that is not empty.
Character first_character(std::string_view text);
Character last_character(std::string_view text);

// Unicode's White_Space property.
bool is_whitespace(char32_t code);
std::string_view trim_left(std::string_view text);
std::string_view trim_right(std::string_view text);

std::string to_nfc(std::string_view text);

}  // namespace headrace
