// GET requests through the system's libcurl, which is loaded at the first of them.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "checkpoint/hub/settings.h"

namespace headrace::hub {

struct Response {
  long status = 0;
  std::map<std::string, std::string> headers;  // Of the last answer; the names are in lower case.
  std::string failure;                         // Why the transfer broke off, if it did.

  bool is_success() const { return status == 200 || status == 206; }
  std::string header(const std::string& name) const { return headers.contains(name) ? headers.at(name) : ""; }
};

// Gets each piece of a successful answer's body, and returns whether to go on. It must not throw.
using BodySink = std::function<bool(const Response& response, std::string_view bytes)>;

// Asks for the bytes from `first_byte` on, and follows redirects. The token goes only to the host and port of `url`.
// Thread-safe. Throws a SetupError if there is no libcurl.
Response http_get(const Settings& settings, const std::string& url, int64_t first_byte, const BodySink& sink);

// Percent-encodes all but letters, digits, "-._~" and the characters of `keep`.
std::string url_escape(std::string_view text, std::string_view keep = "");

}  // namespace headrace::hub
