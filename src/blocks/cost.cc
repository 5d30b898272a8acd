#include "blocks/cost.h"

#include <algorithm>
#include <cmath>

#include "blocks/footprint.h"
#include "blocks/inventory.h"
#include "core/overloaded.h"

namespace headrace {
namespace {

bool is_experts(const Block& block) { return std::holds_alternative<Experts>(block); }

// How many of a token's picks fall to the experts that this rank holds, on average.
double held_picks(const Experts& block) {
  return block.active * static_cast<double>(block.routed.size()) / block.count();
}

// The sum of `cost` over a block's weights, of whose routed experts only `experts_used` count.
template <typename Cost>
double sum_over_weights(const Block& block, double experts_used, Cost cost) {
  const auto sum = [&](const WeightList& weights) {
    double total = 0;
    for (const Weight* weight : weights) total += static_cast<double>(cost(*weight));
    return total;
  };
  const double all = sum(weights_of(block));
  const auto* experts = std::get_if<Experts>(&block);
  if (experts == nullptr) return all;
  const double unused = static_cast<double>(experts->routed.size()) - experts_used;
  return all - unused * sum(weights_of(experts->routed.front()));
}

// Without the ring, which is a way to move less.
int64_t bare_state_bytes(const Block& block) {
  const auto* rule = std::get_if<DeltaRule>(&block);
  return rule == nullptr ? 0 : rule->state_values() * size_of(DType::kFloat32);
}

// The multiply-adds with which a block mixes a prompt's tokens, apart from those with its weights.
double mixing_products(const Block& block, double tokens) {
  const double causal_pairs = tokens * (tokens + 1) / 2;
  return std::visit(
      Overloaded{
          // The state meets the key, takes the update, and meets the query.
          [&](const DeltaRule& rule) { return 3 * tokens * static_cast<double>(rule.state_values()); },
          [&](const LatentAttention& attention) {
            return causal_pairs * attention.heads * (2 * LatentAttention::kHeadSize + LatentAttention::kSharedKeySize);
          },
          [&](const GroupedAttention& attention) { return causal_pairs * attention.heads * 2 * attention.head_size; },
          [](const auto&) { return 0.0; },
      },
      block);
}

// The matrices through which a drafter caches a token, whether or not it drafts.
WeightList caching_matrices(const Model& model) {
  if (!model.drafter) return {};
  WeightList list;
  if (const auto& fuse = model.drafter->features.fuse) list.push_back(&*fuse);
  if (const auto* chain = std::get_if<ChainDrafter>(&model.drafter->body); chain != nullptr && chain->join) {
    list.push_back(&*chain->join);
  }
  for (const AttentionBlock* block : attention_blocks(*model.drafter)) {
    std::visit(
        Overloaded{[&](const LatentAttention& latent) { list.push_back(&latent.compress); },
                   [&](const GroupedAttention& grouped) { list.insert(list.end(), {&grouped.key, &grouped.value}); }},
        *block);
  }
  return list;
}

}  // namespace

double decode_bytes(const Model& model, int streams, int context, double distinct_experts) {
  auto bytes = static_cast<double>(resident_bytes(model.logits.norm.weight) + resident_bytes(model.logits.head));
  for (const Block& block : model.blocks) {
    const int64_t cached = context * kv_bytes(block, model.dtype) + 2 * bare_state_bytes(block);
    bytes += sum_over_weights(block, distinct_experts, resident_bytes) + static_cast<double>(streams * cached);
  }
  for (const Weight* matrix : caching_matrices(model)) bytes += static_cast<double>(resident_bytes(*matrix));
  return bytes;
}

PrefillFlops prefill_flops(const Model& model, int tokens) {
  const auto all_values = [](const Weight& weight) { return weight.size(); };
  const auto fp8_values = [](const Weight& weight) { return is_fp8(weight.format) ? weight.size() : 0; };
  PrefillFlops flops{.bf16 = 2 * static_cast<double>(model.logits.head.size())};  // Only the last token is scored.
  for (const Block& block : model.blocks) {
    const double active = is_experts(block) ? held_picks(std::get<Experts>(block)) : 0;
    const double fp8 = sum_over_weights(block, active, fp8_values);
    flops.fp8 += 2 * fp8 * tokens;
    flops.bf16 += 2 * ((sum_over_weights(block, active, all_values) - fp8) * tokens + mixing_products(block, tokens));
  }
  for (const Weight* matrix : caching_matrices(model)) {
    (is_fp8(matrix->format) ? flops.fp8 : flops.bf16) += 2 * static_cast<double>(matrix->size()) * tokens;
  }
  return flops;
}

Traffic needed_traffic(const Model& model, int tokens, int draws) {
  const RankLayout& layout = model.place.layout;
  Traffic traffic;
  const auto exchange = [&](int64_t rows, int width) { traffic.add(rows * width * size_of(DType::kFloat32)); };
  for (const Block& block : model.blocks) {
    const auto* experts = std::get_if<Experts>(&block);
    const int routed_width = experts != nullptr ? experts->routed.front().down.rows : 0;
    if (experts != nullptr && experts->spans_groups) {
      exchange(int64_t{layout.data} * tokens, routed_width + 2 * experts->active);  // A pick is an id and a weight.
      exchange(int64_t{layout.data} * tokens, routed_width);
    }
    const bool has_latent = experts != nullptr && experts->latent;
    if (layout.tensor > 1) exchange(tokens, model.hidden_size + (has_latent ? routed_width : 0));
  }
  if (layout.tensor > 1 && draws > 0) exchange(draws, layout.tensor * model.logits.head.rows);
  return traffic;
}

// The work is a quadratic in the length, once that is past any chunk.
int doubling_context(const Model& model) {
  constexpr int kLong = 1 << 16;
  const auto work = [&](int tokens) {
    const PrefillFlops flops = prefill_flops(model, tokens);
    return flops.bf16 + flops.fp8;
  };
  const double first = work(2) - work(1);
  const double growth = (work(3 * kLong) - 2 * work(2 * kLong) + work(kLong)) / kLong / kLong;
  return first < growth * model.max_positions ? static_cast<int>(std::ceil(first / growth)) : 0;
}

int count_expert_blocks(const Model& model) {
  return static_cast<int>(std::ranges::count_if(model.blocks, is_experts));
}

double expected_distinct_experts(const Model& model, int tokens) {
  const auto block = std::ranges::find_if(model.blocks, is_experts);
  if (block == model.blocks.end()) return 0;
  const auto& experts = std::get<Experts>(*block);
  const auto count = static_cast<double>(experts.routed.size());
  return count * (1 - std::pow(1 - 1.0 * experts.active / experts.count(), tokens));
}

}  // namespace headrace
