#include "text/json_string.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>

#include "text/unicode.h"

namespace headrace {
namespace {

void append_escape(char byte, std::string& out) {
  constexpr std::string_view kShortened = "\n\"\\\t\r\b\f";
  constexpr std::string_view kLetters = "n\"\\trbf";
  if (const size_t index = kShortened.find(byte); index != std::string_view::npos) {
    (out += '\\') += kLetters[index];
  } else {
    out += fmt::format("\\u{:04x}", static_cast<int>(byte));
  }
}

}  // namespace

void append_json_string(std::string_view text, std::string& out) {
  if (!is_utf8(text)) [[unlikely]] {
    std::string repaired;
    if (!append_lossy_utf8(text, repaired).empty()) repaired += kReplacementCharacter;
    return append_json_string(repaired, out);
  }
  const auto needs_escape = [](uint8_t byte) { return byte < 0x20 || byte == '"' || byte == '\\'; };
  out += '"';
  while (!text.empty()) {
    const size_t plain = std::find_if(text.begin(), text.end(), needs_escape) - text.begin();
    out += text.substr(0, plain);
    if (plain == text.size()) break;
    append_escape(text[plain], out);
    text.remove_prefix(plain + 1);
  }
  out += '"';
}

}  // namespace headrace
