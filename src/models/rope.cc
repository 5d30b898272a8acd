#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>

namespace headrace {
namespace {

struct Settings {
  Config rope;
  bool is_scaled;
  double theta;
};

Settings read_settings(const Config& config, std::string_view scaling, double default_theta) {
  const Config rope = config.section(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  const std::string type = rope.choice(rope.has("rope_type") ? "rope_type" : "type", {"default", scaling}, "default");
  return {rope, type == scaling, rope.positive("rope_theta", config.positive("rope_theta", default_theta))};
}

// Llama 3.1 slows the channels that made few turns over the original context, keeps those that made many, and blends
// the ones between.
double llama3_frequency(const Config& rope, double frequency) {
  const double turns = rope.positive("original_max_position_embeddings") * frequency / (2 * std::numbers::pi);
  const double few = rope.positive("low_freq_factor");
  const double many = rope.positive("high_freq_factor");
  if (many < few) rope.refuse("high_freq_factor", "but must be at least low_freq_factor");
  const double kept = turns >= many ? 1 : turns <= few ? 0 : (turns - few) / (many - few);
  return std::lerp(frequency / rope.positive("factor"), frequency, kept);
}

// YaRN does the same, but blends by the pair's index.
double yarn_frequency(const Config& rope, double theta, int pair, int pairs) {
  const auto pair_with_turns = [&](double turns) {
    const double context = rope.positive("original_max_position_embeddings");
    return pairs * std::log(context / (2 * std::numbers::pi * turns)) / std::log(theta);
  };
  const double low = std::max(std::floor(pair_with_turns(rope.positive("beta_fast", 32))), 0.0);
  const double high = std::min(std::ceil(pair_with_turns(rope.positive("beta_slow", 1))), 2.0 * pairs - 1);
  const double slowed = std::clamp((pair - low) / (high == low ? 1e-3 : high - low), 0.0, 1.0);
  return std::pow(theta, -1.0 * pair / pairs) * std::lerp(1.0, 1 / rope.positive("factor"), slowed);
}

double yarn_score_gain(const Config& rope) {
  rope.expect_absent("attention_factor");
  rope.expect("truncate", true);
  const double strength = rope.positive("mscale_all_dim");
  if (rope.positive("mscale") != strength) rope.refuse("mscale", "but must equal mscale_all_dim");
  return std::pow(1 + 0.1 * strength * std::log(std::max(rope.positive("factor"), 1.0)), 2);
}

int rotated_pairs(const Config& config, int head_size, double default_share) {
  constexpr std::string_view kKey = "partial_rotary_factor";
  if (default_share == 1) config.expect(kKey, 1);
  const double pairs = config.positive(kKey, default_share) * head_size / 2;
  if (pairs != std::floor(pairs) || 2 * pairs > head_size)
    config.refuse(kKey, "but must give a whole number of a head's pairs of channels");
  return static_cast<int>(pairs);
}

}  // namespace

std::vector<float> rope_frequencies(const Config& config, int head_size, double default_share, double default_theta) {
  const auto [rope, is_scaled, theta] = read_settings(config, "llama3", default_theta);
  config.expect("rope_interleaved", false);
  const int pairs = rotated_pairs(rope.has("partial_rotary_factor") ? rope : config, head_size, default_share);
  std::vector<float> frequencies(pairs);
  for (int pair = 0; pair < pairs; ++pair) {
    const double frequency = std::pow(theta, -1.0 * pair / pairs);
    frequencies[pair] = static_cast<float>(is_scaled ? llama3_frequency(rope, frequency) : frequency);
  }
  return frequencies;
}

Yarn read_yarn(const Config& config, int rotated_channels) {
  const auto [rope, is_scaled, theta] = read_settings(config, "yarn", kDefaultTheta);
  if (theta <= 1) (rope.has("rope_theta") ? rope : config).refuse("rope_theta", "but must be above 1");
  const int pairs = rotated_pairs(rope.has("partial_rotary_factor") ? rope : config, rotated_channels, 1);
  Yarn yarn{std::vector<float>(pairs), is_scaled ? yarn_score_gain(rope) : 1};
  for (int pair = 0; pair < pairs; ++pair) {
    yarn.frequencies[pair] =
        static_cast<float>(is_scaled ? yarn_frequency(rope, theta, pair, pairs) : std::pow(theta, -1.0 * pair / pairs));
  }
  return yarn;
}

}  // namespace headrace
