#include "checkpoint/hub/settings.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <initializer_list>
#include <string_view>

namespace headrace::hub {
namespace {

namespace fs = std::filesystem;

// The first of these variables that has a value.
std::string variable(std::initializer_list<const char*> names, const std::string& otherwise = "") {
  for (const char* name : names) {
    const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets variables.
    if (value != nullptr && *value != '\0') return value;
  }
  return otherwise;
}

fs::path path_variable(std::initializer_list<const char*> names, const fs::path& otherwise) {
  const std::string value = variable(names, otherwise);
  return value.starts_with("~/") ? variable({"HOME"}) + value.substr(1) : value;
}

std::string read_token(const fs::path& home) {
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (token.empty()) std::ifstream(path_variable({"HF_TOKEN_PATH"}, home / "token")) >> token;
  // It goes into a header. This also drops an editor's byte-order mark and line ends.
  std::erase_if(token, [](unsigned char byte) { return byte <= ' ' || byte > '~'; });
  return token;
}

bool is_true(std::string value) {
  std::ranges::transform(value, value.begin(), [](unsigned char letter) { return std::toupper(letter); });
  return value == "1" || value == "ON" || value == "YES" || value == "TRUE";
}

}  // namespace

Settings Settings::from_environment() {
  const fs::path home = path_variable({"HF_HOME"}, path_variable({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface");
  std::string endpoint = variable({"HF_ENDPOINT"}, "https://huggingface.co");
  while (endpoint.ends_with('/')) endpoint.pop_back();
  const std::string timeout = variable({"HF_HUB_DOWNLOAD_TIMEOUT"});
  int seconds = 30;
  std::from_chars(timeout.data(), timeout.data() + timeout.size(), seconds);

  return {.endpoint = endpoint,
          .cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"),
          .token = read_token(home),
          .ca_file = variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}),
          .ca_folder = variable({"SSL_CERT_DIR"}),
          .stall_limit = std::chrono::seconds(seconds),
          .offline = is_true(variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}))};
}

}  // namespace headrace::hub
