#include "scheduler/evictor.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace headrace {
namespace {

using Kind = PrefixNode::Kind;

// What a likely reuse is worth, beside a saving between 0 and 1. It lets the end of a short turn last until the next.
constexpr double kLikelyReuse = 1.0 / 8;

// Below this saving, recomputing a checkpoint's tokens takes no longer than sending its pages over the bus.
constexpr double kLeastSpilledSaving = 1.0 / 32;

void unfile(PrefixNode& node) {
  if (node.queue != nullptr) std::exchange(node.queue, nullptr)->erase(node.place);
}

}  // namespace

Evictor::Evictor(PageArena& arena, int spill_pages, const CacheLayout& layout)
    : arena_(arena), host_(spill_pages), layout_(layout) {
  arena_.on_shortage([this] { evict_one(); });
}

void Evictor::pin(PrefixNode& node) {
  ++node.pins;
  unfile(node);
}

void Evictor::unpin(PrefixNode& node) {
  --node.pins;
  file(node);
}

void Evictor::touch(PrefixNode& node, Reuse reuse) {
  if (node.kind != Kind::kCheckpoint) return;
  node.base_value = std::max(node.base_value, clock_ + (reuse == Reuse::kLikely ? kLikelyReuse : 0));
  node.worth = {value_of(node), ++uses_};
}

void Evictor::house(PrefixNode& node, std::span<const Page> pages) {
  node.pages = PageList(arena_, Hold::kCached, pages);
  node.spilled = false;
  ++node.parent->resident_children;
}

PageList Evictor::restore(PrefixNode& node) {
  PageList restored(arena_);
  invariant(restored.grow_to(node.pages.size()), "a prefix is restored only when it fits");
  for (int index = 0; index < restored.size(); ++index) {
    arena_.queue_copy(spill_page(node.pages.pages()[index]), restored.pages()[index]);
  }
  house(node, restored.pages());
  return restored;
}

void Evictor::clear() {
  while (!spilled_.empty() || !resident_.empty()) drop(*(spilled_.empty() ? resident_ : spilled_).begin()->second);
}

// Making room may drop the node's children, and with them the reason to keep it.
void Evictor::evict_one() {
  invariant(!resident_.empty(), "every available page can be freed");
  PrefixNode& node = least_worth(resident_);
  clock_ = std::max(clock_, node.worth.value);
  if (is_worth_spilling(node) && make_host_room(node.pages.size()) && is_worth_spilling(node)) return spill(node);
  drop(node);
}

// A checkpoint gains in worth when a neighbour goes, which is noticed only here.
PrefixNode& Evictor::least_worth(PrefixNode::Queue& queue) {
  for (;;) {
    PrefixNode& node = *queue.begin()->second;
    const double value = node.kind == Kind::kCheckpoint ? value_of(node) : 0;
    if (value <= node.worth.value) return node;
    node.worth.value = value;
    file(node);
  }
}

double Evictor::value_of(const PrefixNode& checkpoint) const { return checkpoint.base_value + saving_of(checkpoint); }

// The tokens that it saves, as a share of those that its pages and theirs would hold as KV.
double Evictor::saving_of(const PrefixNode& checkpoint) const {
  if (can_rewind(layout_)) return 1;
  const PrefixNode* previous = checkpoint.previous_checkpoint();
  const double tokens = checkpoint.position - (previous != nullptr ? previous->position : 0);
  return tokens / (tokens + static_cast<double>(checkpoint.pages.size()) * layout_.page_tokens);
}

bool Evictor::is_worth_spilling(const PrefixNode& node) const {
  if (host_.pages() < std::max(node.pages.size(), 1)) return false;
  if (node.kind == Kind::kCheckpoint) return saving_of(node) >= kLeastSpilledSaving;
  return can_rewind(layout_) || !node.children.empty();
}

bool Evictor::make_host_room(int pages) {
  while (host_.free_pages() < pages && !spilled_.empty()) drop(least_worth(spilled_));
  return host_.free_pages() >= pages;
}

void Evictor::spill(PrefixNode& node) {
  PageList spilled(host_, Hold::kCached);
  spilled.grow_to(node.pages.size());
  for (int index = 0; index < spilled.size(); ++index) {
    arena_.queue_copy(node.pages.pages()[index], spill_page(spilled.pages()[index]));
  }
  node.pages = std::move(spilled);
  node.spilled = true;
  file(node);
  --node.parent->resident_children;
  node.parent->worth = std::max(node.parent->worth, node.worth);
  file(*node.parent);
}

void Evictor::drop(PrefixNode& node) {
  invariant(node.children.empty(), "only a leaf is dropped");
  // Those who came here will now come to the checkpoint before.
  if (node.kind == Kind::kCheckpoint && !can_rewind(layout_)) {
    if (PrefixNode* previous = node.previous_checkpoint())
      previous->base_value = std::max(previous->base_value, node.base_value);
  }
  PrefixNode& parent = *node.parent;
  if (!node.spilled) --parent.resident_children;
  parent.worth = std::max(parent.worth, node.worth);
  unfile(node);
  parent.children.erase(parent.children.find(node.key));
  file(parent);
}

// Puts a node into the queue in which it now belongs, if any. A root goes with its last child.
void Evictor::file(PrefixNode& node) {
  unfile(node);
  if (node.pins > 0) return;
  if (node.kind == Kind::kRoot) {
    if (node.children.empty()) node.parent->children.erase(node.parent->children.find(node.key));
  } else if (node.spilled ? node.children.empty() : node.resident_children == 0) {
    node.queue = node.spilled ? &spilled_ : &resident_;
    node.place = node.queue->emplace(node.worth, &node);
  }
}

// An arena hands out its top first, and a back end makes its lowest spill pages ready first.
Page Evictor::spill_page(Page host_page) const {
  return Page{arena_.pages() + host_.pages() - 1 - index_of(host_page)};
}

}  // namespace headrace
