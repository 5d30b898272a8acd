#include "server/api_error.h"

#include <optional>

#include "server/json_writer.h"

namespace headrace {
namespace {

const char* error_type(int status) {
  if (status == 404) return "NotFoundError";
  if (status == 503) return "ServiceUnavailableError";
  return status < 500 ? "BadRequestError" : "InternalServerError";
}

}  // namespace

HttpResponse ApiError::response() const {
  HttpResponse response{.status = status_};
  JsonWriter json(response.body);
  json.begin_object().key("error").begin_object();
  json.member("message", what()).member("type", error_type(status_));
  json.member("param", field_.empty() ? std::nullopt : std::optional(field_)).member("code", status_);
  json.end_object().end_object();
  return response;
}

}  // namespace headrace
