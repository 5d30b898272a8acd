#include "checkpoint/checkpoint.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <system_error>

#include "core/error.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// Explains that `folder` lacks `wanted`, and names the other format that it holds, if any.
[[noreturn]] void refuse_folder(const fs::path& folder, std::string_view wanted) {
  std::error_code cause;
  const fs::directory_iterator entries(folder, cause);
  if (cause) throw SetupError(fmt::format("cannot read the model's folder {}: {}", folder.string(), cause.message()));
  std::string advice;
  for (const fs::directory_entry& entry : entries) {
    const std::string name = entry.path().filename().string();
    if (name.ends_with(".gguf")) {
      advice = "; Headrace does not read GGUF files, so use the model's safetensors release";
    } else if (name.ends_with(".pth") || (name.ends_with(".bin") && name.starts_with("pytorch_model"))) {
      advice = "; Headrace does not read PyTorch's .bin or .pth files, so save the model as safetensors";
    }
  }
  throw SetupError(fmt::format("{} has no {}{}", folder.string(), wanted, advice));
}

// `data` need not be aligned.
template <typename Integer>
std::vector<int64_t> read_integers(const std::byte* data, int64_t count) {
  std::vector<Integer> stored(count);
  std::memcpy(stored.data(), data, count * sizeof(Integer));
  return {stored.begin(), stored.end()};
}

}  // namespace

Config read_model_config(const fs::path& folder) {
  const fs::path path = folder / "config.json";
  std::error_code cause;
  if (!fs::exists(path, cause)) refuse_folder(folder, "config.json");
  return Config::read(path);
}

Checkpoint::Checkpoint(const fs::path& folder) : folder_(folder) {
  for (const fs::path& path : find_weight_files(folder)) files_.emplace_back(path);
  if (files_.empty()) refuse_folder(folder, "weights in model.safetensors or model.safetensors.index.json");
  for (const SafetensorsFile& file : files_) {
    for (const StoredTensor& tensor : file.tensors) {
      const auto [entry, is_new] = ledger_.try_emplace(tensor.name, Entry{&file, &tensor});
      if (!is_new) {
        throw SetupError(fmt::format("{}: tensor {:?} is also stored in {}", file.path.string(), tensor.name,
                                     entry->second.file->path.string()));
      }
    }
  }
}

const StoredTensor* Checkpoint::find(std::string_view name) const {
  const auto found = ledger_.find(name);
  return found == ledger_.end() ? nullptr : found->second.tensor;
}

const StoredTensor& Checkpoint::take(std::string_view name, const Shape& shape, std::string_view type_name) {
  const auto found = ledger_.find(name);
  if (found == ledger_.end()) {
    throw SetupError(fmt::format("{}: tensor {:?} is missing; config.json calls for it, with shape {}",
                                 folder_.string(), name, shape));
  }
  auto& [file, tensor, used] = found->second;
  invariant(!used, "a model takes each tensor once");
  used = true;
  if (type_name.empty() ? !tensor->dtype : tensor->type_name != type_name) {
    throw SetupError(fmt::format("{}: tensor {:?} has type {:?}, but config.json calls for {}", file->path.string(),
                                 name, tensor->type_name, type_name.empty() ? "BF16, F16 or F32" : type_name));
  }
  if (tensor->shape != shape) {
    throw SetupError(fmt::format("{}: tensor {:?} has shape {}, but config.json calls for {}", file->path.string(),
                                 name, tensor->shape, shape));
  }
  return *tensor;
}

std::vector<int64_t> Checkpoint::take_integers(std::string_view name, int64_t count) {
  const StoredTensor* found = find(name);
  const bool is_long = found != nullptr && found->type_name == "I64";
  const std::byte* data = take(name, {count}, is_long ? "I64" : "I32").data;
  return is_long ? read_integers<int64_t>(data, count) : read_integers<int32_t>(data, count);
}

void Checkpoint::spare(std::string_view name) {
  if (const auto found = ledger_.find(name); found != ledger_.end()) found->second.used = true;
}

void Checkpoint::spare_all(std::string_view prefix) {
  for (auto& [name, entry] : ledger_) entry.used |= name.starts_with(prefix);
}

void Checkpoint::check_all_used() const {
  const auto unused = std::ranges::count_if(ledger_, [](const auto& entry) { return !entry.second.used; });
  if (unused == 0) return;
  for (const SafetensorsFile& file : files_) {
    for (const StoredTensor& tensor : file.tensors) {
      if (ledger_.at(tensor.name).used) continue;
      throw SetupError(fmt::format("{}: tensor {:?} has no place in the model that config.json describes{}",
                                   file.path.string(), tensor.name,
                                   unused > 1 ? fmt::format(", and neither have {} more", unused - 1) : ""));
    }
  }
}

}  // namespace headrace
