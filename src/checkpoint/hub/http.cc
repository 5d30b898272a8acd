#include "checkpoint/hub/http.h"

#include <curl/curl.h>
#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <memory>

#include "core/error.h"

namespace headrace::hub {
namespace {

class Curl {
  void* library_ = open_library();

  static void* open_library() {
    for (const char* name : {"libcurl.so.4", "libcurl-gnutls.so.4"}) {
      if (void* library = ::dlopen(name, RTLD_NOW | RTLD_LOCAL)) return library;
    }
    throw SetupError("downloading needs libcurl; install it (libcurl4 on Debian and Ubuntu), or pass a model's folder");
  }

  template <typename Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(::dlsym(library_, name));
  }

  Curl() { find<decltype(curl_global_init)>("curl_global_init")(CURL_GLOBAL_DEFAULT); }

 public:
  static const Curl& instance() {
    static const Curl curl;
    return curl;
  }

  decltype(&curl_easy_init) create = find<decltype(curl_easy_init)>("curl_easy_init");
  decltype(&curl_easy_cleanup) destroy = find<decltype(curl_easy_cleanup)>("curl_easy_cleanup");
  decltype(&curl_easy_setopt) set = find<decltype(curl_easy_setopt)>("curl_easy_setopt");
  decltype(&curl_easy_getinfo) get = find<decltype(curl_easy_getinfo)>("curl_easy_getinfo");
  decltype(&curl_easy_perform) perform = find<decltype(curl_easy_perform)>("curl_easy_perform");
  decltype(&curl_easy_strerror) describe = find<decltype(curl_easy_strerror)>("curl_easy_strerror");
};

struct Transfer {
  CURL* handle;
  const BodySink* sink;
  Response response;
};

size_t on_header(const char* data, size_t /*one*/, size_t size, void* context) {
  Transfer& transfer = *static_cast<Transfer*>(context);
  std::string_view line(data, size);
  line = line.substr(0, line.find_last_not_of(" \r\n") + 1);
  if (line.starts_with("HTTP/")) {
    transfer.response.headers.clear();
  } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
    std::string name(line.substr(0, colon));
    std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
    transfer.response.headers[name] = line.substr(std::min(line.find_first_not_of(' ', colon + 1), line.size()));
  }
  Curl::instance().get(transfer.handle, CURLINFO_RESPONSE_CODE, &transfer.response.status);
  return size;
}

size_t on_body(const char* data, size_t /*one*/, size_t size, void* context) {
  const Transfer& transfer = *static_cast<Transfer*>(context);
  return !transfer.response.is_success() || (*transfer.sink)(transfer.response, {data, size}) ? size : 0;
}

void apply_settings(const Curl& curl, CURL* handle, const Settings& settings) {
  curl.set(handle, CURLOPT_USERAGENT, "headrace");
  curl.set(handle, CURLOPT_NOSIGNAL, 1L);
  curl.set(handle, CURLOPT_FOLLOWLOCATION, 1L);
  curl.set(handle, CURLOPT_MAXREDIRS, 10L);
  curl.set(handle, CURLOPT_PROTOCOLS_STR, "http,https");
  curl.set(handle, CURLOPT_BUFFERSIZE, 512L << 10);
  curl.set(handle, CURLOPT_CONNECTTIMEOUT, 10L);
  curl.set(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl.set(handle, CURLOPT_LOW_SPEED_TIME, static_cast<long>(settings.stall_limit.count()));
  if (!settings.ca_file.empty()) curl.set(handle, CURLOPT_CAINFO, settings.ca_file.c_str());
  if (!settings.ca_folder.empty()) curl.set(handle, CURLOPT_CAPATH, settings.ca_folder.c_str());
  if (!settings.token.empty()) {
    curl.set(handle, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl.set(handle, CURLOPT_XOAUTH2_BEARER, settings.token.c_str());
  }
}

}  // namespace

Response http_get(const Settings& settings, const std::string& url, int64_t first_byte, const BodySink& sink) {
  const Curl& curl = Curl::instance();
  std::array<char, CURL_ERROR_SIZE> detail{};
  const std::unique_ptr<CURL, decltype(curl.destroy)> handle(curl.create(), curl.destroy);
  Transfer transfer{.handle = handle.get(), .sink = &sink, .response = {}};

  apply_settings(curl, handle.get(), settings);
  curl.set(handle.get(), CURLOPT_URL, url.c_str());
  if (first_byte > 0) curl.set(handle.get(), CURLOPT_RANGE, fmt::format("{}-", first_byte).c_str());
  curl.set(handle.get(), CURLOPT_ERRORBUFFER, detail.data());
  curl.set(handle.get(), CURLOPT_HEADERFUNCTION, on_header);
  curl.set(handle.get(), CURLOPT_HEADERDATA, &transfer);
  curl.set(handle.get(), CURLOPT_WRITEFUNCTION, on_body);
  curl.set(handle.get(), CURLOPT_WRITEDATA, &transfer);
  if (const CURLcode code = curl.perform(handle.get()); code != CURLE_OK) {
    transfer.response.failure = detail[0] != '\0' ? detail.data() : curl.describe(code);
  }
  return transfer.response;
}

std::string url_escape(std::string_view text, std::string_view keep) {
  std::string result;
  for (const char byte : text) {
    const bool is_plain = std::isalnum(static_cast<unsigned char>(byte)) != 0 ||
                          std::string_view("-._~").contains(byte) || keep.contains(byte);
    result += is_plain ? std::string(1, byte) : fmt::format("%{:02X}", static_cast<unsigned char>(byte));
  }
  return result;
}

}  // namespace headrace::hub
