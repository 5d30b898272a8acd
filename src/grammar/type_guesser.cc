#include "grammar/type_guesser.h"

#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "grammar/schema.h"

namespace headrace {
namespace {

// After so many, references are not followed: each of many parameters could lead through all of many definitions.
constexpr size_t kMostSteps = size_t{1} << 20;

const Json::object_t& members_of(const Json& object) { return object.get_ref<const Json::object_t&>(); }

std::string literal_starts(const std::set<std::string_view>& types) {
  if (!types.contains("string")) return std::string(kAnyLiteral);
  std::string starts;
  if (types.contains("null")) starts += "nN";
  if (types.contains("boolean")) starts += "tfTF";
  if (types.contains("number") || types.contains("integer")) starts += "-0123456789";
  if (types.contains("array")) starts += '[';
  if (types.contains("object")) starts += '{';
  return starts;
}

}  // namespace

ToolParameters TypeGuesser::guess(const Json& parameters) {
  std::map<std::string_view, std::set<std::string_view>> types;
  for (const Json* branch : branches_of(parameters, parameters)) {
    const auto properties = branch->find("properties");
    if (properties == branch->end() || !properties->is_object()) continue;
    for (const auto& [key, schema] : members_of(*properties)) types[key].merge(types_of(schema, parameters));
  }
  ToolParameters starts;
  for (const auto& [key, of_key] : types) starts.emplace(key, literal_starts(of_key));
  return starts;
}

std::set<std::string_view> TypeGuesser::types_of(const Json& schema, const Json& root) {
  std::set<std::string_view> types;
  for (const Json* branch : branches_of(schema, root)) {
    for (const auto& [keyword, value] : members_of(*branch)) {
      if (keyword == "const") types.insert(value.type_name());
      if (keyword != "type" && keyword != "enum") continue;
      steps_ += value.size();
      for (const Json& item : value) {  // Iterating over a lone value visits that value.
        types.insert(keyword == "type" && item.is_string() ? item.get<std::string_view>() : item.type_name());
      }
    }
  }
  return types;
}

// The schema, and all to which its references and alternatives lead.
std::vector<const Json*> TypeGuesser::branches_of(const Json& schema, const Json& root) {
  std::vector<const Json*> branches;
  std::set<const Json*> seen;
  const auto add = [&](const Json* branch) {
    ++steps_;
    if (branch != nullptr && branch->is_object() && seen.insert(branch).second) branches.push_back(branch);
  };
  add(&schema);
  for (size_t done = 0; done != branches.size();) {
    for (const auto& [keyword, value] : members_of(*branches[done++])) {
      ++steps_;
      if (keyword == "$ref" && value.is_string() && steps_ < kMostSteps) {
        add(find_reference(root, value.get<std::string_view>()));
      }
      if (keyword != "anyOf" && keyword != "oneOf" && keyword != "allOf") continue;
      for (const Json& branch : value) add(&branch);
    }
  }
  return branches;
}

}  // namespace headrace
