// The fixture of the conformance tests: a tiny model on one device, and how closely two of its runs must agree.
#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backend/rig.h"
#include "backend/states.h"
#include "backend/tiny_models.h"

namespace headrace::testing {

struct Case {
  Device device;
  Family family;
  WeightFormat format;
  std::optional<DrafterKind> drafter = {};
};

std::string name_of_case(const ::testing::TestParamInfo<Case>& info);

// Each kind of cache and of block, in a published format.
std::vector<Case> published_cases(Device device);

class Subject : public ::testing::TestWithParam<Case> {
 protected:
  void SetUp() override;

  Model model_in(WeightFormat other) const { return tiny_model(family, other, GetParam().drafter); }
  static Scores score_on_cpu(const Model& of, std::span<const Token> text);

  // To the bit on the CPU, and on the GPU within what rounding explains.
  void expect_agreement(std::string_view what, const Scores& actual, const Scores& expected) const;
  void expect_agreement(std::string_view what, const States& actual, const States& expected) const;

  // The mean error that two runs on the GPU may show.
  double tolerance() const;
  // The relative error that two runs may show in each delta-rule block's state.
  std::vector<double> state_bounds(Device on) const;

  Device device = GetParam().device;
  Family family = GetParam().family;
  WeightFormat format = GetParam().format;
  Model model = model_in(format);

 private:
  // The scores on the CPU from which the tolerance is derived.
  virtual Scores sample_scores(const Model& of) const { return score_on_cpu(of, random_tokens(300, 99)); }
  double error_of(WeightFormat rounded) const;
};

}  // namespace headrace::testing
