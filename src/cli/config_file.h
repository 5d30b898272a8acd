// The YAML file of --config, as vLLM and trtllm-serve take it.
#pragma once

#include <string>
#include <vector>

namespace headrace {

struct FileSetting {
  std::string key;    // A flag without its dashes.
  std::string value;  // As it would be typed: JSON for a map.
};

// A list gives a setting for each item, and a null gives none. Throws a UsageError that names the file.
std::vector<FileSetting> read_config_file(const std::string& path);

}  // namespace headrace
