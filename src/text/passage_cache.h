// Remembers the tokens of the text between added tokens, so that a conversation is not tokenised anew on every turn.
#pragma once

#include <cstddef>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/ids.h"

namespace headrace {

// Serves one tokenizer, from any thread. It forgets what has not been used while half of its bytes were filled.
class PassageCache {
 public:
  explicit PassageCache(size_t most_bytes = size_t{128} << 20) : most_bytes_(most_bytes) {}

  // Appends the passage's tokens, if it has them.
  bool recall(std::string_view salt, std::string_view passage, std::vector<Token>& tokens);

  void remember(std::string_view salt, std::string_view passage, std::span<const Token> tokens);
  void clear();

 private:
  using Passages = std::unordered_map<std::string, std::vector<Token>>;

  void keep(std::string key, std::vector<Token> tokens);

  size_t most_bytes_;
  std::mutex mutex_;
  Passages newer_;
  Passages older_;
  size_t newer_bytes_ = 0;
};

// One tenant's part of a cache, or none. Tenants share nothing, so the time of a request tells nothing of another's.
struct PassageMemory {
  PassageCache* cache = nullptr;
  std::string_view salt;
};

}  // namespace headrace
