#include "server/api_error.h"

#include <algorithm>
#include <array>

#include "server/json_writer.h"

namespace headrace {
namespace {

struct ErrorTypes {
  int status;
  std::array<const char*, 3> by_dialect;
};

constexpr std::array kErrorTypes{
    ErrorTypes{400, {"BadRequestError", "invalid_request_error", "invalid_request_error"}},
    ErrorTypes{401, {"AuthenticationError", "invalid_request_error", "authentication_error"}},
    ErrorTypes{404, {"NotFoundError", "invalid_request_error", "not_found_error"}},
    ErrorTypes{413, {"BadRequestError", "invalid_request_error", "request_too_large"}},
    ErrorTypes{429, {"RateLimitError", "rate_limit_error", "rate_limit_error"}},
    ErrorTypes{500, {"InternalServerError", "server_error", "api_error"}},
    ErrorTypes{503, {"ServiceUnavailableError", "server_error", "overloaded_error"}},
};

// A status without a row has the type of its hundred.
const char* error_type(int status, Dialect dialect) {
  const auto* row = std::ranges::find(kErrorTypes, status, &ErrorTypes::status);
  if (row == kErrorTypes.end()) return error_type(status < 500 ? 400 : 500, dialect);
  return row->by_dialect[static_cast<size_t>(dialect)];
}

}  // namespace

Dialect dialect_of(std::string_view path) {
  if (path.starts_with("/v1/responses")) return Dialect::kResponses;
  return path.starts_with("/v1/messages") ? Dialect::kAnthropic : Dialect::kCompletions;
}

HttpResponse ApiError::response(Dialect dialect) const {
  HttpResponse response{.status = status_};
  JsonWriter json(response.body);
  json.begin_object();
  if (dialect == Dialect::kAnthropic) json.member("type", "error");
  json.key("error").begin_object().member("message", what()).member("type", error_type(status_, dialect));
  if (dialect != Dialect::kAnthropic) json.member("param", field_.empty() ? std::nullopt : std::optional(field_));
  if (dialect == Dialect::kCompletions) json.member("code", status_);
  if (dialect == Dialect::kResponses) json.member("code", code_);
  json.end_object().end_object();
  return response;
}

}  // namespace headrace
