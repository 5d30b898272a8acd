#include "checkpoint/hub/cache.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>

namespace headrace::hub {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_with_errno(const char* action, const fs::path& path) {
  throw fs::filesystem_error(action, path, {errno, std::generic_category()});
}

std::string folder_name(std::string_view model) {
  std::string name = fmt::format("models--{}", model);
  if (const size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  return name;
}

}  // namespace

bool is_hash(std::string_view text) {
  return (text.size() == 40 || text.size() == 64) && text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

File open_for_appending(const fs::path& path) {
  fs::create_directories(path.parent_path());
  File file(std::fopen(path.c_str(), "ae"));
  if (!file) fail_with_errno("cannot open", path);
  return file;
}

Cache::Cache(const fs::path& root, std::string_view model)
    : folder_(root / folder_name(model)), locks_(root / ".locks" / folder_name(model)) {}

std::optional<std::string> Cache::find_commit(const std::string& revision) const {
  if (is_hash(revision)) return revision;
  std::string commit;
  std::ifstream(folder_ / "refs" / revision) >> commit;
  return is_hash(commit) ? std::optional(commit) : std::nullopt;
}

void Cache::record_commit(const std::string& revision, const std::string& commit) const {
  if (find_commit(revision) == commit) return;
  const fs::path draft = folder_ / fmt::format("ref.{}.incomplete", ::getpid());
  if (!(std::ofstream(draft) << commit << std::flush)) fail_with_errno("cannot write", draft);
  const fs::path ref = folder_ / "refs" / revision;
  fs::create_directories(ref.parent_path());
  fs::rename(draft, ref);
}

File Cache::lock(const std::string& hash) const {
  const fs::path path = locks_ / (hash + ".lock");
  File file = open_for_appending(path);
  if (::flock(::fileno(file.get()), LOCK_EX | LOCK_NB) != 0) {
    spdlog::info("waiting for another download to release {}", path.string());
    if (TEMP_FAILURE_RETRY(::flock(::fileno(file.get()), LOCK_EX)) != 0) fail_with_errno("cannot lock", path);
  }
  return file;
}

void Cache::link(const std::string& commit, const std::string& name, const std::string& hash) const {
  const fs::path path = snapshot(commit) / name;
  fs::create_directories(path.parent_path());
  fs::remove(path);
  fs::create_symlink(blob(hash).lexically_relative(path.parent_path()), path);
}

}  // namespace headrace::hub
