// A model's folder: its config, and its tensors with a ledger of their use.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"

namespace headrace {

// Reads config.json. Throws a SetupError that says what the folder holds instead, if that is a known mistake.
Config read_model_config(const std::filesystem::path& folder);

// Every tensor must be either taken once or declared spare, so that nothing in the files is silently left out.
// All failures are SetupErrors that name the file and the tensor.
class Checkpoint {
 public:
  // Maps the weight files, and reads only their headers.
  explicit Checkpoint(const std::filesystem::path& folder);

  bool contains(std::string_view name) const { return ledger_.contains(name); }
  const StoredTensor* find(std::string_view name) const;  // Null if it is not stored.

  // The tensor has this shape, and this type or else a dtype. Its data lives as long as the checkpoint.
  const StoredTensor& take(std::string_view name, const Shape& shape, std::string_view type_name = {});

  // Reads a list of I32 or I64.
  std::vector<int64_t> take_integers(std::string_view name, int64_t count);

  // Allows the tensor, or all whose names begin so, to be stored and not used.
  void spare(std::string_view name);
  void spare_all(std::string_view prefix);

  void check_all_used() const;

 private:
  struct Entry {
    const SafetensorsFile* file;
    const StoredTensor* tensor;
    bool used = false;
  };

  std::filesystem::path folder_;
  std::vector<SafetensorsFile> files_;
  std::unordered_map<std::string_view, Entry> ledger_;
};

}  // namespace headrace
