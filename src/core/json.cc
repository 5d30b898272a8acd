#include "core/json.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/mapped_file.h"

namespace headrace {

SortedJson read_json_file(const std::filesystem::path& path) {
  const MappedFile file(path);
  try {
    return SortedJson::parse(file.text());
  } catch (const SortedJson::exception& error) {
    throw SetupError(fmt::format("{} is not valid JSON: {}", path.string(), error.what()));
  }
}

}  // namespace headrace
