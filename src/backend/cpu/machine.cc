#include "backend/cpu/machine.h"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "core/error.h"
#include "core/portable.h"

namespace headrace::cpu {
namespace {

using Path = std::filesystem::path;

constexpr int kMaxThreads = 1024;

// The folders of the process's control groups for one controller, v1 or v2, and of their ancestors.
std::vector<Path> cgroup_folders(const std::string& controller) {
  std::vector<Path> folders;
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string id, controllers, group;
       getline(memberships, id, ':') && getline(memberships, controllers, ':') && getline(memberships, group);) {
    if (!controllers.empty() && !("," + controllers + ",").contains("," + controller + ",")) continue;
    folders.push_back(Path("/sys/fs/cgroup") / (controllers.empty() ? "" : controller));
    for (const Path& part : Path(group).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

// A file's n-th number. Nothing for a missing file, and for "max" and -1, which mean no limit.
std::optional<int64_t> number_in(const Path& file, int n = 0) {
  std::ifstream stream(file);
  int64_t number = -1;
  for (int i = 0; i <= n; ++i) stream >> number;
  return stream && number >= 0 ? std::optional(number) : std::nullopt;
}

// The number after `key` in a file that has a key and a number on each line.
std::optional<int64_t> field_in(const Path& file, std::string_view key) {
  std::ifstream stream(file);
  int64_t number = 0;
  for (std::string word, rest; stream >> word >> number; getline(stream, rest)) {
    if (word == key) return number;
  }
  return std::nullopt;
}

int parse_threads(std::string_view text) {
  const char* end = std::ranges::find(text, ',');  // Of a list, the first is for the outermost loops.
  int threads = 0;
  if (std::from_chars(text.begin(), end, threads).ptr != end || threads < 1 || threads > kMaxThreads) {
    throw SetupError(fmt::format("OMP_NUM_THREADS is '{}'; expected a number from 1 to {}", text, kMaxThreads));
  }
  return threads;
}

}  // namespace

int usable_threads(int processes) {
  if (const char* text = std::getenv("OMP_NUM_THREADS"); text != nullptr && *text != '\0') return parse_threads(text);

  cpu_set_t mask;
  int64_t threads =
      sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : std::thread::hardware_concurrency();
  const auto limit = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota && period > 0) threads = std::min(threads, ceil_div(*quota, *period));
  };
  for (const Path& folder : cgroup_folders("cpu")) {
    limit(number_in(folder / "cpu.max"), number_in(folder / "cpu.max", 1));
    limit(number_in(folder / "cpu.cfs_quota_us"), number_in(folder / "cpu.cfs_period_us"));
  }
  return static_cast<int>(std::clamp<int64_t>(threads / processes, 1, kMaxThreads));
}

int64_t available_memory() {
  const auto kibibytes = field_in("/proc/meminfo", "MemAvailable:");
  if (!kibibytes) throw SetupError("cannot read MemAvailable from /proc/meminfo; is /proc mounted?");
  int64_t bytes = *kibibytes * 1024;
  // A group's file cache gives way, so only its anonymous memory counts as used.
  const auto limit = [&](std::optional<int64_t> most, std::optional<int64_t> used) {
    if (most) bytes = std::min(bytes, *most - used.value_or(0));
  };
  for (const Path& folder : cgroup_folders("memory")) {
    limit(number_in(folder / "memory.max"), field_in(folder / "memory.stat", "anon"));
    limit(number_in(folder / "memory.limit_in_bytes"), field_in(folder / "memory.stat", "total_rss"));
  }
  return bytes;
}

}  // namespace headrace::cpu
