#pragma once

#include <string>
#include <string_view>

namespace headrace {

// Appends `text` in quotes, with only the escapes that JSON needs, in their shortest forms. Bytes that are not UTF-8
// become U+FFFD.
void append_json_string(std::string_view text, std::string& out);

}  // namespace headrace
