#include "models/rope.h"

#include <fmt/format.h>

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

Config rope_section(const Config& config) {
  return config.section(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
}

std::string_view type_key(const Config& rope) { return rope.has("rope_type") ? "rope_type" : "type"; }

Settings read_settings(const Config& config, std::string_view scaling, double default_theta) {
  const Config rope = rope_section(config);
  const std::string type = rope.choice(type_key(rope), {"default", scaling}, "default");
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

double yarn_growth(const Config& rope, double strength) {
  return 1 + 0.1 * strength * std::log(std::max(rope.positive("factor"), 1.0));
}

// Sines and cosines would grow by attn_factor * growth(mscale) / growth(mscale_all_dim), which must therefore be 1.
double latent_score_gain(const Config& rope) {
  rope.expect_absent("attention_factor");
  const double strength = rope.find<double>("mscale_all_dim") == 0 ? 0 : rope.positive("mscale_all_dim");
  if (rope.has("attn_factor")) {
    const double needed = yarn_growth(rope, strength) / yarn_growth(rope, rope.positive("mscale"));
    if (std::abs(rope.positive("attn_factor") - needed) > 1e-4) {
      rope.refuse("attn_factor", fmt::format("but must be {:.6}, which leaves rotations their size", needed));
    }
  } else if (rope.positive("mscale") != strength) {
    rope.refuse("mscale", "but must equal mscale_all_dim");
  }
  return std::pow(yarn_growth(rope, strength), 2);
}

double whole_head_score_gain(const Config& rope) {
  rope.expect("attn_factor", 1);
  const bool has_ratio = rope.find<double>("mscale") > 0 && rope.find<double>("mscale_all_dim") > 0;
  const double growth =
      has_ratio ? yarn_growth(rope, rope.positive("mscale")) / yarn_growth(rope, rope.positive("mscale_all_dim"))
                : yarn_growth(rope, 1);
  return std::pow(rope.positive("attention_factor", growth), 2);
}

int rotated_pairs(const Config& config, int head_size, double default_share) {
  constexpr std::string_view kKey = "partial_rotary_factor";
  if (default_share == 1) config.expect(kKey, 1);
  const double pairs = config.positive(kKey, default_share) * head_size / 2;
  if (pairs != std::floor(pairs) || 2 * pairs > head_size)
    config.refuse(kKey, "but must give a whole number of a head's pairs of channels");
  return static_cast<int>(pairs);
}

Rotation read_yarn(const Config& config, int rotated_channels, double (*score_gain)(const Config& rope)) {
  const auto [rope, is_scaled, theta] = read_settings(config, "yarn", kDefaultTheta);
  if (theta <= 1) (rope.has("rope_theta") ? rope : config).refuse("rope_theta", "but must be above 1");
  const int pairs = rotated_pairs(rope.has("partial_rotary_factor") ? rope : config, rotated_channels, 1);
  rope.expect("truncate", true);
  Rotation yarn{std::vector<float>(pairs), is_scaled ? score_gain(rope) : 1};
  for (int pair = 0; pair < pairs; ++pair) {
    yarn.frequencies[pair] =
        static_cast<float>(is_scaled ? yarn_frequency(rope, theta, pair, pairs) : std::pow(theta, -1.0 * pair / pairs));
  }
  return yarn;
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

bool has_yarn(const Config& config) {
  const Config rope = rope_section(config);
  return rope.find<std::string>(type_key(rope)) == "yarn";
}

Rotation latent_yarn(const Config& config, int rotated_channels) {
  return read_yarn(config, rotated_channels, latent_score_gain);
}

Rotation whole_head_yarn(const Config& config, int head_size) {
  return read_yarn(config, head_size, whole_head_score_gain);
}

}  // namespace headrace
