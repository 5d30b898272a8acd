#include "server/prefix_caching.h"

#include <fmt/format.h>

#include <algorithm>

#include "backend/cpu/machine.h"
#include "blocks/inventory.h"
#include "core/error.h"
#include "server/limits.h"

namespace headrace {
namespace {

constexpr double kGibibyte = 1 << 30;
constexpr int64_t kMostDefaultSpillBytes = int64_t{8} << 30;
constexpr int64_t kDefaultShareOfMemory = 8;

// One message's end and the next one's header lie within so many tokens.
constexpr int kGroupTokens = 16;

}  // namespace

// The memory is pinned for good, so the default is modest, and small for a small model.
int64_t spill_bytes(std::optional<double> gibibytes, Device device, const Model& model) {
  const int64_t available = cpu::available_memory();
  if (gibibytes) {
    const auto bytes = static_cast<int64_t>(*gibibytes * kGibibyte);
    if (bytes <= available) return bytes;
    throw SetupError(
        fmt::format("--kv-offloading-size {} is more than the {:.1f} GiB of host memory that is available.", *gibibytes,
                    static_cast<double>(available) / kGibibyte));
  }
  if (device == Device::kCpu) return 0;
  int64_t weight_bytes = 0;
  for (const Weight* weight : weights_of(model)) weight_bytes += resident_bytes(*weight);
  return std::min({kMostDefaultSpillBytes, available / kDefaultShareOfMemory, weight_bytes});
}

std::string_view read_cache_salt(const Field& body) {
  const Field field = body["cache_salt"];
  const std::string_view salt = field.text().value_or("");
  if (salt.size() > kMaxCacheSaltBytes) field.refuse(fmt::format("must be at most {} bytes", kMaxCacheSaltBytes));
  return salt;
}

BoundaryFinder::BoundaryFinder(const Tokenizer* tokenizer, std::span<const Token> end_tokens) {
  const auto add = [&](Token token) {
    is_control_.resize(std::max<size_t>(is_control_.size(), token + 1));
    is_control_[token] = true;
  };
  std::ranges::for_each(end_tokens, add);
  if (tokenizer == nullptr) return;
  for (const AddedToken& token : tokenizer->added_tokens()) {
    if (token.is_control()) add(token.id);
  }
}

std::vector<int> BoundaryFinder::find(std::span<const Token> prompt) const {
  std::vector<int> boundaries;
  for (int position = 0; position < std::ssize(prompt); ++position) {
    if (prompt[position] >= std::ssize(is_control_) || !is_control_[prompt[position]]) continue;
    boundaries.push_back(position);
    position += kGroupTokens;
  }
  return boundaries;
}

}  // namespace headrace
