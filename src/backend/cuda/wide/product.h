// The one matrix product behind wide.h, for a single matrix or for each expert's matrix and list of rows.
#pragma once

#include "backend/cuda/wide/activations.h"
#include "backend/cuda/wide/routing.h"

namespace headrace::cuda::wide {

enum class Epilogue : uint8_t {
  kStoreBf16,
  kStoreFloat,
  kAddFloat,
  // The activation of the two halves of the matrix's rows, stored in the encoding of the matrix's own format.
  kGate,
};

// For each row r in the list of group g: output[r] = matrix_g(input[r / rows_per_input]).
struct Grouping {
  ExpertLists lists;
  float token_share = 1;  // How many of the tokens a group is likely to have.
  int rows_per_input = 1;

  HEADRACE_PORTABLE bool exists() const { return lists.sizes != nullptr; }
  float likely_tokens(int tokens) const { return token_share * static_cast<float>(tokens); }
};

inline constexpr int kLargestTileTokens = 128;

// Products that are launched in a row and run at the same time. The first waits for the earlier kernels, and only then
// lets the next one start. The others wait only for the groups that they read, so no multiprocessor idles between two.
// All counters are zero on entry.
struct Overlap {
  bool leads = false;
  Counter* claimed_tiles = nullptr;  // Blocks start at different times, and tiles differ in cost.
  Counter* written = nullptr;        // If set, counts each group's outputs, for a later product.
  const Counter* awaited = nullptr;  // If set, that count of the product that writes the input.

  HEADRACE_PORTABLE bool exists() const { return claimed_tiles != nullptr; }
};

// Which of a product's blocks a launch starts. Each takes a whole multiprocessor. Only overlapping products differ.
// The numbers are even, as is that of the multiprocessors.
struct Blocks {
  int first = 0;
  int end = multiprocessor_count();
  int assigned = end;  // So many start at once, with the tile of their own number.
};

struct Product {
  Matrix matrix;
  ActivationsView input;
  Epilogue epilogue = Epilogue::kStoreBf16;
  Activations output;
  int output_width = 0;  // A multiple of 64. Channels past it are dropped.
  Grouping grouping;     // Without one, the rows are the live tokens.
  Overlap overlap;
  // A BF16 matrix without groups may be multiplied in so many equal runs of columns, to occupy more multiprocessors.
  // The input and the output then have a row for each run of each token.
  int splits = 1;
  // For kGate only.
  GateActivation activation;
  const float* input_factors = nullptr;  // If set, each row is computed as if its input were multiplied by its factor.
};

void run_product(const Product& product, const Context& context, Blocks blocks = {});

// run_product() for the 4-bit formats, which are compiled apart.
void run_nibble_product(const Product& product, Blocks blocks, const Context& context);

template <typename T>
Activations as_output(PerToken<T> rows) {
  return {.values = {reinterpret_cast<std::byte*>(rows.data), rows.stride * int64_t{sizeof(T)}}};
}

inline ActivationsView as_input(PerToken<const bf16> rows) {
  return {.values = {reinterpret_cast<const std::byte*>(rows.data), rows.stride * int64_t{sizeof(bf16)}}};
}

// What lies between the two products of an Mlp.
Activations carve_gated(Carver& carver, const Mlp& mlp, int64_t rows);

inline Product gate_up_product(const Mlp& mlp, const ActivationsView& input, const Activations& gated) {
  return {.matrix = mlp.gate_up,
          .input = input,
          .epilogue = Epilogue::kGate,
          .output = gated,
          .output_width = mlp.gate_up.rows / 2,
          .activation = mlp.activation};
}

}  // namespace headrace::cuda::wide
