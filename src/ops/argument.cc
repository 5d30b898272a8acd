#include "ops/argument.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <ranges>
#include <string>
#include <utility>

namespace headrace::ops {
namespace {

struct TypeFacts {
  std::string_view name;
  int bytes;
};

// In the order of Type.
constexpr TypeFacts kTypes[] = {{"nothing", 1}, {"float32", 4}, {"bfloat16", 2}, {"float16", 2},
                                {"int32", 4},   {"int64", 8},   {"uint8", 1},    {"bool", 1}};

std::string_view name_of(Type type) { return kTypes[static_cast<int>(type)].name; }
int bytes_of(Type type) { return kTypes[static_cast<int>(type)].bytes; }

std::string device_name(int device) { return device == kCpu ? "cpu" : fmt::format("cuda:{}", device); }

std::string describe(Extent extent) {
  if (extent.least == extent.most) return std::to_string(extent.least);
  if (extent.most < INT64_MAX) return fmt::format("{} to {}", extent.least, extent.most);
  return extent.least == 0 ? "any" : fmt::format("{} or more", extent.least);
}

}  // namespace

void refuse(std::string_view name, std::string_view reason) {
  throw InvalidArgument(fmt::format("{}: {}", name, reason));
}

const Argument& Argument::beside_pool(int device) const {
  if (!*this) refuse("is required");
  if (tensor_.device != device) {
    refuse(fmt::format("is on {}, but the state is on {}", device_name(tensor_.device), device_name(device)));
  }
  return *this;
}

const Argument& Argument::of_type(std::initializer_list<Type> types) const {
  if (!std::ranges::contains(types, tensor_.type)) {
    refuse(fmt::format("expected {}, got {}", fmt::join(std::views::transform(types, name_of), " or "),
                       name_of(tensor_.type)));
  }
  return aligned(bytes_of(tensor_.type));
}

const Argument& Argument::of_shape(std::initializer_list<Extent> extents) const {
  if (tensor_.rank < 0 || tensor_.rank > kMaxRank) refuse(fmt::format("has rank {}", tensor_.rank));
  const auto fits = [](int64_t size, Extent extent) { return extent.least <= size && size <= extent.most; };
  if (!std::ranges::equal(shape(), extents, fits)) {
    refuse(
        fmt::format("expected shape [{}], got {}", fmt::join(std::views::transform(extents, describe), ", "), shape()));
  }
  if (tensor_.data == nullptr && size_from(0) > 0) refuse("has no data");
  return *this;
}

const Argument& Argument::contiguous_from(int dimension) const {
  if (size_from(0) == 0) return *this;
  for (int i = dimension; i < tensor_.rank; ++i) {
    if (tensor_.shape[i] > 1 && tensor_.strides[i] != size_from(i + 1)) {
      refuse_strides(dimension == 0 ? "must be contiguous"
                                    : fmt::format("must be contiguous from dimension {} on", dimension));
    }
  }
  return *this;
}

const Argument& Argument::without_overlap() const {
  if (size_from(0) == 0) return *this;
  int inner = 1;
  int outer = 0;
  if (tensor_.strides[inner] > tensor_.strides[outer]) std::swap(inner, outer);
  int64_t span = size_from(2);
  for (const int i : {inner, outer}) {
    if (tensor_.shape[i] > 1 && tensor_.strides[i] < span) refuse_strides("must not overlap itself");
    span += (tensor_.shape[i] - 1) * tensor_.strides[i];
  }
  return *this;
}

const Argument& Argument::aligned(int bytes, int dimensions) const {
  if (reinterpret_cast<uintptr_t>(tensor_.data) % bytes != 0) {
    refuse(fmt::format("its address must be aligned to {} bytes", bytes));
  }
  for (int i = 0; i < dimensions; ++i) {
    if (tensor_.shape[i] > 1 && tensor_.strides[i] * bytes_of(tensor_.type) % bytes != 0) {
      refuse_strides(fmt::format("its strides must be aligned to {} bytes", bytes));
    }
  }
  return *this;
}

int64_t Argument::size_from(int dimension) const {
  return std::reduce(shape().begin() + dimension, shape().end(), int64_t{1}, std::multiplies());
}

void Argument::refuse_strides(std::string_view expected) const {
  refuse(fmt::format("{}, got shape {} with strides {}", expected, shape(),
                     std::span(tensor_.strides).first(tensor_.rank)));
}

}  // namespace headrace::ops
