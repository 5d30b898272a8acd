#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "server/http.h"

namespace headrace {

enum class Dialect : uint8_t { kCompletions, kResponses, kAnthropic };

// That of a route, or of a path below it. All other paths speak as completions do.
Dialect dialect_of(std::string_view path);

// A failure as the client sees it. Most start as a RequestError, which is a 400.
class ApiError : public std::runtime_error {
 public:
  ApiError(int status, const std::string& message, std::string field = {}, std::optional<const char*> code = {})
      : std::runtime_error(message), status_(status), field_(std::move(field)), code_(code) {}

  int status() const { return status_; }
  std::optional<const char*> code() const { return code_; }  // Only the Responses API shows it.

  HttpResponse response(Dialect dialect) const;

 private:
  int status_;
  std::string field_;
  std::optional<const char*> code_;
};

}  // namespace headrace
