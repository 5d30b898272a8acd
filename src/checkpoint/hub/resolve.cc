#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "checkpoint/hub.h"
#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/client.h"
#include "checkpoint/hub/digest.h"
#include "checkpoint/inside.h"
#include "core/error.h"
#include "core/json.h"

namespace headrace {
namespace hub {
namespace {

namespace fs = std::filesystem;

constexpr size_t kParallelDownloads = 8;
constexpr const char* kConfig = "config.json";
constexpr const char* kIndex = "model.safetensors.index.json";
constexpr std::array kOptionalFiles{"generation_config.json",
                                    "tokenizer.json",
                                    "tiktoken.model",
                                    "tokenizer_config.json",
                                    "special_tokens_map.json",
                                    "chat_template.jinja",
                                    "chat_template.json",
                                    "additional_chat_templates/tool_use.jinja",
                                    kIndex};

// NAME or OWNER/NAME, by the hub's rules.
bool is_model_id(std::string_view text) {
  const auto is_name = [](std::string_view name) {
    const auto is_allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
    return !name.empty() && name[0] != '.' && std::ranges::all_of(name, is_allowed) && !name.contains("--");
  };
  const size_t slash = text.find('/');
  return is_name(text.substr(0, slash)) && (slash == std::string_view::npos || is_name(text.substr(slash + 1)));
}

// Only what the index names: some repositories hold a second copy of the weights in another layout.
std::set<std::string> weight_files(const fs::path& snapshot) try {
  if (!fs::exists(snapshot / kIndex)) return {"model.safetensors"};
  const SortedJson index = read_json_file(snapshot / kIndex);
  std::set<std::string> names;
  for (const SortedJson& name : index.at("weight_map")) {
    if (!is_inside(name.get<std::string>())) {
      throw SetupError(fmt::format("{} names {}, which is outside the model's folder", kIndex, name.dump()));
    }
    names.insert(name.get<std::string>());
  }
  return names;
} catch (const SortedJson::exception&) {
  throw SetupError(fmt::format("{} should have a weight_map from tensors to files", (snapshot / kIndex).string()));
}

std::optional<fs::path> find_in_cache(const Cache& cache, const ResolveOptions& options) {
  const std::optional<std::string> commit = cache.find_commit(options.revision);
  if (!commit) return std::nullopt;
  const fs::path snapshot = cache.snapshot(*commit);
  std::set<std::string> needed = options.needs_weights ? weight_files(snapshot) : std::set<std::string>();
  needed.insert(kConfig);
  const bool is_whole = std::ranges::all_of(needed, [&](const auto& name) { return fs::exists(snapshot / name); });
  return is_whole ? std::optional(snapshot) : std::nullopt;
}

int64_t size_or_zero(const fs::path& path) { return fs::exists(path) ? static_cast<int64_t>(fs::file_size(path)) : 0; }

bool has_size(const fs::path& path, int64_t size) { return fs::exists(path) && size_or_zero(path) == size; }

// Brings files of one commit into its snapshot.
struct Download {
  const std::string& model;
  const Client& client;
  const Cache& cache;
  const Listing& listing;

  fs::path snapshot() const { return cache.snapshot(listing.commit); }

  std::vector<RemoteFile> missing_files(const std::set<std::string>& names) const {
    std::vector<RemoteFile> missing;
    for (const std::string& name : names) {
      const auto found = listing.files.find(name);
      if (found == listing.files.end()) {
        throw SetupError(
            fmt::format("{} has no {}; a checkpoint needs config.json and safetensors weights", model, name));
      }
      const RemoteFile& file = found->second;
      if (!is_hash(file.hash)) throw SetupError(fmt::format("the hub lists no valid hash for {} of {}", name, model));
      if (!has_size(snapshot() / name, file.size)) missing.push_back(file);
    }
    return missing;
  }

  void fetch_one(const RemoteFile& file, ProgressBar& progress, const std::stop_token& stop) const {
    const File lock = cache.lock(file.hash);
    if (!has_size(cache.blob(file.hash), file.size)) {
      const fs::path partial = cache.partial_blob(file.hash);
      if (!client.download(listing.commit, file, partial, progress, stop)) return;
      if (!has_hash(partial, file.hash)) {
        fs::remove(partial);
        throw SetupError(fmt::format(
            "{} of {} arrived without the hash that the hub lists; run again to download it anew", file.name, model));
      }
      fs::rename(partial, cache.blob(file.hash));
    }
    cache.link(listing.commit, file.name, file.hash);
  }

