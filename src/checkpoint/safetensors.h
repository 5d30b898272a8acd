// The safetensors format: an 8-byte length, a JSON header of that length, and then the tensors' bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/mapped_file.h"

namespace headrace {

using Shape = std::vector<int64_t>;

struct StoredTensor {
  std::string name;
  std::string type_name;       // As the header spells it.
  std::optional<DType> dtype;  // Absent for the types of codes, and for any other.
  Shape shape;
  const std::byte* data = nullptr;  // With a dtype, F8_E4M3, U8, I32 or I64, all the values lie inside the file.
};

// Tensors are only ever read, so they may overlap or leave gaps.
struct SafetensorsFile {
  // Maps the file and reads its header. Throws a SetupError that names the file, and the tensor if one is at fault.
  explicit SafetensorsFile(std::filesystem::path location);

  std::filesystem::path path;
  MappedFile file;
  std::vector<StoredTensor> tensors;
};

// The files that hold a folder's weights: model.safetensors, or else those that model.safetensors.index.json names.
// The list is empty if neither exists.
std::vector<std::filesystem::path> find_weight_files(const std::filesystem::path& folder);

}  // namespace headrace
