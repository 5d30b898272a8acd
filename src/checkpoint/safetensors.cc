#include "checkpoint/safetensors.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>
#include <span>
#include <utility>

#include "checkpoint/inside.h"
#include "core/error.h"
#include "core/json.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kLargestHeader = 100'000'000;  // The format's own limit.
constexpr std::string_view kTruncated = "the file is cut short or damaged, so download it again";

[[noreturn]] void refuse(const fs::path& path, std::string_view problem) {
  throw SetupError(fmt::format("{}: {}", path.string(), problem));
}

std::optional<DType> parse_dtype(std::string_view name) {
  if (name == "BF16") return DType::kBFloat16;
  if (name == "F16") return DType::kFloat16;
  if (name == "F32") return DType::kFloat32;
  return std::nullopt;
}

// 0 for a type that is never read.
int element_size(std::string_view name) {
  if (const std::optional<DType> dtype = parse_dtype(name)) return size_of(*dtype);
  if (name == "F8_E4M3" || name == "U8") return 1;
  return name == "I32" ? 4 : name == "I64" ? 8 : 0;
}

// The list under `key`, if it is a list of counts.
std::optional<std::vector<int64_t>> parse_counts(const SortedJson& entry, std::string_view key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  std::vector<int64_t> counts;
  for (const SortedJson& count : *list) {
    if (!count.is_number_unsigned() || !std::in_range<int64_t>(count.get<uint64_t>())) return std::nullopt;
    counts.push_back(count.get<int64_t>());
  }
  return counts;
}

bool fills(const Shape& shape, int size, int64_t bytes) {
  int64_t needed = size;
  for (const int64_t extent : shape) {
    if (__builtin_mul_overflow(needed, extent, &needed)) return false;
  }
  return needed == bytes;
}

StoredTensor parse_tensor(const fs::path& path, const std::string& name, const SortedJson& entry,
                          std::span<const std::byte> data) {
  const auto type = entry.find("dtype");
  std::optional<Shape> shape = parse_counts(entry, "shape");
  const auto offsets = parse_counts(entry, "data_offsets");
  if (type == entry.end() || !type->is_string() || !shape || !offsets || offsets->size() != 2 ||
      offsets->front() > offsets->back()) {
    refuse(path, fmt::format("tensor {:?} lacks a valid dtype, shape or data_offsets", name));
  }
  if (offsets->back() > std::ssize(data)) {
    refuse(path, fmt::format("tensor {:?} ends at byte {} of the data, which has only {}; {}", name, offsets->back(),
                             data.size(), kTruncated));
  }
  const auto& type_name = type->get_ref<const std::string&>();
  const int size = element_size(type_name);
  if (const int64_t bytes = offsets->back() - offsets->front(); size > 0 && !fills(*shape, size, bytes)) {
    refuse(path,
           fmt::format("tensor {:?} has {} bytes, which is not the size of {} {}", name, bytes, type_name, *shape));
  }
  return {name, type_name, parse_dtype(type_name), *std::move(shape), data.data() + offsets->front()};
}

std::vector<fs::path> read_index(const fs::path& path) {
  const SortedJson index = read_json_file(path);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object()) refuse(path, "weight_map is missing, or is not an object");
  std::set<std::string> names;
  for (const auto& [tensor, name] : map->get_ref<const SortedJson::object_t&>()) {
    if (!name.is_string()) refuse(path, fmt::format("weight_map gives no file name for tensor {:?}", tensor));
    names.insert(name.get_ref<const std::string&>());
  }
  std::vector<fs::path> shards;
  for (const std::string& name : names) {
    if (!is_inside(name)) refuse(path, fmt::format("the shard {:?} is not inside the model's folder", name));
    shards.push_back(path.parent_path() / name);
  }
  return shards;
}

}  // namespace

SafetensorsFile::SafetensorsFile(fs::path location) : path(std::move(location)), file(path) {
  uint64_t header_bytes = 0;
  if (file.bytes().size() < sizeof(header_bytes)) refuse(path, fmt::format("there is no header; {}", kTruncated));
  std::memcpy(&header_bytes, file.bytes().data(), sizeof(header_bytes));
  const std::span<const std::byte> rest = file.bytes().subspan(sizeof(header_bytes));
  if (header_bytes > kLargestHeader) refuse(path, "this is not a safetensors file");
  if (header_bytes > rest.size()) {
    refuse(path, fmt::format("the header has only {} of its {} bytes; {}", rest.size(), header_bytes, kTruncated));
  }

  const SortedJson header =
      SortedJson::parse(file.text().substr(sizeof(header_bytes), header_bytes), nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) refuse(path, fmt::format("the header is not a JSON object; {}", kTruncated));
  for (const auto& [name, entry] : header.get_ref<const SortedJson::object_t&>()) {
    if (name != "__metadata__") tensors.push_back(parse_tensor(path, name, entry, rest.subspan(header_bytes)));
  }
}

std::vector<fs::path> find_weight_files(const fs::path& folder) {
  if (fs::path single = folder / "model.safetensors"; fs::exists(single)) return {std::move(single)};
  if (const fs::path index = folder / "model.safetensors.index.json"; fs::exists(index)) return read_index(index);
  return {};
}

}  // namespace headrace
