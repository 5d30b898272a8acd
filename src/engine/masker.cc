#include "engine/masker.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <exception>
#include <utility>

namespace headrace {
namespace {

void allow_all(std::span<uint32_t> masks) { std::ranges::fill(masks, ~uint32_t{0}); }

}  // namespace

void Masker::add(SequenceId id, std::shared_ptr<Constraint> constraint, int prompt_length) {
  followers_.emplace(id, Follower{.constraint = std::move(constraint), .length = prompt_length});
}

void Masker::mark_rows(Plan& plan) {
  for (size_t index = 0; index < plan.rows.size() && !followers_.empty(); ++index) {
    Row& row = plan.rows[index];
    const auto found = followers_.find(plan.sequences[index]);
    if (!row.draws || found == followers_.end() || found->second.failed) continue;
    if (!found->second.constraint->restricts()) {
      followers_.erase(found);
      continue;
    }
    row.constrained = true;
    marked_.push_back({.sequence = found->first, .first_mask = mask_count_, .drafts = row.drafts, .guess = row.guess});
    mask_count_ += 1 + row.drafts;
  }
}

bool Masker::follow(const RowResult& row) {
  const auto found = followers_.find(row.sequence);
  if (found == followers_.end()) return true;
  Follower& follower = found->second;
  for (const ScoredToken& token : row.drawn) follower.unseen.push_back(token.token);
  follower.length += row.run.count;
  follower.proposal = row.run.proposal;
  return !follower.failed;
}

void Masker::fill_masks(Backend& backend) {
  if (marked_.empty()) return;
  backend.constrain([&](std::span<uint32_t> masks) {
    const size_t words = masks.size() / mask_count_;
    crew_.run(static_cast<int>(marked_.size()), [&](int index) {
      const MarkedRow& row = marked_[index];
      fill(row, masks.subspan(row.first_mask * words, (1 + row.drafts) * words));
    });
  });
  marked_.clear();
  mask_count_ = 0;
}

// Rows run this at the same time, and each changes only its own follower.
void Masker::fill(const MarkedRow& row, std::span<uint32_t> masks) {
  const auto found = followers_.find(row.sequence);
  if (found == followers_.end()) return allow_all(masks);
  Follower& follower = found->second;
  Drafts drafts;
  if (row.drafts > 0) {
    drafts = choose_drafts(follower.unseen.back(), follower.length - 1, row.guess, follower.proposal, row.drafts);
  }
  try {
    for (const Token token : follower.unseen) follower.constraint->advance(token);
    follower.unseen.clear();
    if (!follower.constraint->restricts()) return allow_all(masks);
    const size_t used = masks.size() / (1 + row.drafts) * (1 + drafts.count);
    follower.constraint->fill_masks(std::span(drafts.tokens, drafts.count), masks.first(used));
  } catch (const std::exception& error) {
    spdlog::warn("A request's constraint failed: {}", error.what());
    follower.failed = true;
    allow_all(masks);
  }
}

}  // namespace headrace
