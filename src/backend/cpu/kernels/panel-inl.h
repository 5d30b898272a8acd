// The register-tiled product under all matrix and attention kernels. Highway compiles it once for each target.
#if defined(HEADRACE_CPU_PANEL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_CPU_PANEL_INL_H
#undef HEADRACE_CPU_PANEL_INL_H
#else
#define HEADRACE_CPU_PANEL_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstddef>
#include <type_traits>

#include "backend/cpu/kernels/math-inl.h"
#include "backend/cpu/kernels/types.h"
#include "core/portable.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {

using Pairs = hn::Repartition<BFloat16, Floats>;

// How a tile reads a strip of W. It goes in steps, each of which covers kInputs inputs with kBytes for each output.
template <typename W>
struct Reader {
  // The type in which activations meet the weights: BF16 only where the processor multiplies it natively.
  using Operand = std::conditional_t<HWY_ARCH_X86 && HWY_NATIVE_DOT_BF16, W, float>;
  static constexpr int kBytes = 4;
  static constexpr int kInputs = kBytes / sizeof(W);

  // The weights of kLanes outputs: for BF16 operands those of both inputs, and otherwise those of the given one.
  static HWY_INLINE Vector read(const std::byte* step, int output, int input) {
    const Vector words = load(reinterpret_cast<const float*>(step) + output);
    if constexpr (std::is_same_v<W, Operand>) return words;
    const auto pairs = hn::BitCast(Pairs(), words);
    return input == 0 ? hn::PromoteEvenTo(Floats(), pairs) : hn::PromoteOddTo(Floats(), pairs);
  }
};

template <typename W>
using Operand = typename Reader<W>::Operand;

// Converts `count` activations, and fills the last pair of vectors with zeros. It can work in place.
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

// Where the strips of a panel lie.
struct Strips {
  const std::byte* first;
  int64_t distance;    // In bytes, from one strip to the next.
  int64_t step_bytes;  // From one step of a strip to the next.
};

// out = scale * operands panel, plus what `out` held if `accumulates`, for kPanelWidth outputs.
template <typename W>
struct PanelProduct {
  const Operand<W>* operands;
  int64_t operand_stride;
  Strips panel;
  int depth;  // It is rounded up to whole steps, so the padding must be zero.
  float scale = 1;
  const float* output_scales = nullptr;  // If set, one for each output, in place of `scale`.
  bool accumulates = false;
  Rows out;
  Strips next;  // Weights that the caller needs next, in as many steps without gaps, to be fetched meanwhile.
};

// Fetches strips at an even pace through the loops of all tiles, so that the wait for memory overlaps their arithmetic.
class Prefetcher {
 public:
  HWY_INLINE explicit Prefetcher(const Strips& strips) {
    HWY_UNROLL(4)
    for (int i = 0; i < kStrips; ++i) addresses_[i] = reinterpret_cast<uintptr_t>(strips.first) + i * strips.distance;
  }

  HWY_INLINE void fetch(uintptr_t bytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(addresses_[0]), 0, 2);
    addresses_[0] += bytes;
  }

  HWY_INLINE void change_strip() { addresses_ = {addresses_[1], addresses_[2], addresses_[3], addresses_[0]}; }

 private:
  std::array<uintptr_t, kStrips> addresses_{};
};

inline constexpr int kTileRows = 6;  // Their sums fill the registers.

// Keeps a sum in its own register. AVX2 has none to spare, and GCC otherwise writes some sums over their factors and
// then spills one, which costs a third of the speed.
HWY_INLINE void pin([[maybe_unused]] Vector& sum, [[maybe_unused]] Vector a, [[maybe_unused]] Vector b) {
#if HWY_TARGET == HWY_AVX2
  asm volatile("" : "+x"(sum.raw) : "x"(a.raw), "x"(b.raw));
#endif
}

