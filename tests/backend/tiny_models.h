// Small models with random weights, in shapes that every back end takes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "blocks/model.h"

namespace headrace::testing {

enum class Family : uint8_t {
  kDense,    // Grouped-query attention, with and without head norms, and feed-forward blocks.
  kHybrid,   // As Kimi Linear: delta rules with a decay per channel, latent attention, and sigmoid experts.
  kBounded,  // As Kimi K3: the decay has a lower bound.
  kGated,    // As Qwen3.5: Gated DeltaNet with shared key heads, gated attention with partial rotary, softmax experts.
};

inline constexpr int kTinyVocabulary = 320;
inline constexpr int kTinyPositions = 320;

// A family's weights have the same values before rounding in each format. With kFloat32 its activations are fp32 too.
Model tiny_model(Family family, WeightFormat format);

// Makes the embedding of one token NaN. The model then points into the returned table.
[[nodiscard]] std::vector<float> spoil_embedding(Model& model, Token token);

// A model that gives the same logits at every position. They are exact if each is a multiple of 2^-11 below 16.
class ConstantModel {
 public:
  explicit ConstantModel(std::span<const float> logits);

  const Model& model() const { return model_; }

 private:
  std::vector<uint16_t> head_;
  Model model_;
};

std::vector<Token> random_tokens(int count, uint64_t seed, int vocabulary = kTinyVocabulary);

}  // namespace headrace::testing
