#include "cli/draft_log.h"

#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <vector>

namespace headrace {

void DraftLog::update(const DraftStats& stats) {
  if (std::chrono::steady_clock::now() - logged_at_ >= std::chrono::seconds(10)) flush(stats);
}

void DraftLog::flush(const DraftStats& stats) {
  const auto rounds = static_cast<double>(stats.rounds - logged_.rounds);
  if (rounds > 0) {
    std::vector<double> shares;
    for (int place = 0; place < kMaxDrafts; ++place) {
      const auto accepted = static_cast<double>(stats.accepted_at[place] - logged_.accepted_at[place]);
      if (place == 0 || accepted > 0) shares.push_back(accepted / rounds);
    }
    const int64_t accepted = stats.accepted - logged_.accepted;
    spdlog::info("Drafts: {} of {} accepted, {:.2f} tokens in a round, by position {:.2f}", accepted,
                 stats.verified - logged_.verified, 1 + static_cast<double>(accepted) / rounds, fmt::join(shares, " "));
  }
  logged_ = stats;
  logged_at_ = std::chrono::steady_clock::now();
}

}  // namespace headrace
