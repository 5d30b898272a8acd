#include "models/model_folder.h"

#include <fmt/ranges.h>

#include <array>
#include <nlohmann/json.hpp>
#include <numeric>

#include "blocks/inventory.h"
#include "core/json.h"

namespace headrace {
namespace {

Shape plain_shape(const Weight& weight) {
  if (weight.name.ends_with("A_log")) return {1, 1, weight.cols, 1};
  if (weight.name.ends_with("conv1d.weight")) return {weight.rows, 1, weight.cols};
  const bool is_vector = weight.rows == 1 && !weight.name.ends_with("proj.weight");
  return is_vector ? Shape{weight.cols} : Shape{weight.rows, weight.cols};
}

}  // namespace

int64_t TensorType::elements() const { return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()); }

int64_t TensorType::bytes() const { return elements() * (type.ends_with("32") ? 4 : type.ends_with("16") ? 2 : 1); }

void add_tensors(Tensors& tensors, const Weight& weight) {
  const std::string& name = weight.name;
  const std::array<int32_t, 2> shape = {weight.rows, weight.cols};
  const auto [rows, cols] = shape;
  switch (weight.format) {
    case WeightFormat::kFloat32:
    case WeightFormat::kBFloat16:
      tensors[name] = {"BF16", plain_shape(weight)};
      break;
    case WeightFormat::kFp8Block:
      tensors[name] = {"F8_E4M3", {rows, cols}};
      tensors[name + "_scale_inv"] = {"F32", {ceil_div(rows, 128), ceil_div(cols, 128)}};
      break;
    case WeightFormat::kFp8Channel:
      tensors[name] = {"F8_E4M3", {rows, cols}};
      tensors[name + "_scale"] = {"BF16", {rows, 1}};
      break;
    case WeightFormat::kInt4:
      tensors[name + "_packed"] = {"I32", {rows, cols / 8}};
      tensors[name + "_scale"] = {"BF16", {rows, cols / 32}};
      tensors[name + "_shape"] = {"I32", {2}, std::string(reinterpret_cast<const char*>(shape.data()), sizeof(shape))};
      break;
    case WeightFormat::kMxfp4:
      tensors[name + "_packed"] = {"U8", {rows, cols / 2}};
      tensors[name + "_scale"] = {"U8", {rows, cols / 32}};
  }
}

Tensors tensors_of(const Model& model) {
  Tensors tensors;
  for (const Weight* weight : weights_of(model)) add_tensors(tensors, *weight);
  return tensors;
}

int64_t resident_bytes_of(const Model& model) {
  int64_t bytes = 0;
  for (const Weight* weight : weights_of(model)) bytes += resident_bytes(*weight);
  return bytes;
}

void write_config(const TestFolder& folder, std::string_view base, std::string_view patch) {
  SortedJson config = SortedJson::parse(base);
  config.merge_patch(SortedJson::parse(patch));
  folder.write("config.json", config.dump());
}

Model ModelFolder::dummy(bool quantize) const {
  return load_model(folder.path(), {.quantize_fp8 = quantize, .dummy_weights = true});
}

void write_tensors(const TestFolder& folder, const Tensors& tensors) {
  std::string header = R"({"__metadata__":{})";
  std::string data;
  int64_t end = 0;
  for (const auto& [name, tensor] : tensors) {
    const int64_t start = std::ssize(data);
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", name, tensor.type,
                          tensor.shape, start, start + tensor.bytes());
    data += tensor.content;
    end = std::max(end, start + tensor.bytes());
  }
  const auto path = folder.write_safetensors("model.safetensors", header + "}", data);
  std::filesystem::resize_file(path, std::filesystem::file_size(path) + end);
}

Model ModelFolder::load(const Tensors& tensors) const {
  write_tensors(folder, tensors);
  return load_model(folder.path(), {});
}

void ModelFolder::expect_refusals(std::string_view base,
                                  std::initializer_list<std::pair<const char*, const char*>> cases) const {
  for (const auto& [patch, message] : cases) {
    configure(base, patch);
    EXPECT_THAT([&] { dummy(); }, is_refused_with("config.json: ", message)) << patch;
  }
}

}  // namespace headrace
