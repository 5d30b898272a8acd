#include "engine/step_costs.h"

#include <algorithm>

namespace headrace {
namespace {

constexpr int kMaxPlainAge = 8;       // In steps.
constexpr int kMaxPatience = 256;     // Likewise. A plain step among that many costs next to nothing.
constexpr double kMemory = 16;        // The samples that a price is the mean of.
constexpr double kNoise = 0.016;      // The variance of a step's time, over that of a price before it is measured.
constexpr double kMaxSurprise = 1.5;  // A step that is off by more than this factor may have been disturbed.
constexpr double kLeastPrice = 0.01;

double share(const StepShape& shape) { return static_cast<double>(shape.drafts) / shape.rows; }

}  // namespace

void StepCosts::Price::correct(double amount, double error) {
  evidence += amount * amount - evidence / kMemory;
  value = std::max(value + amount * error / (evidence + kNoise), kLeastPrice);
}

double StepCosts::extra(const StepShape& shape) const {
  const Load& load = loads_[size_class(shape.rows)];
  const double verifying = shape.drafts > 0 ? load.drafts[size_class(shape.drafts)].value * share(shape) : 0;
  return verifying + load.pass.value * shape.passes;
}

bool StepCosts::needs_plain_step(int rows) const {
  const Load& load = loads_[size_class(rows)];
  return load.steps_since_plain >= load.patience;
}

void StepCosts::record(const StepShape& shape, int verified, double seconds) {
  if (shape.drafts == 0 && shape.passes == 0) return record_plain(shape.rows, seconds);
  Load& load = loads_[size_class(shape.rows)];
  ++load.steps_since_plain;
  if (++plain_age_ > kMaxPlainAge) plain_rows_ = 0;
  if (shape.rows != plain_rows_ || 2 * verified < shape.drafts) return;  // Missing drafts cost little.

  const double expected = 1 + extra(shape);
  const double error =
      std::clamp(seconds / plain_seconds_, expected / kMaxSurprise, expected * kMaxSurprise) - expected;
  if (shape.drafts == 0) return load.pass.correct(shape.passes, error);
  Price& measured = load.drafts[size_class(shape.drafts)];
  measured.correct(share(shape), error);
  // Good news spreads to the sizes that have not been tried. Bad news may be of one kernel or graph alone.
  for (Price& price : load.drafts) {
    if (price.evidence == 0) price.value = std::min(measured.value, kFirstDraftPrice);
  }
}

void StepCosts::record_plain(int rows, double seconds) {
  Load& load = loads_[size_class(rows)];
  if (needs_plain_step(rows)) load.patience = std::min(2 * load.patience, kMaxPatience);
  load.steps_since_plain = 0;
  plain_seconds_ =
      rows == plain_rows_ ? (plain_seconds_ + std::min(seconds, plain_seconds_ * kMaxSurprise)) / 2 : seconds;
  plain_rows_ = rows;
  plain_age_ = 0;
}

}  // namespace headrace
