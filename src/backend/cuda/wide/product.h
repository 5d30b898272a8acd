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
  int rows_per_input = 1;
  Counter* claimed_tiles = nullptr;  // Zero on entry.
  // The first product after the lists are made waits for them, and only then lets the next kernel start. So a later one
  // can find its tiles and load its weights at once.
  bool waits_for_lists = false;

  HEADRACE_PORTABLE bool exists() const { return lists.sizes != nullptr; }
};

struct Product {
  Matrix matrix;
  ActivationsView input;
  Epilogue epilogue = Epilogue::kStoreBf16;
  Activations output;
  int output_width = 0;  // A multiple of 64. Channels past it are dropped.
  Grouping grouping;     // Without one, the rows are the live tokens.
  // For kGate only.
  GateActivation activation;
  const float* input_factors = nullptr;  // If set, each row is computed as if its input were multiplied by its factor.
};

void run_product(const Product& product, const Context& context);

// run_product() for the 4-bit formats, which are compiled apart.
void run_nibble_product(const Product& product, const Context& context);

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
