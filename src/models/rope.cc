#include "models/rope.h"

#include <cmath>
#include <numbers>
#include <string>

namespace headrace {
namespace {

constexpr double kDefaultTheta = 10'000;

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

int rotated_pairs(const Config& config, int head_size, double default_share) {
  constexpr std::string_view kKey = "partial_rotary_factor";
  if (default_share == 1) config.expect(kKey, 1);
  const double pairs = config.positive(kKey, default_share) * head_size / 2;
  if (pairs != std::floor(pairs) || 2 * pairs > head_size)
    config.refuse(kKey, "but must give a whole number of a head's pairs of channels");
  return static_cast<int>(pairs);
}

}  // namespace

std::vector<float> rope_frequencies(const Config& config, int head_size, double default_share) {
  const Config rope = config.section(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  const std::string_view type_key = rope.has("rope_type") ? "rope_type" : "type";
  const std::string type = rope.find<std::string>(type_key).value_or("default");
  if (type != "default" && type != "llama3")
    rope.refuse(type_key, R"(but Headrace supports only "default" and "llama3")");
  config.expect("rope_interleaved", false);

  const double theta = rope.positive("rope_theta", config.positive("rope_theta", kDefaultTheta));
  const int pairs = rotated_pairs(rope.has("partial_rotary_factor") ? rope : config, head_size, default_share);
  std::vector<float> frequencies(pairs);
  for (int pair = 0; pair < pairs; ++pair) {
    const double frequency = std::pow(theta, -1.0 * pair / pairs);
    frequencies[pair] = static_cast<float>(type == "llama3" ? llama3_frequency(rope, frequency) : frequency);
  }
  return frequencies;
}

}  // namespace headrace
