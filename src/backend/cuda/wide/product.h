// The one matrix product behind wide.h, for a single matrix or for each expert's matrix and list of rows.
#pragma once

#include "backend/cuda/wide/activations.h"
#include "backend/cuda/wide/routing.h"

namespace headrace::cuda::wide {

enum class Epilogue : uint8_t {
  kStoreBf16,
  kStoreFloat,
  kAddFloat,
  // silu(gate) * up from the two halves of the matrix's rows, stored as activations for the matrix's own format.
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
};

void run_product(const Product& product, const Context& context);

}  // namespace headrace::cuda::wide
