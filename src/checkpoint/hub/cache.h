// One model's part of the cache that all Hugging Face libraries share:
//   models--OWNER--NAME/blobs/HASH              a file's contents; HASH.incomplete while it downloads
//   models--OWNER--NAME/snapshots/COMMIT/FILE   a relative link to a blob
//   models--OWNER--NAME/refs/REVISION           the commit that a branch or tag last named
//   .locks/models--OWNER--NAME/HASH.lock        held while a blob is written or linked
#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace headrace::hub {

// Whether `text` is a SHA-1 or SHA-256 in hexadecimal, as commits and blobs are named.
bool is_hash(std::string_view text);

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

// Creates the file and its folders as needed.
File open_for_appending(const std::filesystem::path& path);

// Callers check names and hashes first. A failure of the disk throws a std::filesystem::filesystem_error.
class Cache {
 public:
  Cache(const std::filesystem::path& root, std::string_view model);

  std::filesystem::path blob(const std::string& hash) const { return folder_ / "blobs" / hash; }
  std::filesystem::path partial_blob(const std::string& hash) const { return blob(hash + ".incomplete"); }
  std::filesystem::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }

  std::optional<std::string> find_commit(const std::string& revision) const;
  void record_commit(const std::string& revision, const std::string& commit) const;

  // Waits for any other process that works on the blob. Closing the file gives the lock up.
  File lock(const std::string& hash) const;

  void link(const std::string& commit, const std::string& name, const std::string& hash) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace headrace::hub
