// What the warps of the product kernel share. A block works through tiles of the output, and through each tile in steps
// of 128 bytes along the matrix's columns, or of 128 columns in the 4-bit formats:
//
//   scheduler (1 warp) -> tile -+-> weight loader (1 warp) -+-> ring of stages -> consumers (a warpgroup per 64 tokens)
//                               +-> token loaders (2 warps) -+
//
// Tokens lie on wgmma's M side, where a thread needs only two of their scales. The tensor cores then multiply 64 rows
// however few are real, which still takes a quarter of the time in which the weights arrive from memory. The
// 4-bit formats swap the sides, because only the M side can come from registers; see nibble_consumer.cuh.
#pragma once

#include "backend/cuda/runtime/decoder.cuh"
#include "backend/cuda/runtime/hopper.cuh"
#include "backend/cuda/wide/pair.cuh"
#include "backend/cuda/wide/product.h"

namespace headrace::cuda::wide {

inline constexpr int kStepBytes = 128;
inline constexpr int kConsumerTokens = 64;
inline constexpr int kWarpTokens = 16;
inline constexpr int kNibbleTokens = 16;  // The 4-bit formats multiply a multiple of so many.
inline constexpr int kTokenLoaders = 2 * kWarpSize;

// A block claims its next tile when it has so many steps left to load. If it did so earlier, tiles that share weights
// would not run at the same time, and some blocks would end long after the others.
inline constexpr int kLeadSteps = 6;

// A tile is kTileTokens tokens by kTileRows rows of the matrix. The kernels of kFp8Block serve kFp8Channel too.
template <WeightFormat kWeightFormat, Epilogue kKind, int kTileTokens, int kTileRows>
struct Config {
  static constexpr WeightFormat kFormat = kWeightFormat;
  static constexpr bool kScaled = encoding_for(kFormat) == Encoding::kQuantized;
  static constexpr bool kNibbles = encoding_for(kFormat) == Encoding::kInterleaved;
  static constexpr Epilogue kEpilogue = kKind;
  static constexpr int kTokens = kTileTokens;
  static constexpr int kRows = kTileRows;
  static constexpr int kChannels = kKind == Epilogue::kGate ? kRows / 2 : kRows;  // Of the output.

  // A part is as many of the tile's rows as share a scale. Under kGate, the parts are the gate and the up projection.
  static constexpr int kPartRows = kKind == Epilogue::kGate   ? kChannels
                                   : kRows % kScaleBlock == 0 ? kScaleBlock
                                                              : kRows;
  static constexpr int kParts = kRows / kPartRows;

  // In FP8 a consumer leaves the tensor cores idle half of the time, so two share the channels of a tile of few tokens.
  // For that, each half of a stage has half of the channels, of the gate and of the up projection alike.
  static constexpr bool kHalves = kScaled && kTokens > kConsumerTokens;
  static constexpr int kBoxRows = kHalves ? kChannels / 2 : kPartRows;
  static constexpr int kBoxes = kRows / kBoxRows;
  static constexpr bool kMayPair = !kNibbles && kBoxes % kPairBlocks == 0 && kTokens > kConsumerTokens;

  // What a step has of each row. A slice is kStepBytes of every token.
  static constexpr int kStepColumns = kFormat == WeightFormat::kBFloat16 ? kStepBytes / 2 : kScaleBlock;
  static constexpr int kWeightBytes = kNibbles ? kStepColumns / 2 : kStepBytes;
  static constexpr int kSlices = kNibbles ? 2 : 1;
  static constexpr int kGroupScaleBytes = kStepColumns / kScaleGroup * (kFormat == WeightFormat::kInt4 ? 2 : 1);
  static constexpr int kScaleLoaders = kNibbles ? kWarpSize : kScaled ? kParts : 0;

