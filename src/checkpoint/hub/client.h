#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <stop_token>
#include <string>

#include "checkpoint/hub/http.h"
#include "checkpoint/hub/progress.h"
#include "checkpoint/hub/settings.h"

namespace headrace::hub {

struct RemoteFile {
  std::string name;
  std::string hash;  // The blob's name: SHA-256 for a file in large-file storage, else Git's object id.
  int64_t size = 0;
};

struct Listing {
  std::string commit;
  std::map<std::string, RemoteFile> files;  // By name.
};

// Speaks to the hub about one revision of one model. Failures are SetupErrors that say what to do. Thread-safe.
class Client {
 public:
  Client(Settings settings, std::string model, std::string revision);

  Listing list() const;

  // Brings `partial` from the size that it has to the file's, resuming after breaks. Returns false if told to stop.
  bool download(const std::string& commit, const RemoteFile& file, const std::filesystem::path& partial,
                ProgressBar& progress, const std::stop_token& stop) const;

 private:
  Response get_text(const std::string& url, std::string& text) const;
  std::string explain(const Response& response) const;

  Settings settings_;
  std::string model_;
  std::string revision_;
};

}  // namespace headrace::hub
