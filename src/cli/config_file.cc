#include "cli/config_file.h"

#include <fmt/format.h>
#include <yaml-cpp/yaml.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "cli/flags.h"
#include "core/json.h"

namespace headrace {
namespace {

constexpr int kMaxDepth = 64;  // An alias can make a node its own child.

SortedJson scalar_json(const YAML::Node& node) {
  if (node.Tag() != "?") return node.Scalar();  // It is quoted.
  if (bool truth = false; YAML::convert<bool>::decode(node, truth)) return truth;
  const SortedJson number = SortedJson::parse(node.Scalar(), nullptr, false);
  return number.is_number() ? number : SortedJson(node.Scalar());
}

SortedJson json_of(const YAML::Node& node, int depth = 0) {
  if (depth > kMaxDepth) throw YAML::Exception(node.Mark(), "it is nested too deeply");
  if (node.IsNull()) return nullptr;
  if (node.IsScalar()) return scalar_json(node);
  SortedJson json = node.IsMap() ? SortedJson::object() : SortedJson::array();
  for (const auto& item : node) {
    if (node.IsMap()) {
      json[item.first.Scalar()] = json_of(item.second, depth + 1);
    } else {
      json.push_back(json_of(item, depth + 1));
    }
  }
  return json;
}

void add_setting(const std::string& key, const YAML::Node& node, std::vector<FileSetting>& settings) {
  const auto add = [&](const YAML::Node& value) {
    settings.push_back({key, value.IsScalar() ? value.Scalar() : json_of(value).dump()});
  };
  if (key == "kv_cache_config" && node.IsMap()) {  // Several of its keys are flags of their own.
    for (const auto& item : node) add_setting(fmt::format("{}.{}", key, item.first.Scalar()), item.second, settings);
  } else if (node.IsSequence()) {
    for (const YAML::Node& item : node) add(item);
  } else if (!node.IsNull()) {
    add(node);
  }
}

}  // namespace

std::vector<FileSetting> read_config_file(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw UsageError(fmt::format("--config names {}, which cannot be read", path));
  try {
    const YAML::Node root = YAML::Load(file);
    if (!root.IsMap() && !root.IsNull()) throw YAML::Exception(root.Mark(), "it needs lines such as `port: 8000`");
    std::vector<FileSetting> settings;
    for (const auto& item : root) add_setting(item.first.Scalar(), item.second, settings);
    return settings;
  } catch (const std::exception& error) {
    throw UsageError(fmt::format("--config names {}, which is not valid: {}", path, error.what()));
  }
}

}  // namespace headrace