  static constexpr int kConsumers = kNibbles ? 2 : kTokens / kConsumerTokens;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupSize / kWarpSize;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;
  static constexpr int kStages =
      208 * 1024 / (kRows * kWeightBytes + kTokens * (kSlices * kStepBytes + int{sizeof(float4)}));
  static constexpr int kGroupScaleSlots = kNibbles ? kStages + kScalesPerFetch - 1 : 1;
};

struct ProductArgs {
  CUtensorMap weights;  // Bytes, with the rows of all groups on one axis. The box is one step of kBoxRows.
  Product product;
  TokenCount tokens;
  Blocks blocks;
  int steps;
  bool is_paired;
};

struct Tile {
  int tokens;  // 0 after the last tile.
  int group_tokens;
  int group;
  int first_channel;
  int split;
  bool is_shared;  // The other block of the pair has the same weights.
};

// A place in a ring of kSlots buffers, each with a barrier for "full" and one for "empty".
template <int kSlots>
struct RingCursor {
  int slot = 0;
  uint32_t lap = 0;  // Modulo 2.

  __device__ void wait_full(Mbarrier* full) const { full[slot].wait(lap); }
  __device__ void wait_empty(Mbarrier* empty) const { empty[slot].wait(lap ^ 1); }

  __device__ void advance() {
    if (++slot == kSlots) slot = 0, lap ^= 1;
  }
};

template <typename C>
struct Pipeline {
  std::byte weights[C::kStages][C::kRows * C::kWeightBytes];
  std::byte tokens[C::kStages][C::kSlices][C::kTokens * kStepBytes];
  std::byte staging[C::kNibbles ? 1 : C::kConsumerWarps][kWarpTokens * kStepBytes];
  // Of this step and the next three, in every fourth step.
  float4 token_scales[C::kStages][C::kScaled ? C::kTokens : 1];
  // A ring of its own, which is filled four steps at a time. The spare rows put those on different banks.
  alignas(8) std::byte group_scales[C::kGroupScaleSlots][C::kNibbles ? C::kRows + 8 : 1][C::kGroupScaleBytes];
  float weight_scales[C::kStages][C::kParts];
  Mbarrier full[C::kStages];
  Mbarrier empty[C::kStages];

  // The next tile. Its readers copy what they need at once, so it is here a whole tile before the consumers need it.
  Tile tile;
  int input_rows[C::kTokens];
  int output_rows[C::kTokens];  // -1 past the tile's tokens.
  Mbarrier tile_full;
  Mbarrier tile_empty;
  Mbarrier tile_wanted;
  Mbarrier input_written;  // Follows tile_full, once an overlapping product has written the tile's input.

  Meeting schedulers;
  Meeting weight_loaders;

  __device__ void init_barriers() {
    for (int stage = 0; stage < C::kStages; ++stage) {
      full[stage].init(1 + C::kScaleLoaders + kTokenLoaders);
      empty[stage].init(C::kConsumerWarps);
    }
    tile_full.init(kWarpSize);
    tile_empty.init(C::kThreads - kWarpSize);
    tile_wanted.init(1);
    input_written.init(kWarpSize);
    schedulers.init();
    weight_loaders.init();
    Mbarrier::publish();
  }

  // By every warp but the scheduler: for each phase of `start`, calls copy_rows(tile) while the tile's rows are here,
  // and then work(tile).
  template <typename CopyRows, typename Work>
  __device__ void for_each_tile(Mbarrier& start, const CopyRows& copy_rows, const Work& work) {
    for (RingCursor<1> cursor;; cursor.advance()) {
      cursor.wait_full(&start);
      Tile copy = tile;
      copy.tokens = __shfl_sync(kAllLanes, copy.tokens, 0);  // Tells the compiler that branches on it are uniform.
      copy_rows(copy);
      tile_empty.arrive();
      if (copy.tokens == 0) return;
      work(copy);
    }
  }
};

// Where a part of a tile starts among the rows of all groups. One that would lie past them is moved back, and its
// results are dropped.
template <typename C>
__device__ inline int first_row_of(const Matrix& matrix, const Tile& tile, int part) {
  const int part_stride = C::kEpilogue == Epilogue::kGate ? matrix.rows / 2 : C::kPartRows;
  const int row = tile.group * matrix.rows + tile.first_channel + part * part_stride;
  return part == 0 ? row : min(row, matrix.groups * matrix.rows - C::kPartRows);
}

}  // namespace headrace::cuda::wide
