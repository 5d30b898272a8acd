#include "server/tool_choice.h"

#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <string_view>

#include "server/limits.h"

namespace headrace {
namespace {

// The JSON types that a schema names. Its depth is bounded by that of the request.
void collect_types(const Json& schema, std::set<std::string>& types) {
  if (!schema.is_object()) return;
  for (const auto& [keyword, value] : schema.items()) {
    // Iterating over a lone value visits that value.
    for (const Json& item : value) {
      if (keyword == "type" && item.is_string()) types.insert(item.get<std::string>());
      if (keyword == "enum") types.insert(item.type_name());
      if (keyword == "anyOf" || keyword == "oneOf" || keyword == "allOf") collect_types(item, types);
    }
    if (keyword == "const") types.insert(value.type_name());
  }
}

std::string literal_starts(const Json& schema) {
  std::set<std::string> types;
  collect_types(schema, types);
  if (!types.contains("string")) return std::string(kAnyLiteral);
  std::string starts;
  if (types.contains("null")) starts += "nN";
  if (types.contains("boolean")) starts += "tfTF";
  if (types.contains("number") || types.contains("integer")) starts += "-0123456789";
  if (types.contains("array")) starts += '[';
  if (types.contains("object")) starts += '{';
  return starts;
}

void add_tools(const Field& list, ToolSet& tools) {
  for (const Field& tool : list.items(kMaxMessages)) {
    const Field function = tool.required()["function"].required();
    if (const Field strict = function["strict"]; strict.flag(false)) {
      strict.refuse("must be false, because constrained output is not supported");
    }
    ToolParameters& parameters = tools[std::string(*function["name"].required().text())];
    if (const Json* properties = function["parameters"]["properties"].object()) {
      for (const auto& [key, schema] : properties->items()) parameters[key] = literal_starts(schema);
    }
  }
}

}  // namespace

ToolSet read_callable_tools(const Field& body, const ServedModel& model) {
  const Field choice = body["tool_choice"];
  const bool parallel = body["parallel_tool_calls"].flag(true);
  if (choice.equals(R"("none")")) return {};
  if (choice && !choice.equals(R"("auto")")) {
    choice.refuse(R"(must be "auto" or "none", because forcing a call is not supported)");
  }

  ToolSet tools;
  add_tools(body["tools"], tools);
  if (model.chat_template->family() == ChatFamily::kKimiK3) {
    for (const Field& message : body["messages"].items(kMaxMessages)) add_tools(message["tools"], tools);
  }
  if (tools.empty()) return tools;

  if (!model.format_with_calls) {
    constexpr std::string_view kCause =
        ", because this model's form of calls is unknown; serve with --tool-call-parser";
    if (choice) choice.refuse(std::string(R"(must be "none")").append(kCause));
    body["tools"].refuse(std::string(R"(needs tool_choice to be "none")").append(kCause));
  }
  if (!parallel)
    body["parallel_tool_calls"].refuse("must be true, because limiting a reply to one call is not supported");
  return tools;
}

}  // namespace headrace
