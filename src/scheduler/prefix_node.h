// The tree of cached prefixes. A path from a root runs through blocks, each of which is one full KV page. A checkpoint
// is a leaf that ends within the page after its parent, and holds all else that a sequence needs to go on from there.
//
// What is cached for p positions is filed under p + 1 tokens. A drafter's row depends on the token after it, and a
// sequence has to run at least one token in any case.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "backend/sampling.h"
#include "blocks/cache_layout.h"
#include "core/ids.h"
#include "scheduler/page_arena.h"

namespace headrace {

// Whether KV pages are all that the model has, so that a sequence can go on from any token in them.
inline bool can_rewind(const CacheLayout& layout) { return layout.state_pages == 0 && !layout.chunks; }

int common_length(std::span<const Token> first, std::span<const Token> second);

// By bytes, which is quick, and keeps keys with a common prefix together.
struct TokenOrder {
  using is_transparent = void;
  bool operator()(std::span<const Token> first, std::span<const Token> second) const;
};

// The less a node is worth, the sooner it is evicted.
struct Worth {
  double value = 0;
  uint64_t use = 0;  // Counts up, and decides ties.

  auto operator<=>(const Worth&) const = default;
};

struct PrefixNode {
  using Queue = std::multimap<Worth, PrefixNode*>;

  enum class Kind : uint8_t { kRoot, kBlock, kCheckpoint };

  struct Overlap {
    PrefixNode* node = nullptr;
    int position = 0;  // As far as the node's pages serve the tokens in question.
  };

  explicit PrefixNode(PageArena& arena) : pages(arena, Hold::kCached) {}

  // In these, `tokens` start at this node's position, and a child counts only if it has at least `scores`.
  PrefixNode* child(std::span<const Token> tokens) const;
  Overlap closest_child(std::span<const Token> tokens, std::optional<int> scores) const;
  PrefixNode* last_checkpoint(std::span<const Token> tokens, std::optional<int> scores) const;

  // The last checkpoint on the way to this one, if there is any.
  PrefixNode* previous_checkpoint() const;

  Kind kind = Kind::kRoot;
  PrefixNode* parent = nullptr;
  std::span<const Token> key;  // The tokens from the parent's position to its own, both included. A root's is its salt.
  int position = 0;
  std::map<std::vector<Token>, std::unique_ptr<PrefixNode>, TokenOrder> children;

  PageList
      pages;  // A checkpoint's are its state, its chunk pages and any KV page that is partly filled, in this order.
  std::vector<ScoredToken> prompt_scores;  // For each token of the key but the first, or for none.
  std::optional<int> top_logprobs;         // Of those.

  // The Evictor's.
  bool spilled = false;  // Then so are all its children.
  int resident_children = 0;
  int pins = 0;
  double base_value = 0;  // Without what it saves.
  Worth worth;
  Queue* queue = nullptr;
  Queue::iterator place;
};

}  // namespace headrace
