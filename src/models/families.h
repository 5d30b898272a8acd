// Each family turns its config and its layers' tensors into a list of blocks, and refuses by name any
// setting that would alter the mathematics.
#pragma once

#include <vector>

#include "blocks/blocks.h"
#include "blocks/drafter.h"
#include "checkpoint/config.h"
#include "models/weight_source.h"

namespace headrace {

// Far above any published model, and low enough that the rows of any stored tensor can be counted in an int.
inline constexpr int kMaxLayers = 512;
inline constexpr int kMaxHeads = 1024;
inline constexpr int kMaxHeadSize = 1024;
inline constexpr int kMaxExperts = 2048;
inline constexpr int kMaxWidth = 1 << 18;
inline constexpr int kMaxVocabulary = 1 << 22;
inline constexpr int kMaxPositions = 1 << 28;

std::vector<Block> deepseek_blocks(const Config& config, const WeightSource& layers);
std::vector<Block> kimi_linear_blocks(const Config& config, const WeightSource& layers);
std::vector<Block> llama_blocks(const Config& config, const WeightSource& layers);
std::vector<Block> llama4_blocks(const Config& config, const WeightSource& layers);
std::vector<Block> qwen3_blocks(const Config& config, const WeightSource& layers);
std::vector<Block> qwen3_next_blocks(const Config& config, const WeightSource& layers);
std::vector<Block> qwen3_5_blocks(const Config& config, const WeightSource& layers);

// Multi-token prediction: a layer that was trained with the model to draft for it, and shares its embedding and head.
struct MtpHead {
  ChainDrafter body;
  RmsNorm norm;  // Before the logits.
};

// Where a family stores such layers, and how it reads one.
std::vector<WeightSource> deepseek_mtp_places(const Config& config, const WeightSource& root);
std::vector<WeightSource> qwen_mtp_places(const Config& config, const WeightSource& root);
MtpHead deepseek_mtp_head(const Config& config, const WeightSource& place);
MtpHead qwen_mtp_head(const Config& config, const WeightSource& place);

// Empty for a plain residual stream.
std::vector<ResidualMix> kimi_linear_mixes(const Config& config, const WeightSource& body);

}  // namespace headrace