// Adds the products of one step, for the outputs from `output` on. They start a strip, or lie within one.
template <int kRows, int kVectors, typename W>
HWY_INLINE void add_step(const PanelProduct<W>& product, const Operand<W>* operands, const std::byte* step, int output,
                         Vector (&sums)[kRows][kVectors]) {
  constexpr bool kNative = std::is_same_v<Operand<W>, BFloat16>;
  constexpr int kParts = kNative ? 1 : Reader<W>::kInputs;
  HWY_UNROLL(2)
  for (int part = 0; part < kParts; ++part) {
    Vector words[kVectors];
    HWY_UNROLL(8)
    for (int v = 0; v < kVectors; ++v) {
      const std::byte* strip = step + v * kLanes / kStripWidth * product.panel.distance;
      words[v] = Reader<W>::read(strip, output % kStripWidth + v * kLanes % kStripWidth, part);
    }
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row) {
      float word;
      hwy::CopyBytes<sizeof word>(operands + row * product.operand_stride + part, &word);
      const Vector operand = splat(word);
      HWY_UNROLL(8)
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kNative) {
          Vector unused = splat(0);
          sums[row][v] = hn::ReorderWidenMulAccumulate(Floats(), hn::BitCast(Pairs(), operand),
                                                       hn::BitCast(Pairs(), words[v]), sums[row][v], unused);
        } else {
          sums[row][v] = hn::MulAdd(operand, words[v], sums[row][v]);
          if constexpr (kRows > 1) pin(sums[row][v], operand, words[v]);
        }
      }
    }
  }
}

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

// The tile fetches its share of the next weights, as one of the product's `rows`.
template <int kRows, typename W>
HWY_NOINLINE Prefetcher multiply_tile(const PanelProduct<W> product, int first_row, int rows, Prefetcher prefetcher) {
  constexpr int kVectors = tile_vectors(kRows);
  // A tall and narrow tile is slow enough for one stream to feed it, and has no time for more instructions.
  constexpr bool kFetchesOneStrip = kRows >= kTileRows && kVectors * kLanes <= kStripWidth;
  const int pace =
      ceil_div(static_cast<int>(product.next.step_bytes) * kRows, rows * ceil_div(kStripWidth, kVectors * kLanes));
  for (int output = 0; output < kPanelWidth; output += kVectors * kLanes) {
    Vector sums[kRows][kVectors];
    HWY_UNROLL(32)
    for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = splat(0);

    const Operand<W>* operands = product.operands + first_row * product.operand_stride;
    const std::byte* step = product.panel.first + output / kStripWidth * product.panel.distance;
    for (int input = 0; input < product.depth; input += Reader<W>::kInputs, step += product.panel.step_bytes) {
      add_step(product, operands + input, step, output, sums);
      HWY_UNROLL(4)
      for (int i = 0; i < kVectors * kLanes; i += kStripWidth) {
        prefetcher.fetch(pace);
        if constexpr (!kFetchesOneStrip) prefetcher.change_strip();
      }
    }
    if constexpr (kFetchesOneStrip) prefetcher.change_strip();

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
HWY_INLINE void multiply_tiles(const PanelProduct<W>& product, int first, int end, int rows, Prefetcher prefetcher) {
  for (; first + kRows <= end; first += kRows) prefetcher = multiply_tile<kRows>(product, first, rows, prefetcher);
  if constexpr (kRows > 1) multiply_tiles<kRows - 1>(product, first, end, rows, prefetcher);
}

// Computes the rows [first, end), of which there are at most kMostRows.
template <typename W, int kMostRows = Workspace::kRows>
HWY_INLINE void multiply_panel(const PanelProduct<W>& product, int first, int end) {
  const int rows = end - first;
  const Prefetcher prefetcher(product.next);
  if (rows <= kLoneTileRows<W>) {
    return multiply_tiles<std::min(kLoneTileRows<W>, kMostRows)>(product, first, end, rows, prefetcher);
  }
  multiply_tiles<std::min(kTileRows, kMostRows)>(product, first, end, rows, prefetcher);
}

}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
