#include "backend/cuda/ranks/routed_stage.h"

#include <algorithm>

#include "backend/cuda/ranks/exchange.h"
#include "backend/cuda/ranks/rows.h"

namespace headrace::cuda {

ExpertRecords RoutedStage::own_records() const {
  return {memory_.records, experts_, pass_.memory().exchange->place().group() * pass_.batch().peer_tokens};
}

void RoutedStage::run(PerToken<float> sums) const {
  if (pass_.batch().peer_tokens > 0) return run_with_peers(sums);
  run_held(pass_, own_records(), sums);
}

void RoutedStage::run_held(const Pass& pass, const ExpertRecords& records, PerToken<float> sums) const {
  const int width = routed_width(experts_);
  clear_rows(sums, {width, pass.batch().tokens, pass.stream()});
  pass.open_local(sums, sums, norm_, {width, 1}, memory_.routed_state)
      ->add_routed(experts_, {records.inputs, records.logits}, distinct_experts_, norm_);
}

// Each group's dead tokens travel too, but the kernels take only those at the end, so the live ones are packed first.
void RoutedStage::run_with_peers(PerToken<float> sums) const {
  Exchange& exchange = *pass_.memory().exchange;
  const auto& peers = memory_.peers;
  const cudaStream_t stream = pass_.stream();
  const int width = routed_width(experts_);
  const ExpertRecords all(memory_.records, experts_);
  const PeerPlaces places{all.live_counts, exchange.sharing().groups, pass_.batch().peer_tokens};
  const int count = places.groups * places.group_tokens;

  write_live_count(pass_.batch().tokens, own_records().live_counts.data, stream);
  exchange.gather(Scope::kPeers, std::span(memory_.records, count * ExpertRecords::bytes_each(experts_)), stream);
  list_live_places(places, peers.places, peers.tile_tokens, peers.tile_counts, stream);

  const ExpertRecords packed(peers.tile_records, experts_);
  const PerToken<float> packed_sums{peers.tile_sums, width};
  for (int first = 0; first < count; first += peers.tile_tokens) {
    const TokenCount tokens{peers.tile_counts + first / peers.tile_tokens, std::min(peers.tile_tokens, count - first)};
    const PerToken<const int> sources{peers.places + first, 1};
    const Pass tile(pass_.memory(), {tokens}, stream);
    tile.gather({{all.logits, sources, experts_.router.rows, {}, packed.logits},
                 {all.inputs, sources, width, {}, packed.inputs}});
    run_held(tile, packed, packed_sums);
    scatter_rows(packed_sums, sources.data, {peers.sums, width}, {width, tokens, stream});
  }
  exchange.scatter_sums(Scope::kPeers, std::span(peers.sums, int64_t{count} * width), sums.data, stream);
}

}  // namespace headrace::cuda
