#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "server/http.h"

namespace headrace {

// A failure as the client sees it. Most start as a RequestError, which is a 400.
class ApiError : public std::runtime_error {
 public:
  ApiError(int status, const std::string& message, std::string field = {})
      : std::runtime_error(message), status_(status), field_(std::move(field)) {}

  // `{"error": {message, type, param, code}}`, with the status as the code.
  HttpResponse response() const;

 private:
  int status_;
  std::string field_;
};

}  // namespace headrace
