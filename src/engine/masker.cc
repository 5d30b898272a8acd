#include "engine/masker.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <exception>
#include <ranges>
#include <utility>

namespace headrace {
namespace {

constexpr std::chrono::milliseconds kIdleWait{1};
constexpr std::chrono::milliseconds kLongestRound{100};  // After this, the masks that are ready do not wait for more.

void allow_all(std::span<uint32_t> masks) { std::ranges::fill(masks, ~uint32_t{0}); }

}  // namespace

void Masker::add(SequenceId id, std::shared_ptr<Constraint> constraint, int prompt_length) {
  followers_.emplace(
      id, std::make_shared<Follower>(Follower{.constraint = std::move(constraint), .length = prompt_length}));
}

std::vector<SequenceId> Masker::absentees(bool is_idle) {
  if (works_ahead() && ahead_.wait_for(kIdleWait * (is_idle ? 1 : 0)) == std::future_status::ready) {
    ahead_.get();
    lent_.clear();
  }
  std::vector<SequenceId> absent;
  std::vector<std::weak_ptr<Follower>> due;
  for (const auto& [id, follower] : followers_) {
    if (!lent_.contains(id) && (follower->saved.count() >= 0 || follower->failed || !follower->mask_ahead.empty()))
      continue;
    absent.push_back(id);
    if (works_ahead() || follower->rows_in_flight > 0) continue;
    lent_.insert(id);
    due.push_back(follower);
  }
  if (!due.empty()) work_ahead(std::move(due));
  return absent;
}

// The crew starts from the last index, and the oldest sequences go first.
void Masker::work_ahead(std::vector<std::weak_ptr<Follower>> due) {
  ahead_ = std::async(std::launch::async, [this, due = std::move(due), words = mask_words_] {
    const Clock::time_point start = Clock::now();
    crew_ahead_.run(static_cast<int>(due.size()), [&](int index) {
      const std::shared_ptr<Follower> follower = std::views::reverse(due)[index].lock();
      if (!follower || Clock::now() - start > kLongestRound) return;
      follower->mask_ahead.resize(words);
      follower->fill({}, follower->mask_ahead, 1);
    });
  });
}

void Masker::limit_drafts(const Plan& plan, std::span<DraftWish> wishes) const {
  for (size_t index = 0; index < wishes.size(); ++index) {
    const auto found = followers_.find(plan.sequences[index]);
    if (found != followers_.end() && !found->second->mask_ahead.empty()) wishes[index].drafts = 0;
  }
}

void Masker::mark_rows(Plan& plan) {
  for (size_t index = 0; index < plan.rows.size() && !followers_.empty(); ++index) {
    Row& row = plan.rows[index];
    const auto found = followers_.find(plan.sequences[index]);
    if (found == followers_.end()) continue;
    Follower& follower = *found->second;
    ++follower.rows_in_flight;
    if (!row.draws || follower.failed) continue;
    if (!follower.constraint->restricts()) {
      followers_.erase(found);
      continue;
    }
    row.constrained = true;
    marked_.push_back({found->first, mask_count_, row.drafts, row.guess, std::exchange(follower.mask_ahead, {})});
    mask_count_ += 1 + row.drafts;
  }
}

bool Masker::follow(const RowResult& row) {
  const auto found = followers_.find(row.sequence);
  if (found == followers_.end()) return true;
  Follower& follower = *found->second;
  --follower.rows_in_flight;
  for (const ScoredToken& token : row.drawn) follower.unseen.push_back(token.token);
  follower.length += row.run.count;
  follower.proposal = row.run.proposal;
  return !follower.failed;
}

void Masker::fill_masks(Backend& backend) {
  if (marked_.empty()) return;
  backend.constrain([&](std::span<uint32_t> masks) {
    mask_words_ = masks.size() / mask_count_;
    crew_.run(static_cast<int>(marked_.size()), [&](int index) {
      const MarkedRow& row = marked_[index];
      fill(row, masks.subspan(row.first_mask * mask_words_, (1 + row.drafts) * mask_words_));
    });
  });
  marked_.clear();
  mask_count_ = 0;
}

// Rows run this at the same time, and each changes only its own follower.
void Masker::fill(const MarkedRow& row, std::span<uint32_t> masks) {
  if (!row.mask_ahead.empty()) return void(std::ranges::copy(row.mask_ahead, masks.begin()));
  const auto found = followers_.find(row.sequence);
  if (found == followers_.end()) return allow_all(masks);
  Follower& follower = *found->second;
  Drafts drafts;
  if (row.drafts > 0) {
    drafts = choose_drafts(follower.unseen.back(), follower.length - 1, row.guess, follower.proposal, row.drafts);
  }
  follower.fill(std::span(drafts.tokens, drafts.count), masks, 1 + row.drafts);
}

void Masker::Follower::fill(std::span<const Token> drafts, std::span<uint32_t> masks, int count) {
  const Clock::time_point start = Clock::now();
  saved = std::min<Clock::duration>(saved + kEarnedPerToken * std::ssize(unseen), kMostSaved);
  try {
    for (const Token token : unseen) constraint->advance(token);
    unseen.clear();
    if (!constraint->restricts()) return allow_all(masks);
    constraint->fill_masks(drafts, masks.first(masks.size() / count * (1 + drafts.size())));
  } catch (const std::exception& error) {
    spdlog::warn("A request's constraint failed: {}", error.what());
    failed = true;
    allow_all(masks);
  }
  saved -= Clock::now() - start;
}

}  // namespace headrace
