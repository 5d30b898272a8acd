#include "backend/tiny_models.h"

#include <bit>
#include <cmath>
#include <string>

namespace headrace::testing {
namespace {

class Builder {
 public:
  Builder(int hidden, WeightFormat format) : hidden_(hidden), format_(format) {}

  Weight weight(int rows, int cols, WeightFormat format, float center, float spread) {
    ++count_;
    return {.name = std::to_string(count_),
            .rows = rows,
            .cols = cols,
            .format = format,
            .values = RandomValues{random_bits(1, count_), center, spread}};
  }

  Weight vector(int size, float center, float spread) {
    return weight(1, size, WeightFormat::kFloat32, center, spread);
  }
  RmsNorm norm(int size) { return {vector(size, 1, 0.3F), 1e-5F}; }

  // Its outputs are `gain` times as large as its inputs.
  Weight matrix(int rows, int cols, float gain = 1) {
    return weight(rows, cols, format_, 0, gain * std::sqrt(3.0F / static_cast<float>(cols)));
  }

  Weight unquantized(int rows, int cols, float gain = 1) {
    Weight result = matrix(rows, cols, gain);
    if (format_ == WeightFormat::kFp8Block) result.format = WeightFormat::kBFloat16;
    return result;
  }

  DeltaRule delta_rule(int heads) {
    constexpr int kSize = DeltaRule::kHeadSize;
    const int width = heads * kSize;
    const auto filter = [&] { return weight(width, DeltaRule::kFilterTaps, WeightFormat::kFloat32, 0, 0.8F); };
    return {.norm = norm(hidden_),
            .heads = heads,
            .key_heads = heads,
            .query = matrix(width, hidden_),
            .key = matrix(width, hidden_),
            .value = matrix(width, hidden_),
            .query_filter = filter(),
            .key_filter = filter(),
            .value_filter = filter(),
            .decay = DeltaRule::ChannelDecay{{matrix(kSize, hidden_), unquantized(width, kSize)}},
            .decay_bias = vector(width, -3, 4),  // From a memory of hundreds of tokens to almost none.
            .decay_log_rate = vector(heads, 0, 1),
            .beta = matrix(heads, hidden_),
            .gate = DeltaRule::LowRank{matrix(kSize, hidden_), unquantized(width, kSize)},
            .head_norm = norm(kSize),
            .output = matrix(hidden_, width)};
  }

  LatentAttention latent_attention(int heads) {
    using Block = LatentAttention;
    return {.norm = norm(hidden_),
            .heads = heads,
            .scale = 1 / std::sqrt(192.0F),
            .query = matrix(heads * (Block::kHeadSize + Block::kSharedKeySize), hidden_, kQueryGain),
            .compress = matrix(Block::cached_values(), hidden_),
            .latent_norm = norm(Block::kLatentSize),
            .expand = unquantized(heads * 2 * Block::kHeadSize, Block::kLatentSize),
            .output = matrix(hidden_, heads * Block::kHeadSize)};
  }

  GroupedAttention grouped_attention(int heads, int kv_heads, int size, bool has_head_norms) {
    GroupedAttention block{.norm = norm(hidden_),
                           .heads = heads,
                           .kv_heads = kv_heads,
                           .head_size = size,
                           .scale = kQueryGain / std::sqrt(static_cast<float>(size)),
                           .query = matrix(heads * size, hidden_),
                           .key = matrix(kv_heads * size, hidden_),
                           .value = matrix(kv_heads * size, hidden_),
                           .output = matrix(hidden_, heads * size)};
    if (has_head_norms) {
      block.query_norm = norm(size);
      block.key_norm = norm(size);
    }
    for (int i = 0; i < size; i += 2) block.frequencies.push_back(static_cast<float>(std::pow(1e4, -1.0 * i / size)));
    return block;
  }

  GatedMlp mlp(int width) { return {matrix(width, hidden_), matrix(width, hidden_), matrix(hidden_, width)}; }
  FeedForward feed_forward(int width) { return {norm(hidden_), mlp(width)}; }

