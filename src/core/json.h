// The project's JSON type, declared only. Files that look inside a value include <nlohmann/json.hpp>.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>

namespace headrace {

// Keeps the order of keys, which chat templates show to the model. Finding a key is linear in the object's size.
using Json = nlohmann::ordered_json;

// For files with large objects, such as a vocabulary or a tensor index.
using SortedJson = nlohmann::json;

// Throws a SetupError that names the file if it cannot be read or is not JSON.
SortedJson read_json_file(const std::filesystem::path& path);

}  // namespace headrace
