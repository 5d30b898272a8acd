// Errors, sorted by who can act on them.
#pragma once

#include <source_location>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace headrace {

// The operator can fix it: a flag, a checkpoint, the machine. The message names the cause and the next step.
class SetupError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The client can fix it. It fails one request, and names the request's field that is at fault.
class RequestError : public std::runtime_error {
 public:
  RequestError(std::string field, const std::string& message) : std::runtime_error(message), field_(std::move(field)) {}

  const std::string& field() const { return field_; }

 private:
  std::string field_;
};

// Only a bug gets here. Prints the place and stops the process.
[[noreturn]] void broken_invariant(std::string_view what, std::source_location where = std::source_location::current());

inline void invariant(bool holds, std::string_view what, std::source_location where = std::source_location::current()) {
  if (!holds) [[unlikely]] {
    broken_invariant(what, where);
  }
}

}  // namespace headrace