  Experts experts(int count, int active, int width) {
    Experts block{.norm = norm(hidden_),
                  .router = unquantized(count, hidden_),
                  .selection_bias = vector(count, 0, 0.1F),
                  .active = active,
                  .scale = 1.2F,
                  .shared = mlp(width)};
    for (int i = 0; i < count; ++i) block.routed.push_back(mlp(width));
    return block;
  }

 private:
  static constexpr float kQueryGain = 2;  // Sharpens attention, so that a wrong token in the cache shows.

  int hidden_;
  WeightFormat format_;
  int count_ = 0;
};

template <typename T>
StoredValues stored(DType dtype, const std::vector<T>& values) {
  return {dtype, reinterpret_cast<const std::byte*>(values.data())};
}

}  // namespace

Model tiny_model(Family family, WeightFormat format) {
  const int hidden = family == Family::kDense ? 192 : 256;
  Builder make(hidden, format);
  Model model{.hidden_size = hidden,
              .vocabulary_size = kTinyVocabulary,
              .max_positions = kTinyPositions,
              .dtype = format == WeightFormat::kFloat32 ? DType::kFloat32 : DType::kBFloat16,
              .embedding = {make.unquantized(kTinyVocabulary, hidden, 16)},
              .logits = {make.norm(hidden), make.unquantized(kTinyVocabulary, hidden, 2)}};
  if (family == Family::kDense) {
    model.blocks = {make.grouped_attention(6, 2, 64, false), make.feed_forward(320),
                    make.grouped_attention(2, 1, 128, true), make.feed_forward(320)};
  } else {
    model.blocks = {make.delta_rule(2),      make.feed_forward(384), make.latent_attention(4),
                    make.experts(8, 2, 128), make.delta_rule(2),     make.experts(8, 2, 128)};
  }
  return model;
}

std::vector<float> spoil_embedding(Model& model, Token token) {
  Weight& weight = model.embedding.table;
  std::vector<float> table(weight.size());
  read_floats(weight, 0, weight.size(), table.data());
  std::fill_n(&table[token * weight.cols], weight.cols, NAN);
  weight.values = stored(DType::kFloat32, table);
  return table;
}

// The blocks add nothing to a stream of ones, and each row of the head is a logit in two BF16 parts, then zeros.
ConstantModel::ConstantModel(std::span<const float> logits) {
  constexpr int kHidden = 128;
  const int vocabulary = static_cast<int>(logits.size());
  head_.resize(logits.size() * kHidden);
  for (int token = 0; token < vocabulary; ++token) {
    const float coarse = std::trunc(logits[token] * 16) / 16;
    head_[token * kHidden] = std::bit_cast<uint32_t>(coarse) >> 16;
    head_[token * kHidden + 1] = std::bit_cast<uint32_t>(logits[token] - coarse) >> 16;
  }

  Builder make(kHidden, WeightFormat::kBFloat16);
  GroupedAttention attention = make.grouped_attention(2, 1, 64, false);
  attention.output = make.matrix(kHidden, attention.output.cols, 0);
  FeedForward feed_forward = make.feed_forward(128);
  feed_forward.mlp.down = make.matrix(kHidden, 128, 0);
  model_ = {.hidden_size = kHidden,
            .vocabulary_size = vocabulary,
            .max_positions = kTinyPositions,
            .embedding = {make.weight(vocabulary, kHidden, WeightFormat::kBFloat16, 1, 0)},
            .blocks = {attention, feed_forward},
            .logits = {{make.vector(kHidden, 1, 0), 1e-12F}, make.matrix(vocabulary, kHidden)}};
  model_.logits.head.values = stored(DType::kBFloat16, head_);
}

std::vector<Token> random_tokens(int count, uint64_t seed, int vocabulary) {
  std::vector<Token> tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = static_cast<Token>(random_bits(random_bits(seed, 0), i) % vocabulary);
  return tokens;
}

}  // namespace headrace::testing
