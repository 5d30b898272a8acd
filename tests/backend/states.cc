#include "backend/states.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "blocks/numbers.h"
#include "delta_rule/page.h"

namespace headrace::testing {
namespace {

using delta_rule::kHeadSize;
using delta_rule::kStateValues;

void replay(const delta_rule::Ring& ring, int position, float* state) {
  const int pending = position - ring.position;
  ASSERT_TRUE(pending >= 0 && pending <= delta_rule::kRingTokens)
      << "a checkpoint at " << ring.position << " cannot serve position " << position;
  for (const delta_rule::Record& record : std::span(ring.records, pending)) {
    for (const float correction : record.correction) {
      for (int key = 0; key < kHeadSize; ++key, ++state) {
        *state = *state * record.decay[key] + correction * record.key[key];
      }
    }
    state -= kStateValues;
  }
}

BlockState state_in(std::vector<std::byte> page, delta_rule::PageLayout layout, DType dtype, int position) {
  const int channels = layout.window_channels();
  constexpr int kInputs = delta_rule::kFilterTaps - 1;
  BlockState state{std::vector<float>(layout.heads * kStateValues), std::vector<float>(kInputs * channels)};
  to_floats(DType::kFloat32, page.data(), std::ssize(state.matrices), state.matrices.data());
  for (int head = 0; head < layout.heads; ++head) {
    replay(layout.slot(page.data()).rings[head], position, &state.matrices[head * kStateValues]);
  }
  for (int i = 0; i < kInputs; ++i) {
    const int64_t offset = delta_rule::window_row(position - kInputs + i) * channels * size_of(dtype);
    to_floats(dtype, &page[layout.window_offset() + offset], channels, &state.window[i * channels]);
  }
  return state;
}

}  // namespace

States read_states(Backend& backend, const Model& model, std::span<const Page> slot, int position) {
  States states;
  for (const Block& block : model.blocks) {
    if (const auto* rule = std::get_if<DeltaRule>(&block)) {
      states.push_back(state_in(read_pages(backend, slot.subspan(states.size(), 1)), {rule->heads, rule->key_heads},
                                model.dtype, position));
    }
  }
  return states;
}

std::vector<std::byte> read_pages(Backend& backend, std::span<const Page> pages) {
  const size_t size = backend.capacity().layout.page_bytes;
  std::vector<std::byte> bytes(pages.size() * size);
  for (size_t i = 0; i < pages.size(); ++i) backend.read_page(pages[i], std::span(bytes).subspan(i * size, size));
  return bytes;
}

double relative_error(std::span<const float> actual, std::span<const float> expected) {
  double distance = 0;
  double length = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    distance += std::pow(double{actual[i]} - expected[i], 2);
    length += std::pow(double{expected[i]}, 2);
  }
  return std::sqrt(distance / length);
}

}  // namespace headrace::testing
