// Spreads the work that all layers have in common over the threads, and owns their scratch and their way to other
// ranks.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <span>
#include <vector>

#include "backend/cpu/exchange.h"
#include "backend/cpu/kernels/matmul.h"
#include "backend/cpu/region.h"
#include "backend/cpu/thread_pool.h"
#include "blocks/blocks.h"

namespace headrace::cpu {

// Rows in the scratch, before it has an address.
struct Buffer {
  int64_t offset = 0;
  int64_t stride = 0;
};

// Lays buffers out one after another. Layers run one at a time, so each starts from a copy of the same plan.
class ScratchPlan {
 public:
  Buffer add(int64_t rows, int width) {
    const Buffer buffer{floats_, round_up(width, kPanelWidth)};
    floats_ += rows * buffer.stride;
    return buffer;
  }

  int64_t bytes() const { return floats_ * int64_t{sizeof(float)}; }

 private:
  int64_t floats_ = 0;
};

struct Norm {
  explicit Norm(const RmsNorm& norm);
  void apply(const float* x, float* out) const;

  std::vector<float> weight;
  float epsilon;
};

// up.out = silu(gate) * up, for two products of the same shape.
struct GatedProduct {
  Product gate, up;
  std::optional<Situ> situ;             // Replaces that activation.
  const float* input_scales = nullptr;  // If set, a factor for each token's input.
};

class Executor {
 public:
  explicit Executor(int threads, const Exchange& exchange = {}) : pool_(threads), exchange_(exchange) {}

  // The scratch takes the threads' workspaces besides the planned bytes.
  int64_t workspace_bytes() const { return pool_.size() * int64_t{sizeof(Workspace)}; }
  void allocate(int64_t planned_bytes);

  std::span<std::byte> scratch() const { return scratch_.bytes(); }
  Rows rows(Buffer buffer) const;
  Workspace& workspace(int thread) const { return reinterpret_cast<Workspace*>(scratch_.data())[thread]; }
  ThreadPool& pool() { return pool_; }
  Exchange& exchange() { return exchange_; }

  // Calls `function(token)` for each token, a few to a task.
  template <typename Function>
  void for_tokens(int tokens, const Function& function) {
    constexpr int kGrain = 16;
    pool_.run(ceil_div(tokens, kGrain), [&](int task, int /*thread*/) {
      for (int token = task * kGrain; token < std::min(tokens, (task + 1) * kGrain); ++token) function(token);
    });
  }

  // The products run side by side, so none may write what another reads or writes.
  void multiply(std::span<const Product> products);
  void multiply(std::initializer_list<Product> products) { multiply(std::span(products)); }
  void multiply_gated(std::span<const GatedProduct> products);

 private:
  struct Task {
    int product;
    int first_token, tokens;
    int first_panel, end_panel;
  };

  // Fills `tasks_`, given how to get the shape of each element.
  template <typename T, typename Shape>
  void divide(std::span<const T> products, Shape shape);
  void run(Product product, const Task& task, int thread) const;

  ThreadPool pool_;
  Exchange exchange_;
  Region scratch_;
  std::vector<Task> tasks_;
};

}  // namespace headrace::cpu
