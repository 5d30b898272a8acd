// Each family turns its config and its layers' tensors into a list of blocks, and refuses by name any
// setting that would alter the mathematics.
#pragma once

#include <vector>

#include "blocks/blocks.h"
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

// Empty for a plain residual stream.
std::vector<ResidualMix> kimi_linear_mixes(const Config& config, const WeightSource& body);

}  // namespace headrace
