#include "backend/cpu/layers/peer_tokens.h"

#include <algorithm>
#include <cstring>

#include "backend/cpu/kernels/vector.h"

namespace headrace::cpu {

PeerTokens::PeerTokens(const Experts& block, LayerSetup& setup)
    : width_(block.routed.front().down.rows),
      active_(block.active),
      groups_(setup.model.place.layout.data),
      own_(setup.add_buffer(parcel_floats())),
      all_(setup.scratch.add(int64_t{groups_} * setup.max_tokens + 1, parcel_floats())),  // Kernels read past a row.
      sums_(setup.scratch.add(int64_t{groups_} * setup.max_tokens, width_)),
      all_picks_(int64_t{groups_} * setup.max_tokens * active_) {}

void PeerTokens::add(RoutedExperts& experts, const Pass& pass, Rows in, std::span<const Pick> picks, Rows sum,
                     Executor& executor) {
  const Rows sums = executor.rows(sums_);
  std::fill(sums[0], sums[groups_ * pass.peer_tokens], 0.0F);
  experts.add_token_major(parcels(all_, executor), dispatch(pass, in, picks, executor), sums, executor);

  const Rows own{executor.rows(own_).data, sums.stride};
  executor.exchange().scatter_sums(Scope::kPeers, sums, own, pass.peer_tokens);
  const size_t width = width_;
  executor.for_tokens(pass.tokens, [&](int token) { add_scaled({own[token], width}, 1, sum[token]); });
}

// Returns the picks of all groups. A row that only levels the groups has none, so its input is never read.
std::span<const Pick> PeerTokens::dispatch(const Pass& pass, Rows in, std::span<const Pick> picks, Executor& executor) {
  const Rows own = parcels(own_, executor);
  const Rows all = parcels(all_, executor);
  const std::vector<Pick> none(active_, {.expert = Pick::kNone});
  executor.for_tokens(pass.peer_tokens, [&](int token) {
    const bool is_real = token < pass.tokens;
    if (is_real) std::copy_n(in[token], width_, own[token]);
    std::memcpy(own[token] + width_, is_real ? &picks[token * active_] : none.data(), active_ * sizeof(Pick));
  });
  executor.exchange().gather(Scope::kPeers, own, all, pass.peer_tokens);

  const int tokens = groups_ * pass.peer_tokens;
  for (int token = 0; token < tokens; ++token) {
    std::memcpy(static_cast<void*>(&all_picks_[token * active_]), all[token] + width_, active_ * sizeof(Pick));
  }
  return std::span(all_picks_).first(tokens * active_);
}

}  // namespace headrace::cpu
