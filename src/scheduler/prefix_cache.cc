#include "scheduler/prefix_cache.h"

#include <algorithm>
#include <memory>

#include "core/error.h"

namespace headrace {
namespace {

using Kind = PrefixNode::Kind;

constexpr int kNodesAuditedPerChange = 16;

std::vector<Token> key_of(std::string_view salt) { return {salt.begin(), salt.end()}; }

std::vector<ScoredToken> scores_of(const Match& match, int top_logprobs) {
  std::vector<ScoredToken> scores;
  for (const PrefixNode* node : match.nodes) {
    scores.append_range(node->prompt_scores);
  }
  scores.resize(match.position);
  for (ScoredToken& score : scores) score.top_count = std::min(score.top_count, top_logprobs);
  return scores;
}

int64_t count_distinct(std::vector<Page> pages) {
  std::ranges::sort(pages);
  return std::ranges::unique(pages).begin() - pages.begin();
}

}  // namespace

PrefixPath::~PrefixPath() {
  while (!nodes_.empty()) pop();
}

void PrefixPath::push(PrefixNode& node) { evictor_->pin(*nodes_.emplace_back(&node)); }

void PrefixPath::pop() {
  evictor_->unpin(*nodes_.back());
  nodes_.pop_back();
}

PrefixCache::PrefixCache(PageArena& arena, int spill_pages, const CacheLayout& layout)
    : arena_(arena), layout_(layout), evictor_(arena, spill_pages, layout), top_(arena) {}

Match PrefixCache::find(const Prefix& prefix, int ignored) const {
  PrefixNode* node = top_.child(key_of(prefix.salt));
  if (node == nullptr) return {};
  const PrefixNode* usable = node;
  for (PrefixNode* next = node; next != nullptr && next->kind != Kind::kCheckpoint;) {
    node = next;
    if (node->parent == usable && node->top_logprobs >= prefix.top_logprobs) usable = node;
    next = node->child(page_at(prefix, node->position));
  }
  Match match{.fork = node->closest_child(page_at(prefix, node->position), {}).position};

  PrefixNode::Overlap best = best_within(*usable, prefix);
  while (best.position == 0 && usable->kind != Kind::kRoot) best = best_within(*(usable = usable->parent), prefix);
  if (best.position <= ignored) return match;
  match.position = best.position;
  if (best.node != nullptr) match.nodes.push_back(best.node);
  for (; node->kind != Kind::kRoot; node = node->parent) {
    if (node->position > usable->position) continue;
    match.nodes.push_back(node);
    if (!node->spilled && arena_.in_use(node->pages.pages().front())) ++match.pages_in_use;
  }
  std::ranges::reverse(match.nodes);
  return match;
}

// The tokens under which the block that starts at `position` is filed, or as many as there are.
std::span<const Token> PrefixCache::page_at(const Prefix& prefix, int position) const {
  const std::span<const Token> rest = prefix.tokens.subspan(position);
  return rest.first(std::min(rest.size(), static_cast<size_t>(layout_.page_tokens) + 1));
}

// The furthest that a sequence can start in the page after a block, or 0.
PrefixNode::Overlap PrefixCache::best_within(const PrefixNode& block, const Prefix& prefix) const {
  const std::span<const Token> tokens = page_at(prefix, block.position);
  PrefixNode::Overlap best;
  if (can_rewind(layout_)) best = block.closest_child(tokens, prefix.top_logprobs);
  PrefixNode* checkpoint = block.last_checkpoint(tokens, prefix.top_logprobs);
  if (checkpoint != nullptr && checkpoint->position >= best.position) best = {checkpoint, checkpoint->position};
  return best;
}

// What is in the arena comes into use first, so that bringing back the rest cannot count on its pages.
Hit PrefixCache::claim(const Prefix& prefix, const Match& match) {
  Hit hit{PrefixPath(evictor_), Caches(arena_)};
  if (prefix.top_logprobs) hit.scores = scores_of(match, *prefix.top_logprobs);
  hit.path.push(child_of(top_, key_of(prefix.salt)));
  PageList held(arena_);
  for (PrefixNode* node : match.nodes) {
    hit.path.push(*node);
    if (!node->spilled) held.share(node->pages.pages());
  }
  for (PrefixNode* node : match.nodes) {
    if (node->spilled) held.share(evictor_.restore(*node).pages());
    if (node->kind == Kind::kBlock && node->position <= match.position) {
      hit.caches.kv.share(node->pages.pages());
    } else {
      share_rest(*node, match.position, hit.caches);
      evictor_.touch(*node, Reuse::kLikely);
      hit.path.pop();
    }
  }
  return hit;
}

void PrefixCache::share_rest(const PrefixNode& node, int position, Caches& caches) const {
  const std::span<const Page> pages = node.pages.pages();
  const int chunk_pages = chunk_pages_before(layout_, position);
  caches.state.share(pages.first(layout_.state_pages));
  caches.chunk.share(pages.subspan(layout_.state_pages, chunk_pages));
  caches.kv.share(pages.subspan(layout_.state_pages + chunk_pages));
}

void PrefixCache::add_blocks(PrefixPath& path, const Prefix& prefix, int position, PageList& kv) {
  for (int index = static_cast<int>(path.nodes_.size()) - 1; index < position / layout_.page_tokens; ++index) {
    PrefixNode& block = file(*path.nodes_.back(), prefix, (index + 1) * layout_.page_tokens, Kind::kBlock);
    path.push(block);
    if (block.spilled) {
      evictor_.house(block, kv.pages().subspan(index, 1));
    } else {
      kv.replace(index, block.pages.pages().front());
    }
  }
}

void PrefixCache::add_checkpoint(PrefixPath& path, const Prefix& prefix, int position, PageList pages,
                                 std::span<const Page> kv, Reuse reuse) {
  const int blocks = position / layout_.page_tokens;
  if (position % layout_.page_tokens != 0) pages.share(kv.subspan(blocks, 1));
  PrefixNode& checkpoint = file(*path.nodes_[blocks], prefix, position, Kind::kCheckpoint);
  evictor_.pin(checkpoint);
  if (checkpoint.spilled) evictor_.house(checkpoint, pages.pages());
  evictor_.touch(checkpoint, reuse);
  evictor_.unpin(checkpoint);
}

// A new node has no pages in the arena, like one that is spilled.
PrefixNode& PrefixCache::child_of(PrefixNode& parent, std::span<const Token> key) {
  --changes_until_audit_;
  if (PrefixNode* found = parent.child(key)) return *found;
  const auto& [stored_key, node] =
      *parent.children.emplace(std::vector(key.begin(), key.end()), std::make_unique<PrefixNode>(arena_)).first;
  node->parent = &parent;
  node->key = stored_key;
  node->spilled = true;
  return *node;
}

// Finds or makes the node at `position`, and gives it the prefix's scores if they say more than its own.
PrefixNode& PrefixCache::file(PrefixNode& parent, const Prefix& prefix, int position, Kind kind) {
  const int count = position - parent.position;
  PrefixNode& node = child_of(parent, prefix.tokens.subspan(parent.position, count + 1));
  node.kind = kind;
  node.position = position;
  if (std::ssize(prefix.scores) >= position && prefix.top_logprobs > node.top_logprobs) {
    const std::span<const ScoredToken> scores = prefix.scores.subspan(parent.position, count);
    node.prompt_scores.assign(scores.begin(), scores.end());
    node.top_logprobs = prefix.top_logprobs;
  }
  return node;
}

// Checkpoints may share a page of the arena with each other and with a block. Blocks never do.
void PrefixCache::audit() {
  if (changes_until_audit_ > 0) return;
  std::vector<Page> resident;
  std::vector<Page> of_blocks;
  std::vector<Page> spilled;
  std::vector<const PrefixNode*> nodes{&top_};
  for (size_t index = 0; index < nodes.size(); ++index) {
    const PrefixNode& node = *nodes[index];
    invariant(node.pins == 0 && (node.kind == Kind::kRoot || node.queue != nullptr || !node.children.empty()),
              "an idle cache can evict all that it holds");
    for (const Page page : node.pages.pages()) (node.spilled ? spilled : resident).push_back(page);
    if (node.kind == Kind::kBlock && !node.spilled) of_blocks.push_back(node.pages.pages().front());
    for (const auto& [key, child] : node.children) nodes.push_back(child.get());
  }
  invariant(count_distinct(resident) == arena_.cached_pages() && count_distinct(spilled) == spilled_pages(),
            "an idle cache holds every page that is not free");
  invariant(count_distinct(of_blocks) == std::ssize(of_blocks) && spilled_pages() == std::ssize(spilled),
            "no page is in the cache twice");
  changes_until_audit_ = std::ssize(nodes) / kNodesAuditedPerChange;
}

}  // namespace headrace
