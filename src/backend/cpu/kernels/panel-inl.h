// The register-tiled product under all matrix and attention kernels. Highway compiles it once for each target.
#if defined(HEADRACE_CPU_PANEL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_CPU_PANEL_INL_H
#undef HEADRACE_CPU_PANEL_INL_H
#else
#define HEADRACE_CPU_PANEL_INL_H
#endif

#include <algorithm>
#include <type_traits>

#include "backend/cpu/kernels/math-inl.h"
#include "backend/cpu/kernels/types.h"
#include "core/portable.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {

using Words = hn::RebindToUnsigned<Floats>;
using Pairs = hn::Repartition<BFloat16, Floats>;

// The type in which activations meet weights of type W: BF16 only where the processor multiplies it natively.
template <typename W>
using Operand = std::conditional_t<HWY_ARCH_X86 && HWY_NATIVE_DOT_BF16 && std::is_same_v<W, BFloat16>, BFloat16, float>;

// Converts `count` activations, and fills the last pair of vectors with zeros.
template <typename T>
HWY_INLINE void to_operands(const float* values, int count, T* out) {
  const auto put = [&](Vector low, Vector high, int at) HWY_ATTR {
    if constexpr (std::is_same_v<T, float>) {
      store(low, out + at);
      store(high, out + at + kLanes);
    } else {
      hn::StoreU(hn::OrderedDemote2To(Pairs(), low, high), Pairs(), out + at);
    }
  };
  int i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    put(load(values + i), load(values + i + kLanes), i);
  }
  if (i < count) {
    put(hn::LoadN(Floats(), values + i, count - i),
        hn::LoadN(Floats(), values + i + kLanes, std::max(count - i - kLanes, 0)), i);
  }
}

// A stride for rows of `count` operands that does not map them all to one cache set.
constexpr int operand_stride(int count) { return round_up(count + 1, 32); }

// out = scale * operands panel, plus what `out` held if `accumulates`, for kPanelWidth outputs.
template <typename W>
struct PanelProduct {
  const Operand<W>* operands;
  int operand_stride;
  const W* panel;
  int width = kPanelWidth;  // The outputs that the panel's words are laid out for.
  int depth;                // With BF16 weights an odd depth is rounded up, so the padding must be zero.
  float scale = 1;
  const float* output_scales = nullptr;  // If set, one for each output, in place of `scale`.
  bool accumulates = false;
  Rows out;
  const void* next;         // Weights that the caller needs next, in as many words, to be fetched meanwhile.
  int next_word_bytes = 4;  // Less if they are compressed.
};

// Fetches memory at an even pace through the loops of all tiles, so that the wait for it overlaps their arithmetic.
struct Prefetcher {
  uintptr_t address;
  uintptr_t step;

  template <int kLines>
  HWY_INLINE void advance() {
    HWY_UNROLL(4)
    for (int line = 0; line < kLines; ++line, address += step) {
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    }
  }
};

// Adds the products of one word of weights for each output.
template <int kRows, int kVectors, typename W>
HWY_INLINE void add_word(const Operand<W>* operands, int stride, const W* weights, Vector (&sums)[kRows][kVectors]) {
  constexpr bool kNative = std::is_same_v<Operand<W>, BFloat16>;
  constexpr int kParts = std::is_same_v<W, Operand<W>> ? 1 : 2;
  HWY_UNROLL(2)
  for (int part = 0; part < kParts; ++part) {
    Vector words[kVectors];
    HWY_UNROLL(8)
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (std::is_same_v<W, float>) {
        words[v] = load(weights + v * kLanes);
      } else {
        const auto pairs = hn::LoadU(Pairs(), weights + 2 * v * kLanes);
        words[v] = kNative     ? hn::BitCast(Floats(), pairs)
                   : part == 0 ? hn::PromoteEvenTo(Floats(), pairs)
                               : hn::PromoteOddTo(Floats(), pairs);
      }
    }
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row) {
      float word;
      hwy::CopyBytes<sizeof word>(operands + row * stride + part, &word);
      const Vector operand = splat(word);
      HWY_UNROLL(8)
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kNative) {
          Vector unused = splat(0);
          sums[row][v] = hn::ReorderWidenMulAccumulate(Floats(), hn::BitCast(Pairs(), operand),
                                                       hn::BitCast(Pairs(), words[v]), sums[row][v], unused);
        } else {
          sums[row][v] = hn::MulAdd(operand, words[v], sums[row][v]);
        }
      }
    }
  }
}

inline constexpr int kTileRows = 6;  // Their sums fill the registers.

// With native BF16 products, two more rows whose sums spill cost less than a second tile. Memory streams at full speed
// only during the first sweep over a panel, and this lets a row with all its drafts get by with one.
template <typename W>
inline constexpr int kLoneTileRows = std::is_same_v<Operand<W>, BFloat16> ? 8 : kTileRows;

// As many vectors of outputs as the registers hold for a tile.
constexpr int tile_vectors(int rows) {
  return std::min(kPanelWidth / kLanes, rows == 1 ? 8 : rows == 2 || HWY_REGISTERS >= 32 ? 4 : 2);
}

// Whether a product reads its panel once, from front to back.
template <typename W>
constexpr bool takes_one_sweep(int rows) {
  return rows <= kLoneTileRows<W> && tile_vectors(rows) * kLanes == kPanelWidth;
}

template <int kRows, typename W>
HWY_NOINLINE Prefetcher multiply_tile(const PanelProduct<W> product, int first_row, Prefetcher prefetcher) {
  constexpr int kGroup = 4 / sizeof(W);
  constexpr int kVectors = tile_vectors(kRows);
  for (int output = 0; output < kPanelWidth; output += kVectors * kLanes) {
    Vector sums[kRows][kVectors];
    HWY_UNROLL(32)
    for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = splat(0);

    const Operand<W>* operands = product.operands + first_row * product.operand_stride;
    const W* weights = product.panel + output * kGroup;
    for (int input = 0; input < product.depth; input += kGroup, weights += product.width * kGroup) {
      add_word(operands + input, product.operand_stride, weights, sums);
      prefetcher.advance<ceil_div(kVectors * kLanes, 16)>();
    }

    HWY_UNROLL(32)
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int column = output + i % kVectors * kLanes;
      float* out = product.out[first_row + i / kVectors] + column;
      const Vector scale = product.output_scales ? load(product.output_scales + column) : splat(product.scale);
      const Vector before = product.accumulates ? load(out) : splat(0);
      store(hn::MulAdd(sums[i / kVectors][i % kVectors], scale, before), out);
    }
  }
  return prefetcher;
}

template <int kRows, typename W>
HWY_INLINE void multiply_tiles(const PanelProduct<W>& product, int first, int end, Prefetcher prefetcher) {
  for (; first + kRows <= end; first += kRows) prefetcher = multiply_tile<kRows>(product, first, prefetcher);
  if constexpr (kRows > 1) multiply_tiles<kRows - 1>(product, first, end, prefetcher);
}

// Computes the rows [first, end).
template <typename W>
HWY_INLINE void multiply_panel(const PanelProduct<W>& product, int first, int end) {
  const bool is_lone = end - first <= kLoneTileRows<W>;
  const uintptr_t step = ceil_div(16 * product.next_word_bytes, is_lone ? 1 : ceil_div(end - first, kTileRows));
  const Prefetcher prefetcher{reinterpret_cast<uintptr_t>(product.next), step};
  if (is_lone) return multiply_tiles<kLoneTileRows<W>>(product, first, end, prefetcher);
  multiply_tiles<kTileRows>(product, first, end, prefetcher);
}

}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
