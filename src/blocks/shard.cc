#include "blocks/shard.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "blocks/cost.h"
#include "blocks/inventory.h"
#include "core/error.h"
#include "core/overloaded.h"

namespace headrace {
namespace {

enum class Axis : uint8_t { kRows, kColumns };

// Whether equal parts of this size either start at the edge of a scale block or lie within one, and suit all kernels.
bool suits_scales(WeightFormat format, Axis axis, int size, int whole) {
  if (is_4bit(format)) return axis == Axis::kRows || size % kScaleBlock == 0;
  if (format != WeightFormat::kFp8Block) return true;
  return size % kScaleBlock == 0 || kScaleBlock % size == 0 || whole <= kScaleBlock;
}

void cut(Weight& weight, Axis axis, int first, int size) {
  const bool is_rows = axis == Axis::kRows;
  int& extent = is_rows ? weight.rows : weight.cols;
  if (first == 0 && size == extent) return;
  weight.slice = weight.in_whole();
  (is_rows ? weight.slice->first_row : weight.slice->first_col) = first;
  extent = size;
  weight.name += fmt::format(" ({} from {})", is_rows ? "rows" : "columns", first);
}

// Gives a rank its part of the width, in sizes that every kernel takes.
void narrow(GatedMlp& mlp, int ranks, int index) {
  if (ranks == 1) return;
  int width = round_up(ceil_div(mlp.down.cols, ranks), kScaleBlock / 2);
  if (!suits_scales(mlp.down.format, Axis::kColumns, width, mlp.down.cols)) width = round_up(width, kScaleBlock);
  cut(mlp.gate, Axis::kRows, index * width, width);
  cut(mlp.up, Axis::kRows, index * width, width);
  cut(mlp.down, Axis::kColumns, index * width, width);
}

void keep_share_of_experts(Experts& block, int ranks, int index) {
  if (ranks == 1) return;
  std::vector<GatedMlp> held;
  block.expert_map.assign(block.count(), Experts::kNotHeld);
  for (int expert = index * block.count() / ranks; expert < (index + 1) * block.count() / ranks; ++expert) {
    block.expert_map[expert] = static_cast<int>(held.size());
    held.push_back(std::move(block.routed[expert]));
  }
  block.routed = std::move(held);
}

// Cuts blocks down to one rank's part, in place.
class Cutter {
 public:
  Cutter(const RankPlace& place, Scope experts_scope, DType dtype)
      : place_(place),
        experts_scope_(experts_scope),
        exact_format_(dtype == DType::kFloat32 ? WeightFormat::kFloat32 : WeightFormat::kBFloat16) {}

  template <typename... Kinds>
  void operator()(std::variant<Kinds...>& any) const {
    std::visit(*this, any);
  }

  void operator()(DeltaRule& block) const {
    Weight& decay = std::visit(Overloaded{[](DeltaRule::ChannelDecay& kind) -> Weight& { return kind.projection.up; },
                                          [](DeltaRule::HeadDecay& kind) -> Weight& { return kind.projection; }},
                               block.decay);
    auto* gate_pair = std::get_if<DeltaRule::LowRank>(&block.gate);
    Weight& gate = gate_pair != nullptr ? gate_pair->up : std::get<Weight>(block.gate);
    keep_heads(block.key_heads, {&block.query, &block.key, &block.query_filter, &block.key_filter});
    keep_heads(block.heads, {&block.value, &block.value_filter, &block.beta, &decay, &gate},
               {&block.decay_bias, &block.decay_log_rate, &block.output});
  }

  void operator()(LatentAttention& block) const {
    keep_heads(block.heads, {&block.query, &block.expand, block.gate ? &*block.gate : nullptr}, {&block.output});
  }

  void operator()(GroupedAttention& block) const {
    keep_heads(block.kv_heads, {&block.key, &block.value});
    keep_heads(block.heads, {&block.query, block.gate ? &*block.gate : nullptr}, {&block.output});
  }

  void operator()(FeedForward& block) const { narrow(block.mlp, place_.layout.tensor, place_.member()); }

  void operator()(Experts& block) const {
    const int ranks = place_.size(experts_scope_);
    const int index = place_.index(experts_scope_);
    block.spans_groups = ranks > place_.layout.tensor;
    if (block.shared) narrow(*block.shared, place_.layout.tensor, place_.member());
    if (place_.layout.split_experts) return keep_share_of_experts(block, ranks, index);
    for (GatedMlp& expert : block.routed) narrow(expert, ranks, index);
  }

  void operator()(Logits& logits) const {
    if (place_.layout.tensor == 1) return;
    const int rows = round_up(ceil_div(logits.head.rows, place_.layout.tensor), kScaleBlock);
    cut(logits.head, Axis::kRows, place_.member() * rows, rows);
  }

  void operator()(ChainDrafter& chain) const {
    (*this)(chain.attention);
    (*this)(chain.mlp);
  }

  void operator()(BlockDrafter& block) const {
    for (BlockDrafter::Layer& layer : block.layers) {
      (*this)(layer.attention);
      (*this)(layer.mlp);
    }
  }

 private:
  using Weights = std::initializer_list<Weight*>;

  // The weights, of which some may be null, have the same number of rows or columns for each head.
  void keep_heads(int& heads, Weights by_rows, Weights by_columns = {}) const {
    const HeadRange held = held_heads(heads, place_.layout.tensor, place_.member());
    if (held.count == heads) return;
    for (const auto& [axis, weights] : {std::pair{Axis::kRows, by_rows}, {Axis::kColumns, by_columns}}) {
      for (Weight* weight : weights) {
        if (weight == nullptr) continue;
        const int whole = axis == Axis::kRows ? weight->rows : weight->cols;
        const int size = whole / heads * held.count;
        // Heads cannot be padded, so stored codes that they cut badly are widened.
        const bool has_stored_scales = std::holds_alternative<PackedValues>(weight->values);
        if (has_stored_scales && !suits_scales(weight->format, axis, size, whole)) weight->format = exact_format_;
        cut(*weight, axis, whole / heads * held.first, size);
      }
    }
    heads = held.count;
  }

