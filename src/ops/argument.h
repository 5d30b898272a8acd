#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

#include "headrace/ops.h"

namespace headrace::ops {

// Throws InvalidArgument.
[[noreturn]] void refuse(std::string_view name, std::string_view reason);

// One dimension of an expected shape.
struct Extent {
  Extent(int64_t exactly) : least(exactly), most(exactly) {}
  Extent(int64_t least, int64_t most) : least(least), most(most) {}

  int64_t least, most;
};

inline Extent at_least(int64_t least) { return {least, INT64_MAX}; }

// A tensor with the name that its caller knows it by. Each check throws InvalidArgument or returns the argument.
class Argument {
 public:
  Argument(std::string_view name, const Tensor& tensor) : name_(name), tensor_(tensor) {}

  explicit operator bool() const { return tensor_.type != Type::kAbsent; }
  const Tensor* operator->() const { return &tensor_; }

  [[noreturn]] void refuse(std::string_view reason) const { ops::refuse(name_, reason); }

  // The pool decides where a call runs.
  const Argument& beside_pool(int device) const;
  const Argument& of_type(std::initializer_list<Type> types) const;
  const Argument& of_shape(std::initializer_list<Extent> extents) const;
  const Argument& contiguous_from(int dimension) const;
  // The two leading dimensions, in either order, step past one another's elements.
  const Argument& without_overlap() const;
  // The address, and the strides of the first `dimensions`.
  const Argument& aligned(int bytes, int dimensions = 0) const;

  // The number of elements in the dimensions from this one on.
  int64_t size_from(int dimension) const;

 private:
  [[noreturn]] void refuse_strides(std::string_view expected) const;
  std::span<const int64_t> shape() const { return std::span(tensor_.shape).first(tensor_.rank); }

  std::string_view name_;
  const Tensor& tensor_;
};

}  // namespace headrace::ops
