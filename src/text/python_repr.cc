#include "text/python_repr.h"

#include <fmt/format.h>
#include <utf8proc.h>

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string_view>

#include "text/python_json.h"
#include "text/unicode.h"

namespace headrace {
namespace {

// Python escapes the separators and Unicode's "other" categories.
bool is_printable(char32_t code) {
  const char category = *utf8proc_category_string(static_cast<utf8proc_int32_t>(code));
  return code == ' ' || (category != 'Z' && category != 'C');
}

std::string escape(uint32_t code) {
  if (code == '\t') return "\\t";
  if (code == '\n') return "\\n";
  if (code == '\r') return "\\r";
  if (code <= 0xFF) return fmt::format("\\x{:02x}", code);
  return code <= 0xFFFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
}

void append_string(std::string_view text, std::string& out) {
  const char quote = text.contains('\'') && !text.contains('"') ? '"' : '\'';
  out += quote;
  while (!text.empty()) {
    const auto [code, size] = first_character(text);
    if (text.front() == quote || text.front() == '\\') out += '\\';
    out += is_printable(code) ? std::string(text.substr(0, size)) : escape(code);
    text.remove_prefix(size);
  }
  out += quote;
}

void append(const SortedJson& value, std::string& out) {
  if (value.is_string()) {
    append_string(value.get_ref<const std::string&>(), out);
  } else if (value.is_number()) {
    out += python_json(value, JsonSpacing::kCompact);
  } else if (value.is_primitive()) {
    out += value.is_null() ? "None" : value == true ? "True" : "False";
  } else {
    out += value.is_object() ? '{' : '[';
    for (auto member = value.begin(); member != value.end(); ++member) {
      if (member != value.begin()) out += ", ";
      if (value.is_object()) {
        append_string(member.key(), out);
        out += ": ";
      }
      append(*member, out);
    }
    out += value.is_object() ? '}' : ']';
  }
}

}  // namespace

std::string python_repr(const SortedJson& value) {
  std::string out;
  append(value, out);
  return out;
}

}  // namespace headrace
