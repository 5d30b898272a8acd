// Small models with random weights, in shapes that every back end takes.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "blocks/model.h"

namespace headrace::testing {

enum class Family : uint8_t {
  kDense,   // Grouped-query attention, with and without head norms, and feed-forward blocks.
  kHybrid,  // As Kimi Linear: delta rules with a decay per channel, latent attention, and sigmoid experts.
  kMixed,   // As Qwen's FP8 releases: a delta rule whose beta and decay are not quantised.
  kGated,   // As Qwen3.5: Gated DeltaNet with shared key heads, gated attention with partial rotary, softmax experts.
  kKimiK3,  // A bounded decay, gated latent attention with a low-rank query, SiTU, latent experts, attention residuals.
  kKimiK2,  // Latent attention with a low-rank query and rotary positions, and grouped routing.
  kLlama4,  // Chunked attention, a query temperature without rotary positions, and experts that scale their input.
};

enum class DrafterKind : uint8_t {
  kMtp,           // As Qwen3.5's: gated attention and experts, on the target's final norm, embedding and head.
  kLatentMtp,     // As DeepSeek-V3's, with latent attention and a head of its own.
  kEagle,         // EAGLE-3 with a reduced vocabulary, and a norm before the fusion and the residual.
  kLatentEagle,   // EAGLE-3.1 with latent attention, a norm for each tap, and normed feedback.
  kDflash,        // Two layers that see a whole block of 16.
  kDspark,        // A causal layer and a full one, both with windows; a gated Markov head, and confidence.
  kLatentDspark,  // Latent attention, taps on the mixes, a reduced vocabulary, and plainer heads.
};

inline constexpr int kTinyVocabulary = 320;
inline constexpr int kTinyPositions = 320;

// A family's weights have the same values before rounding in each format. With kFloat32 its activations are fp32 too.
// As in published models, kFp8Channel, kInt4 and kMxfp4 are for the routed experts, and the rest is then BF16.
// The heads are made many enough to divide among a group of `members`.
Model tiny_model(Family family, WeightFormat format, std::optional<DrafterKind> drafter = {}, int members = 1);

std::vector<Experts*> expert_blocks(Model& model);

// The block as a rank has it that holds these experts, in this order.
Experts holding(const Experts& whole, const std::vector<int>& experts);

// Gives quantised weights stored codes under scales of the test's choice, and owns their bytes.
class StoredScales {
 public:
  // An MXFP4 scale is the power of two below, and an unquantised weight takes `scale` as its spread.
  void set(GatedMlp& mlp, float scale);
  // Expert 0 gets scales of 0, and expert 1 of 1e-30.
  void degenerate(Experts& block);

 private:
  void set(Weight& weight, float scale);

  std::deque<std::vector<std::byte>> bytes_;
};

// Makes the embedding of one token NaN. The model then points into the returned table.
[[nodiscard]] std::vector<float> spoil_embedding(Model& model, Token token);

// A model that gives the same logits at every position. They are exact if each is a multiple of 2^-11 below 16.
// So does its drafter, if it is given logits for one.
class ConstantModel {
 public:
  explicit ConstantModel(std::span<const float> logits, std::span<const float> drafter_logits = {});

  const Model& model() const { return model_; }

 private:
  std::vector<uint16_t> head_, drafter_head_;
  Model model_;
};

std::vector<Token> random_tokens(int count, uint64_t seed, int vocabulary = kTinyVocabulary);

}  // namespace headrace::testing
