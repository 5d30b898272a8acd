#include "checkpoint/hub/client.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <nlohmann/json.hpp>
#include <thread>
#include <utility>

#include "checkpoint/hub/cache.h"
#include "core/error.h"
#include "core/json.h"

namespace headrace::hub {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxListingBytes = size_t{64} << 20;
constexpr int kMaxListingPages = 100;
constexpr int kMaxFruitlessAttempts = 4;

// From `Link: <URL?QUERY>; rel="next"`. Only the query is taken, so that the token cannot be led to another host.
std::string next_page_query(const Response& response) {
  const std::string link = response.header("link");
  const size_t end = link.find(R"(>; rel="next")");
  const size_t start = link.rfind('?', end);
  return end == std::string::npos || start == std::string::npos ? "" : link.substr(start, end - start);
}

void add_files(const SortedJson& page, Listing& listing) {
  for (const SortedJson& entry : page) {
    if (entry.at("type") != "file") continue;
    const RemoteFile file{.name = entry.at("path").get<std::string>(),
                          .hash = (entry.contains("lfs") ? entry["lfs"] : entry).at("oid").get<std::string>(),
                          .size = entry.at("size").get<int64_t>()};
    listing.files.emplace(file.name, file);
  }
}

bool may_pass(const Response& response) {
  return response.status < 400 || response.status == 429 || response.status >= 500;
}

// The part of a file that has arrived so far.
class PartialFile {
 public:
  PartialFile(fs::path path, int64_t full_size, ProgressBar& progress)
      : path_(std::move(path)),
        file_(open_for_appending(path_)),
        size_(static_cast<int64_t>(fs::file_size(path_))),
        full_size_(full_size),
        progress_(&progress) {
    if (size_ > full_size_) restart();
  }

  int64_t size() const { return size_; }

  void restart() {
    if (::ftruncate(::fileno(file_.get()), 0) != 0) error_ = errno;
    progress_->advance(-std::exchange(size_, 0));
  }

  bool append(std::string_view bytes) {
    if (size_ + std::ssize(bytes) > full_size_) {
      overflowed_ = true;
      restart();
      return false;
    }
    if (std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size() || std::fflush(file_.get()) != 0) {
      error_ = errno;
    }
    size_ += std::ssize(bytes);
    progress_->advance(std::ssize(bytes));
    return error_ == 0;
  }

  // Throws for what the two above could not, since they run inside libcurl.
  void check(const std::string& name) const {
    if (error_ != 0) throw fs::filesystem_error("cannot write", path_, {error_, std::generic_category()});
    if (overflowed_) throw SetupError(fmt::format("the hub sent more than the {} bytes of {}", full_size_, name));
  }

 private:
  fs::path path_;
  File file_;
  int64_t size_;
  int64_t full_size_;
  ProgressBar* progress_;
  int error_ = 0;
  bool overflowed_ = false;
};

}  // namespace

Client::Client(Settings settings, std::string model, std::string revision)
    : settings_(std::move(settings)), model_(std::move(model)), revision_(std::move(revision)) {}

std::string Client::explain(const Response& response) const {
  const std::string code = response.header("x-error-code");
  const char* token_advice = settings_.token.empty() ? "set HF_TOKEN" : "check that your token (HF_TOKEN) has access";
  if (code == "GatedRepo") {
    return fmt::format("{0} is gated; accept its terms at {1}/{0} and {2}", model_, settings_.endpoint, token_advice);
  }
  if (code == "RevisionNotFound") return fmt::format("{} has no revision {}", model_, revision_);
  if (response.status == 401 || response.status == 403 || response.status == 404) {
    return fmt::format(
        "{} is neither a folder nor a model that {} offers (HTTP {}); check the spelling, or if it is "
        "private, {}",
        model_, settings_.endpoint, response.status, token_advice);
  }
  if (!response.failure.empty()) return fmt::format("cannot reach {}: {}", settings_.endpoint, response.failure);
  if (response.is_success()) return fmt::format("{} sent too few bytes", settings_.endpoint);
  return fmt::format("{} answered HTTP {}; try again later", settings_.endpoint, response.status);
}

Response Client::get_text(const std::string& url, std::string& text) const {
  text.clear();
  Response response = http_get(settings_, url, 0, [&](const Response&, std::string_view bytes) {
    return text.append(bytes).size() <= kMaxListingBytes;
  });
  if (!response.is_success() || !response.failure.empty()) throw SetupError(explain(response));
  return response;
}

Listing Client::list() const try {
  const std::string api = fmt::format("{}/api/models/{}", settings_.endpoint, model_);
  std::string text;
  get_text(fmt::format("{}/revision/{}", api, url_escape(revision_)), text);
  Listing listing{.commit = SortedJson::parse(text).at("sha").get<std::string>(), .files = {}};
  if (!is_hash(listing.commit)) throw SetupError(fmt::format("{} named no commit of {}", settings_.endpoint, model_));

  std::string query = "?recursive=true";
  for (int page = 0; !query.empty(); ++page) {
    if (page == kMaxListingPages) throw SetupError(fmt::format("the list of files of {} does not end", model_));
    query = next_page_query(get_text(fmt::format("{}/tree/{}{}", api, listing.commit, query), text));
    add_files(SortedJson::parse(text), listing);
  }
  return listing;
} catch (const SortedJson::exception& error) {
  throw SetupError(fmt::format("{} does not answer as a model hub does: {}", settings_.endpoint, error.what()));
}

bool Client::download(const std::string& commit, const RemoteFile& file, const fs::path& partial, ProgressBar& progress,
                      const std::stop_token& stop) const {
  const std::string url =
      fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, model_, commit, url_escape(file.name, "/"));
  PartialFile output(partial, file.size, progress);
  int64_t furthest = output.size();
  for (int fruitless = 0; output.size() < file.size;) {
    std::this_thread::sleep_for(fruitless * std::chrono::milliseconds(500));
    bool is_first_piece = true;
    const Response response =
        http_get(settings_, url, output.size(), [&](const Response& head, std::string_view bytes) {
          if (std::exchange(is_first_piece, false) && head.status == 200) output.restart();  // It ignored the range.
          return output.append(bytes) && !stop.stop_requested();
        });
    output.check(file.name);
    if (stop.stop_requested()) return false;

    fruitless = output.size() > furthest ? 0 : fruitless + 1;
    furthest = std::max(furthest, output.size());
    if (fruitless == kMaxFruitlessAttempts || !may_pass(response)) {
      throw SetupError(fmt::format("cannot download {}: {}", file.name, explain(response)));
    }
  }
  return true;
}

}  // namespace headrace::hub
