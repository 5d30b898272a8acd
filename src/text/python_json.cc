#include "text/python_json.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "text/json_string.h"

namespace headrace {
namespace {

void append(const Json& value, std::string_view space, std::string& out) {
  if (value.is_number_float()) {
    // fmt picks the same digits and notation as Python, but leaves the fraction off a whole number.
    const std::string number = fmt::to_string(value.get<double>());
    out += number.find_first_of(".e") == std::string::npos ? number + ".0" : number;
  } else if (value.is_string()) {
    append_json_string(value.get_ref<const std::string&>(), out);
  } else if (value.is_primitive()) {
    out += value.dump();
  } else {
    out += value.is_object() ? '{' : '[';
    for (auto member = value.begin(); member != value.end(); ++member) {
      if (member != value.begin()) out.append(",").append(space);
      if (value.is_object()) {
        append_json_string(member.key(), out);
        out.append(":").append(space);
      }
      append(*member, space, out);
    }
    out += value.is_object() ? '}' : ']';
  }
}

}  // namespace

std::string python_json(const Json& value, JsonSpacing spacing) {
  std::string out;
  append(value, spacing == JsonSpacing::kCompact ? "" : " ", out);
  return out;
}

Json with_sorted_keys(const Json& value) { return SortedJson(value); }

}  // namespace headrace