  // The first failure stops the other downloads; what they have so far is kept.
  void fetch_in_parallel(const std::vector<RemoteFile>& files, ProgressBar& progress) const {
    std::atomic<size_t> next = 0;
    std::stop_source stop;
    const auto work = [&] {
      try {
        for (size_t index = next++; index < files.size() && !stop.stop_requested(); index = next++) {
          fetch_one(files[index], progress, stop.get_token());
        }
      } catch (...) {
        stop.request_stop();
        throw;
      }
    };
    std::vector<std::future<void>> workers(std::min(files.size(), kParallelDownloads));
    for (std::future<void>& worker : workers) worker = std::async(std::launch::async, work);
    for (std::future<void>& worker : workers) worker.get();
  }

  void fetch(const std::set<std::string>& names) const {
    const std::vector<RemoteFile> files = missing_files(names);
    if (files.empty()) return;
    int64_t total = 0;
    int64_t done = 0;
    for (const RemoteFile& file : files) {
      total += file.size;
      done += has_size(cache.blob(file.hash), file.size) ? file.size : size_or_zero(cache.partial_blob(file.hash));
    }
    fs::create_directories(snapshot());
    const auto needed = static_cast<double>(total - done);
    if (const auto free = static_cast<double>(fs::space(snapshot()).available); needed > free) {
      throw SetupError(fmt::format("{} needs {} more, and {} has {} free; set HF_HOME to a larger disk", model,
                                   format_size(needed), snapshot().string(), format_size(free)));
    }
    ProgressBar progress("downloading", done, total);
    fetch_in_parallel(files, progress);
  }

  void fetch_model(bool needs_weights) const {
    fetch({kConfig});  // Alone, so that a gated model is reported as such: the hub hides the hashes of its large files.
    std::set<std::string> offered;
    for (const char* name : kOptionalFiles) {
      if (listing.files.contains(name)) offered.insert(name);
    }
    fetch(offered);
    if (needs_weights) fetch(weight_files(snapshot()));
  }
};

fs::path resolve_id(const std::string& model, const ResolveOptions& options) {
  const Settings settings = Settings::from_environment();
  const Cache cache(settings.cache, model);
  if (settings.offline) {
    if (const auto snapshot = find_in_cache(cache, options)) return *snapshot;
    throw SetupError(
        fmt::format("{} is not a folder, nor complete in the cache {}; unset HF_HUB_OFFLINE to download it", model,
                    settings.cache.string()));
  }

  const Client client(settings, model, options.revision);
  Listing listing;
  try {
    listing = client.list();
  } catch (const SetupError& error) {
    const auto snapshot = find_in_cache(cache, options);
    if (!snapshot) throw;
    spdlog::warn("using the cached copy of {}, because {}", model, error.what());
    return *snapshot;
  }
  const Download download{model, client, cache, listing};
  download.fetch_model(options.needs_weights);
  cache.record_commit(options.revision, listing.commit);  // Last, so that a broken update leaves the old copy usable.
  return download.snapshot();
}

}  // namespace
}  // namespace hub

std::filesystem::path resolve_model(const std::string& model, const ResolveOptions& options) try {
  if (std::filesystem::is_directory(model)) {
    if (options.revision == ResolveOptions().revision) return model;
    throw SetupError(fmt::format("{} is a folder, which has no revisions; leave --revision out", model));
  }
  if (std::filesystem::exists(model)) throw SetupError(fmt::format("{} is a file; pass the model's folder", model));
  if (!hub::is_model_id(model)) {
    throw SetupError(fmt::format("{} is neither a folder nor a Hugging Face id such as Qwen/Qwen3-0.6B", model));
  }
  if (!is_inside(options.revision)) throw SetupError(fmt::format("\"{}\" is not a revision", options.revision));
  return hub::resolve_id(model, options);
} catch (const std::filesystem::filesystem_error& error) {
  throw SetupError(fmt::format("cannot use {}: {}", error.path1().string(), error.code().message()));
}

}  // namespace headrace
