#pragma once

#include <chrono>
#include <filesystem>
#include <string>

namespace headrace::hub {

// The environment, read as huggingface_hub reads it. libcurl reads the proxy variables itself.
struct Settings {
  std::string endpoint;  // Without a slash at the end.
  std::filesystem::path cache;
  std::string token;  // This and the next two may be empty.
  std::string ca_file;
  std::string ca_folder;
  std::chrono::seconds stall_limit{};
  bool offline = false;

  static Settings from_environment();
};

}  // namespace headrace::hub
