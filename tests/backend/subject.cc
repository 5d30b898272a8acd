#include "backend/subject.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <tuple>

namespace headrace::testing {
namespace {

// The first few scores that are far off.
std::string outliers(const Scores& actual, const Scores& expected, double bound) {
  std::string text = fmt::format("; {} scores, {} expected", actual.size(), expected.size());
  for (size_t i = 0, listed = 0; i < std::min(actual.size(), expected.size()) && listed < 8; ++i) {
    if (actual[i].token == expected[i].token && std::abs(actual[i].logprob - expected[i].logprob) <= bound) continue;
    text += fmt::format("\n  score {} is token {} at {:.3f}, expected {} at {:.3f}", i, actual[i].token,
                        actual[i].logprob, expected[i].token, expected[i].logprob);
    ++listed;
  }
  return text;
}

}  // namespace

std::string name_of_case(const ::testing::TestParamInfo<Case>& info) {
  constexpr std::array kFamilies = {"Dense", "Hybrid", "Mixed", "Gated", "KimiK3", "KimiK2", "Llama4"};
  constexpr std::array kFormats = {"Fp32", "Bf16", "Fp8", "Fp8Channel", "Int4", "Mxfp4"};
  constexpr std::array kDrafters = {"Mtp", "LatentMtp", "Eagle", "LatentEagle", "Dflash", "Dspark", "LatentDspark"};
  const auto [device, family, format, drafter] = info.param;
  return fmt::format("{}{}{}", kFamilies.at(static_cast<int>(family)), kFormats.at(static_cast<int>(format)),
                     drafter ? kDrafters.at(static_cast<int>(*drafter)) : "");
}

std::vector<Case> published_cases(Device device) {
  using enum WeightFormat;
  return {{device, Family::kDense, kBFloat16},   {device, Family::kHybrid, kBFloat16},
          {device, Family::kHybrid, kFp8Block},  {device, Family::kGated, kBFloat16},
          {device, Family::kKimiK3, kMxfp4},     {device, Family::kKimiK2, kInt4},
          {device, Family::kLlama4, kFp8Channel}};
}

void Subject::SetUp() {
  if (const auto why = why_unavailable(device)) GTEST_SKIP() << *why;
}

Scores Subject::score_on_cpu(const Model& of, std::span<const Token> text) {
  Rig rig(Device::kCpu, of, {.max_num_seqs = 1});
  return rig.finish_alone(rig.seat(0, text, forcing(0)));
}

// What rounding to a format costs this model: its error on the CPU against fp32.
double Subject::error_of(WeightFormat rounded) const {
  static std::map<std::tuple<Family, WeightFormat, std::optional<DrafterKind>>, double> errors;
  const auto [entry, is_new] = errors.try_emplace({family, rounded, GetParam().drafter});
  if (is_new) {
    entry->second =
        mean_error(sample_scores(model_in(rounded)), sample_scores(model_in(WeightFormat::kFloat32)), model);
  }
  return entry->second;
}

// The GPU's kernels round differently from one another. In FP8 each run may round activations as coarsely as the format
// rounds weights, which makes two runs differ by up to sqrt(2) format errors. In BF16 the results of products are
// rounded as well. The 4-bit formats round no activation, so they get no more room than BF16.
double Subject::tolerance() const {
  return std::max(3 * error_of(WeightFormat::kBFloat16), is_fp8(format) ? 2 * error_of(format) : 0);
}

// The CPU sums in one order, so its results never depend on the shape of a step.
void Subject::expect_agreement(std::string_view what, const Scores& actual, const Scores& expected) const {
  if (device == Device::kCpu) {
    EXPECT_TRUE(identical(actual, expected)) << what;
    return;
  }
  const double error = mean_error(actual, expected, model);
  fmt::print("{}: mean logprob error {:.5f}, tolerance {:.5f}\n", what, error, tolerance());
  EXPECT_LE(error, tolerance()) << what << outliers(actual, expected, 8 * tolerance());
}

// On the CPU only the test's own replay of the ring may round differently. On the GPU the bound is five times the
// relative rounding of BF16, or three times that of E4M3's mean. After a block of experts, nearly tied ones may have
// changed places for a recent token.
std::vector<double> Subject::state_bounds(Device on) const {
  std::vector<double> bounds;
  double bound = on == Device::kCpu ? 1e-6 : format == WeightFormat::kFp8Block ? 0.1 : 0.02;
  for (const Block& block : model.blocks) {
    if (on != Device::kCpu && std::holds_alternative<Experts>(block)) bound = 0.5;
    if (std::holds_alternative<DeltaRule>(block)) bounds.push_back(bound);
  }
  return bounds;
}

void Subject::expect_agreement(std::string_view what, const States& actual, const States& expected) const {
  ASSERT_EQ(actual.size(), expected.size()) << what;
  const std::vector<double> bounds = state_bounds(device);
  for (size_t i = 0; i < bounds.size(); ++i) {
    EXPECT_LE(relative_error(actual[i].matrices, expected[i].matrices), bounds[i]) << what << ": state " << i;
    EXPECT_LE(relative_error(actual[i].window, expected[i].window), bounds[i]) << what << ": window " << i;
  }
}

}  // namespace headrace::testing
