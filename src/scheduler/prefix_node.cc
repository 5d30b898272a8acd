#include "scheduler/prefix_node.h"

#include <algorithm>
#include <cstring>
#include <iterator>

namespace headrace {

int common_length(std::span<const Token> first, std::span<const Token> second) {
  return static_cast<int>(std::ranges::mismatch(first, second).in1 - first.begin());
}

bool TokenOrder::operator()(std::span<const Token> first, std::span<const Token> second) const {
  const size_t bytes = std::min(first.size_bytes(), second.size_bytes());
  const int order = bytes == 0 ? 0 : std::memcmp(first.data(), second.data(), bytes);
  return order != 0 ? order < 0 : first.size() < second.size();
}

PrefixNode* PrefixNode::child(std::span<const Token> tokens) const {
  const auto found = children.find(tokens);
  return found != children.end() ? found->second.get() : nullptr;
}

// The key that has most in common with the tokens is next to them in the order.
PrefixNode::Overlap PrefixNode::closest_child(std::span<const Token> tokens, std::optional<int> scores) const {
  Overlap best{.position = position};
  const auto consider = [&](PrefixNode& node) {
    const int reach = position + common_length(node.key, tokens) - 1;
    if (reach > best.position && node.top_logprobs >= scores) best = {&node, reach};
  };
  const auto next = children.lower_bound(tokens);
  if (next != children.end()) consider(*next->second);
  if (next != children.begin()) consider(*std::prev(next)->second);
  return best;
}

// A key that starts the tokens also starts every key between the two.
PrefixNode* PrefixNode::last_checkpoint(std::span<const Token> tokens, std::optional<int> scores) const {
  for (auto next = children.upper_bound(tokens); next != children.begin(); next = children.upper_bound(tokens)) {
    PrefixNode& node = *std::prev(next)->second;
    const int common = common_length(node.key, tokens);
    const bool starts_tokens = common == std::ssize(node.key);
    if (starts_tokens && node.kind == Kind::kCheckpoint && node.top_logprobs >= scores) return &node;
    tokens = tokens.first(starts_tokens ? common - 1 : common);
  }
  return nullptr;
}

PrefixNode* PrefixNode::previous_checkpoint() const {
  for (const PrefixNode* node = this; node->kind != Kind::kRoot; node = node->parent) {
    if (PrefixNode* found = node->parent->last_checkpoint(node->key.first(node->key.size() - 1), {})) return found;
  }
  return nullptr;
}

}  // namespace headrace
