#include "text/passage_cache.h"

#include <utility>

namespace headrace {
namespace {

constexpr size_t kEntryBytes = 128;

std::string key_of(std::string_view salt, std::string_view passage) {
  return std::to_string(salt.size()).append(" ").append(salt).append(passage);
}

}  // namespace

bool PassageCache::recall(std::string_view salt, std::string_view passage, std::vector<Token>& tokens) {
  const std::string key = key_of(salt, passage);
  const std::scoped_lock lock(mutex_);
  if (const auto found = newer_.find(key); found != newer_.end()) {
    tokens.append_range(found->second);
    return true;
  }
  Passages::node_type old = older_.extract(key);
  if (!old) return false;
  tokens.insert(tokens.end(), old.mapped().begin(), old.mapped().end());
  keep(std::move(old.key()), std::move(old.mapped()));
  return true;
}

void PassageCache::remember(std::string_view salt, std::string_view passage, std::span<const Token> tokens) {
  std::string key = key_of(salt, passage);
  const std::scoped_lock lock(mutex_);
  keep(std::move(key), {tokens.begin(), tokens.end()});
}

void PassageCache::clear() {
  const std::scoped_lock lock(mutex_);
  newer_.clear();
  older_.clear();
  newer_bytes_ = 0;
}

void PassageCache::keep(std::string key, std::vector<Token> tokens) {
  const size_t bytes = kEntryBytes + key.capacity() + std::span(tokens).size_bytes();
  if (bytes > most_bytes_ / 2) return;
  if (newer_bytes_ + bytes > most_bytes_ / 2) {
    older_ = std::exchange(newer_, {});
    newer_bytes_ = 0;
  }
  newer_bytes_ += bytes;
  newer_.emplace(std::move(key), std::move(tokens));
}

}  // namespace headrace
