#include "transfer/identity.h"

#include <fmt/format.h>

#include <algorithm>
#include <boost/hash2/sha2.hpp>
#include <nlohmann/json.hpp>
#include <vector>

#include "blocks/inventory.h"
#include "core/json.h"

namespace headrace::transfer {
namespace {

// Raise it when the packed form, or what a block caches, changes its meaning.
constexpr int kFormVersion = 1;

constexpr int64_t kSampledValues = 64;

// Each part comes with its length, so no two lists of parts look alike.
class Digest {
 public:
  void add(const auto& values) {
    const auto bytes = std::as_bytes(std::span(values));
    const uint64_t size = bytes.size();
    hash_.update(&size, sizeof(size));
    hash_.update(bytes.data(), bytes.size());
  }

  std::string text() { return to_string(hash_.result()); }

 private:
  boost::hash2::sha2_256 hash_;
};

std::string config_in(const std::filesystem::path& folder) { return read_json_file(folder / "config.json").dump(); }

std::vector<float> sample_of(const Weight& weight) {
  std::vector<float> values(std::min(weight.size(), kSampledValues));
  read_floats(weight, (weight.size() - std::ssize(values)) / 2, std::ssize(values), values.data());
  return values;
}

}  // namespace

std::string identify_model(const Model& model, const std::filesystem::path& folder, const LoadOptions& options) {
  Digest digest;
  digest.add(fmt::format("{} {}", kFormVersion, fmt::underlying(model.dtype)));
  digest.add(config_in(folder));
  digest.add(SortedJson::parse(options.overrides).dump());
  if (options.drafter) digest.add(config_in(options.drafter->folder.empty() ? folder : options.drafter->folder));
  for (const Weight* weight : weights_of(model)) {
    digest.add(fmt::format("{} {} {} {}", weight->name, weight->rows, weight->cols, fmt::underlying(weight->format)));
    digest.add(sample_of(*weight));
  }
  return digest.text();
}

std::string identify_prompt(std::string_view cache_salt, std::span<const Token> prompt) {
  Digest digest;
  digest.add(cache_salt);
  digest.add(prompt);
  return digest.text();
}

}  // namespace headrace::transfer
