// Values as bytes, for ranks that run one build.
//
// A plain value is its bytes, at its own alignment. A list is its length and its elements, an optional a flag and its
// value, and a variant its index and its value. A struct that holds any of these is its Fields, in their order.
#pragma once

#include <cstdint>
#include <cstring>
#include <filesystem>
#include <memory>
#include <optional>
#include <ranges>
#include <span>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "ranks/world.h"

namespace headrace::ranks {

// A specialisation has `static auto of(auto& value)`, which ties the fields that travel. It takes them from a
// structured binding, so that a field that is added to the struct cannot be forgotten.
template <typename T>
struct Fields {};

template <typename T>
concept Composite = requires(T& value) { Fields<T>::of(value); };

template <typename T>
concept Plain = std::is_trivially_copyable_v<T> && !Composite<T> && !std::ranges::range<T>;

inline size_t aligned(size_t offset, size_t alignment) { return (offset + alignment - 1) / alignment * alignment; }

class Writer {
 public:
  template <Plain T>
  void write(const T& value) {
    append(std::span(&value, 1));
  }

  template <Composite T>
  void write(const T& value) {
    std::apply([&](const auto&... fields) { (write(fields), ...); }, Fields<T>::of(value));
  }

  template <std::ranges::contiguous_range List>
  void write(const List& list) {
    write(uint64_t{list.size()});
    if constexpr (Plain<std::ranges::range_value_t<List>>) {
      append(std::span(list));
    } else {
      for (const auto& element : list) write(element);
    }
  }

  template <typename T>
  void write(const std::optional<T>& value) {
    write(value.has_value());
    if (value) write(*value);
  }

  template <typename... Kinds>
  void write(const std::variant<Kinds...>& value) {
    write(static_cast<uint8_t>(value.index()));
    std::visit([&](const auto& kind) { write(kind); }, value);
  }

  void write(const std::filesystem::path& path) { write(path.native()); }

  bool empty() const { return bytes_.empty(); }
  std::shared_ptr<const Bytes> take() { return std::make_shared<const Bytes>(std::exchange(bytes_, {})); }

 private:
  template <typename T>
  void append(std::span<const T> values) {
    bytes_.resize(aligned(bytes_.size(), alignof(T)));
    const std::span<const std::byte> bytes = std::as_bytes(values);
    bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
  }

  Bytes bytes_;
};

// The spans that it gives live as long as it and the message do. It throws where a message ends too soon.
class Reader {
 public:
  explicit Reader(const Bytes& message) : message_(message) {}

  bool done() const { return offset_ == message_.size(); }

  template <typename T>
  T next() {
    T value{};
    read(value);
    return value;
  }

 private:
  template <Plain T>
  void read(T& value) {
    value = view<T>(1).front();
  }

  template <Composite T>
  void read(T& value) {
    std::apply([&](auto&... fields) { (read(fields), ...); }, Fields<T>::of(value));
  }

  template <typename T>
  void read(std::span<const T>& list) {
    const auto count = next<uint64_t>();
    if constexpr (Plain<T>) {
      list = view<T>(count);
    } else {
      const auto elements = std::make_shared<std::vector<T>>();
      while (elements->size() < count) elements->push_back(next<T>());
      kept_.push_back(elements);
      list = *elements;
    }
  }

  template <typename T>
  void read(std::vector<T>& list) {
    const auto elements = next<std::span<const T>>();
    list.assign(elements.begin(), elements.end());
  }

  void read(std::string& text) {
    const auto characters = next<std::span<const char>>();
    text.assign(characters.begin(), characters.end());
  }

  void read(std::filesystem::path& path) { path = next<std::string>(); }

  template <typename T>
  void read(std::optional<T>& value) {
    value = next<bool>() ? std::optional(next<T>()) : std::nullopt;
  }

  template <typename... Kinds>
  void read(std::variant<Kinds...>& value) {
    int index = next<uint8_t>();
    expect(index < static_cast<int>(sizeof...(Kinds)));
    ((index-- == 0 ? read(value.template emplace<Kinds>()) : void()), ...);
  }

  template <typename T>
  std::span<const T> view(uint64_t count) {
    const size_t start = aligned(offset_, alignof(T));
    expect(start <= message_.size() && count <= (message_.size() - start) / sizeof(T));
    offset_ = start + count * sizeof(T);
    return {reinterpret_cast<const T*>(message_.data() + start), count};
  }

  static void expect(bool holds) {
    if (!holds) throw std::runtime_error("a message from another rank is malformed");
  }

  const Bytes& message_;
  size_t offset_ = 0;
  std::vector<std::shared_ptr<void>> kept_;
};

template <typename T>
std::shared_ptr<const Bytes> encode(const T& value) {
  Writer writer;
  writer.write(value);
  return writer.take();
}

// For a value without spans.
template <typename T>
T decode(const Bytes& message) {
  return Reader(message).next<T>();
}

}  // namespace headrace::ranks
