#include "backend/cpu/executor.h"

#include <functional>

#include "backend/cpu/kernels/vector.h"
#include "backend/cpu/weight_store.h"

namespace headrace::cpu {
namespace {

// Tasks start large, to repay converting their activations and starting to fetch their weights, and end small, so that
// the threads end together.
constexpr int kMaxPanelsPerTask = 16;

// The size of the pieces that divide `count` most evenly with none above `most`.
int even_piece(int count, int most) { return ceil_div(count, ceil_div(count, most)); }

void activate(const GatedProduct& product, int token, int first, size_t count) {
  const std::span gate(product.gate.out[token] + first, count);
  const std::span up(product.up.out[token] + first, count);
  if (product.input_scales != nullptr) {
    // The products are linear, so their outputs can take the factor.
    rescale(gate, product.input_scales[token]);
    rescale(up, product.input_scales[token]);
  }
  if (product.situ) return apply_situ_gate(up, gate.data(), product.situ->gate_limit, product.situ->up_limit);
  apply_silu_gate(up, gate.data());
}

}  // namespace

Norm::Norm(const RmsNorm& norm) : weight(read_vector(norm.weight)), epsilon(norm.epsilon) {}

void Norm::apply(const float* x, float* out) const { rms_norm(x, weight, epsilon, out); }

void Executor::allocate(int64_t planned_bytes) { scratch_ = Region(workspace_bytes() + planned_bytes); }

Rows Executor::rows(Buffer buffer) const {
  return {reinterpret_cast<float*>(scratch_.data() + workspace_bytes()) + buffer.offset, buffer.stride};
}

template <typename T, typename Shape>
void Executor::divide(std::span<const T> products, Shape shape) {
  int units = 0;
  for (const T& element : products) {
    const Product& product = std::invoke(shape, element);
    units += ceil_div(product.tokens, Workspace::kRows) * product.matrix->panels();
  }

  tasks_.clear();
  for (int index = 0; index < std::ssize(products); ++index) {
    const Product& product = std::invoke(shape, products[index]);
    if (product.tokens == 0) continue;
    const int panels = product.matrix->panels();
    const int token_step = even_piece(product.tokens, Workspace::kRows);
    for (int panel = 0; panel < panels; panel = tasks_.back().end_panel) {
      const int panel_step = std::clamp(units / (2 * pool_.size()), 1, std::min(kMaxPanelsPerTask, panels - panel));
      for (int token = 0; token < product.tokens; token += token_step) {
        tasks_.push_back({index, token, std::min(token_step, product.tokens - token), panel, panel + panel_step});
        units -= panel_step;
      }
    }
  }
}

void Executor::run(Product product, const Task& task, int thread) const {
  if (product.gather) {
    product.gather += task.first_token;
  } else {
    product.in = product.in.from(task.first_token);
  }
  product.out = product.out.from(task.first_token);
  product.tokens = task.tokens;
  cpu::multiply(product, task.first_panel, task.end_panel, workspace(thread));
}

void Executor::multiply(std::span<const Product> products) {
  divide(products, std::identity());
  pool_.run(static_cast<int>(tasks_.size()),
            [&](int index, int thread) { run(products[tasks_[index].product], tasks_[index], thread); });
}

void Executor::multiply_gated(std::span<const GatedProduct> products) {
  divide(products, &GatedProduct::gate);
  pool_.run(static_cast<int>(tasks_.size()), [&](int index, int thread) {
    const Task& task = tasks_[index];
    const GatedProduct& product = products[task.product];
    run(product.gate, task, thread);
    run(product.up, task, thread);
    const int first = task.first_panel * kPanelWidth;
    for (int token = task.first_token; token < task.first_token + task.tokens; ++token) {
      activate(product, token, first, task.end_panel * kPanelWidth - first);
    }
  });
}

}  // namespace headrace::cpu
