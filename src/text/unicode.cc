#include "text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <map>
#include <vector>

namespace headrace {
namespace {

bool is_ascii(char byte) { return static_cast<uint8_t>(byte) < 0x80; }
bool is_continuation(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }

// How many bytes at the start are ASCII, in steps of eight.
size_t ascii_prefix(std::string_view bytes) {
  constexpr uint64_t kHighBits = 0x8080'8080'8080'8080;
  size_t count = 0;
  for (uint64_t word = 0; count + sizeof word <= bytes.size(); count += sizeof word) {
    std::memcpy(&word, &bytes[count], sizeof word);
    if ((word & kHighBits) != 0) break;
  }
  return count;
}

struct Sequence {
  size_t expected;  // The size that the first byte announces, or 0 if no character starts with it.
  size_t present;   // How many bytes belong to it, at least 1.
};

// Follows table 3-7 of the Unicode standard, in which only the second byte has a range of its own.
Sequence first_sequence(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {1, 1};
  if (lead < 0xC2 || lead > 0xF4) return {0, 1};
  const size_t expected = 2 + static_cast<size_t>(lead >= 0xE0) + static_cast<size_t>(lead >= 0xF0);
  if (bytes.size() == 1) return {expected, 1};

  const auto second = static_cast<uint8_t>(bytes[1]);
  const bool overlong = (lead == 0xE0 && second < 0xA0) || (lead == 0xF0 && second < 0x90);
  const bool no_scalar = (lead == 0xED && second > 0x9F) || (lead == 0xF4 && second > 0x8F);
  if (overlong || no_scalar) return {expected, 1};
  size_t present = 1;
  while (present < std::min(expected, bytes.size()) && is_continuation(bytes[present])) ++present;
  return {expected, present};
}

int combining_class(utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; }

// In three steps, because utf8proc_NFC orders combining marks in quadratic time.
std::string compose(std::string_view text) {
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);

  std::vector<utf8proc_int32_t> codes;
  while (!text.empty()) {
    const auto [code, size] = first_character(text);
    std::array<utf8proc_int32_t, 4> parts{};  // No canonical decomposition is longer.
    const auto count =
        utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), parts.data(), parts.size(), options, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
    text.remove_prefix(size);
  }

  const auto is_starter = [](utf8proc_int32_t code) { return combining_class(code) == 0; };
  for (auto marks = codes.begin(); marks != codes.end();) {
    const auto end = std::find_if(marks, codes.end(), is_starter);
    std::multimap<int, utf8proc_int32_t> by_class;  // Marks of one class keep their order.
    for (auto mark = marks; mark != end; ++mark) by_class.emplace(combining_class(*mark), *mark);
    for (const auto& entry : by_class) *marks++ = entry.second;
    marks = std::find_if_not(end, codes.end(), is_starter);
  }

  codes.push_back(0);  // Room for the terminator: the UTF-8 is written over the code points.
  const auto size = utf8proc_reencode(codes.data(), std::ssize(codes) - 1, options);
  return {reinterpret_cast<const char*>(codes.data()), static_cast<size_t>(size)};
}

}  // namespace

bool is_utf8(std::string_view bytes) {
  while (!bytes.empty()) {
    const auto [expected, present] = first_sequence(bytes);
    if (present != expected) return false;
    bytes.remove_prefix(present);
    bytes.remove_prefix(ascii_prefix(bytes));
  }
  return true;
}

std::string_view append_lossy_utf8(std::string_view bytes, std::string& text) {
  while (!bytes.empty()) {
    const auto [expected, present] = first_sequence(bytes);
    if (present < expected && present == bytes.size()) break;
    text += present == expected ? bytes.substr(0, present) : kReplacementCharacter;
    bytes.remove_prefix(present);
  }
  return bytes;
}

Character first_character(std::string_view text) {
  if (!text.empty() && static_cast<uint8_t>(text[0]) < 0x80) return {static_cast<char32_t>(text[0]), 1};
  utf8proc_int32_t code = 0;
  const auto size = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &code);
  return {static_cast<char32_t>(code), static_cast<size_t>(size)};
}

Character last_character(std::string_view text) {
  size_t start = text.size() - 1;
  while (is_continuation(text[start])) --start;
  return first_character(text.substr(start));
}

bool is_whitespace(char32_t code) {
  if (code < 0x80) return code == U' ' || (code >= U'\t' && code <= U'\r');
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return code == 0x85 || category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL ||
         category == UTF8PROC_CATEGORY_ZP;
}

std::string_view trim_left(std::string_view text) {
  while (!text.empty() && is_whitespace(first_character(text).code)) text.remove_prefix(first_character(text).size);
  return text;
}

std::string_view trim_right(std::string_view text) {
  while (!text.empty() && is_whitespace(last_character(text).code)) text.remove_suffix(last_character(text).size);
  return text;
}

// Nothing joins or passes a following ASCII character, so only the other stretches, each with the character before it,
// can change.
std::string to_nfc(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  while (!text.empty()) {
    const auto other = std::ranges::find_if_not(text, is_ascii);
    const auto start = other == text.begin() ? other : other - 1;
    const auto end = std::find_if(other, text.end(), is_ascii);
    result.append(text.begin(), start).append(compose({start, end}));
    text = {end, text.end()};
  }
  return result;
}

}  // namespace headrace
