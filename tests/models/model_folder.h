// A model's folder whose tensors have names, types and shapes, but take no space.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "checkpoint/safetensors.h"
#include "checkpoint/test_folder.h"
#include "models/load.h"

namespace headrace {

struct TensorType {
  std::string type;
  Shape shape;
  std::string content = {};  // Its first bytes, where they matter.

  int64_t elements() const;
  int64_t bytes() const;
};

using Tensors = std::map<std::string, TensorType>;

// The weight as the published checkpoints would store it in its format.
void add_tensors(Tensors& tensors, const Weight& weight);
Tensors tensors_of(const Model& model);

int64_t resident_bytes_of(const Model& model);

// `patch` is a JSON merge patch.
void write_config(const TestFolder& folder, std::string_view base, std::string_view patch = "{}");

// Writes a sparse file, in which the tensors overlap.
void write_tensors(const TestFolder& folder, const Tensors& tensors);

class ModelFolder : public testing::Test {
 protected:
  void configure(std::string_view base, std::string_view patch = "{}") const { write_config(folder, base, patch); }
  Model dummy(bool quantize = false) const;
  Model load(const Tensors& tensors) const;
  void expect_refusals(std::string_view base, std::initializer_list<std::pair<const char*, const char*>> cases) const;

  TestFolder folder;
};

}  // namespace headrace
