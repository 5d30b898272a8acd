#pragma once

#include <concepts>
#include <string>
#include <string_view>

#include "server/json_writer.h"

namespace headrace {

// Appends a server-sent event whose data is an object with the event's name as its `type`.
void write_named_event(std::string_view name, std::string& out, const std::invocable<JsonWriter&> auto& write_members) {
  out.append("event: ").append(name).append("\ndata: ");
  JsonWriter json(out);
  write_members(json.begin_object().member("type", name));
  json.end_object();
  out += "\n\n";
}

}  // namespace headrace