  RankPlace place_;
  Scope experts_scope_;
  WeightFormat exact_format_;
};

// Calls `visit` with each block of the target and with the scope of its routed experts, and then likewise for the
// drafter.
template <typename Visit>
void for_each_block(const Model& model, const Visit& visit) {
  const auto offer = [&](const auto& any, Scope scope) { std::visit([&](auto& kind) { visit(kind, scope); }, any); };
  for (const Block& block : model.blocks) offer(block, Scope::kAll);
  if (!model.drafter) return;
  for (const AttentionBlock* block : attention_blocks(*model.drafter)) offer(*block, Scope::kGroup);
  if (const auto* chain = std::get_if<ChainDrafter>(&model.drafter->body)) offer(chain->mlp, Scope::kGroup);
}

std::optional<std::string> why_not(const Model& model, const RankLayout& layout) {
  std::optional<std::string> why;
  const auto check_heads = [&](int heads, int shared_heads, std::string_view kind) {
    if (heads % layout.tensor != 0) {
      why = fmt::format("{} {} heads do not divide among {} ranks", heads, kind, layout.tensor);
    } else if (shared_heads % layout.tensor != 0 && layout.tensor % shared_heads != 0) {
      why = fmt::format("{} key heads can be neither divided among {} ranks nor repeated", shared_heads, layout.tensor);
    }
  };
  for_each_block(
      model, Overloaded{
                 [&](const DeltaRule& block, Scope) { check_heads(block.heads, block.key_heads, "recurrent"); },
                 [&](const LatentAttention& block, Scope) { check_heads(block.heads, 1, "attention"); },
                 [&](const GroupedAttention& block, Scope) { check_heads(block.heads, block.kv_heads, "attention"); },
                 [&](const FeedForward&, Scope) {},
                 [&](const Experts& block, Scope scope) {
                   const int ranks = RankPlace{layout}.size(scope);
                   if (!layout.split_experts || block.count() >= ranks) return;
                   why = fmt::format("{} experts are too few for {} ranks", block.count(), ranks);
                 },
             });
  if (layout.split_experts && count_expert_blocks(model) == 0) why = "it has no experts to split";
  return why;
}

std::string flags_of(const RankLayout& layout) {
  return fmt::format("-tp {}{}{}", layout.tensor, layout.data > 1 ? fmt::format(" -dp {}", layout.data) : "",
                     layout.split_experts ? " --enable-expert-parallel" : "");
}

// Those with as many ranks, and the nearest with fewer and with more in one group.
std::vector<std::string> alternatives(const Model& model, const RankLayout& refused) {
  std::vector<std::string> found;
  const auto offer = [&](int tensor, int data) {
    for (const bool split_experts : {refused.split_experts, false}) {
      const RankLayout layout{tensor, data, split_experts};
      if (why_not(model, layout)) continue;
      found.push_back(flags_of(layout));
      return true;
    }
    return false;
  };
  const int ranks = refused.ranks();
  for (int tensor = ranks; tensor > 0; --tensor) {
    if (ranks % tensor == 0) offer(tensor, ranks / tensor);
  }
  for (int tensor = ranks - 1; tensor > 1 && !offer(tensor, 1);) --tensor;
  for (int tensor = ranks + 1; tensor <= 2 * ranks && !offer(tensor, 1);) ++tensor;
  return found;
}

}  // namespace

Model shard(const Model& model, const RankPlace& place) {
  const RankLayout& layout = place.layout;
  invariant(model.place.layout.ranks() == 1, "a shard is not cut again");
  invariant(layout.tensor > 0 && place.rank >= 0 && place.rank < layout.ranks(), "a rank lies within its layout");
  if (layout.ranks() == 1) return model;
  if (const auto why = why_not(model, layout)) {
    throw SetupError(fmt::format("The model cannot run with {}: {}. Use {}.", flags_of(layout), *why,
                                 fmt::join(alternatives(model, layout), ", or ")));
  }

  Model part = model;
  part.place = place;
  const Cutter cut_target(place, Scope::kAll, model.dtype);
  for (Block& block : part.blocks) cut_target(block);
  cut_target(part.logits);
  if (part.drafter) {
    const Cutter cut_drafter(place, Scope::kGroup, model.dtype);
    cut_drafter(part.drafter->body);
    cut_drafter(part.drafter->logits);
  }
  return part;
}

std::vector<BlockCache> block_caches(const Model& model) {
  using enum BlockCache::Kind;
  std::vector<BlockCache> caches;
  int states = 0;
  int attentions = 0;
  for_each_block(model,
                 Overloaded{
                     [&](const DeltaRule& block, Scope) {
                       constexpr int kSize = DeltaRule::kHeadSize;
                       caches.push_back(
                           {kState, states++, block.value.whole_rows() / kSize, block.key.whole_rows() / kSize, kSize});
                     },
                     [&](const LatentAttention&, Scope) {
                       caches.push_back({kLatent, attentions++, 1, 1, LatentAttention::cached_values()});
                     },
                     [&](const GroupedAttention& block, Scope) {
                       const int heads = block.key.whole_rows() / block.head_size;
                       caches.push_back({kGrouped, attentions++, heads, heads, block.head_size, block.chunk > 0});
                     },
                     [](const auto&, Scope) {},
                 });
  return caches;
}

}  // namespace headrace
