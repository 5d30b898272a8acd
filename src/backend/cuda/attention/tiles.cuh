// How queries, keys and values reach shared memory: one warp of a block, the loader, copies tiles into rings, and
// warpgroups consume them.
#pragma once

#include "backend/cuda/attention/rows.cuh"
#include "backend/cuda/runtime/hopper.cuh"
#include "backend/cuda/runtime/tensor_map.h"

namespace headrace::cuda::attention {

inline constexpr int kPanelColumns = 64;
inline constexpr int kWarpgroupRows = 64;
inline constexpr int kWarpgroupWarps = kWarpgroupSize / kWarpSize;

// A matrix in shared memory as wgmma wants it: swizzled panels of 64 columns.
template <int kRows, int kColumns>
struct alignas(1024) Tile {
  static constexpr int kPanelBytes = kRows * kPanelColumns * sizeof(bf16);

  bf16 panels[kColumns / kPanelColumns][kRows][kPanelColumns];
};

struct TilePlace {
  int row = 0;
  int count = 0;  // Of rows, from 1 to the tile's.
  int column = 0;
  Page page{};
};

// Copies rows of a matrix in global memory to the END of a tile, and zeroes the blank rows before them.
//
// Nothing past the wanted rows is read, be it a page's unwritten tail or another row's tokens, so NaN there cannot meet
// a weight of zero. For this the map shows the matrix as overlapping windows of kRows rows, one starting at each row,
// and a short copy begins before its window does, where the hardware supplies zeros.
template <int kRows, int kColumns>
class TileMap {
 public:
  TileMap(PerToken<const bf16> matrix, int rows, int columns) : TileMap(matrix, rows, columns, 1, 0) {}

  TileMap(const KvCache& cache, int cached_values)
      : TileMap({cache.arena.at<const bf16>(Page{}, cache.offset), cached_values}, cache.arena.page_tokens,
                cached_values, cache.arena.pages, cache.arena.page_bytes) {}

  __device__ void prefetch_map() const { prefetch_tensor_map(map_); }

  __device__ void prefetch(const TilePlace& from) const { tma_prefetch(map_, coordinates(from).values); }

  __device__ void load(void* to, Mbarrier& barrier, const TilePlace& from,
                       CachePolicy policy = CachePolicy::kNormal) const {
    tma_load(to, map_, barrier, coordinates(from).values, policy);
  }

 private:
  static constexpr int64_t kValueBytes = sizeof(bf16);

  struct Coordinates {
    int values[5];
  };

  __device__ static Coordinates coordinates(const TilePlace& place) {
    return {{0, place.count - kRows, place.column / kPanelColumns, place.row, index_of(place.page)}};
  }

  TileMap(PerToken<const bf16> matrix, int rows, int columns, int pages, int64_t page_bytes)
      : map_(make_tensor_map(matrix.data,
                             {{kPanelColumns, kValueBytes, kPanelColumns},
                              {kRows, matrix.stride * kValueBytes, kRows},
                              {columns / kPanelColumns, kPanelColumns * kValueBytes, kColumns / kPanelColumns},
                              {rows, matrix.stride * kValueBytes},
                              {pages, page_bytes}})) {}

  CUtensorMap map_;
};

// Consecutive keys of one row and one head, no more than a tile holds.
struct KeyRun {
  const Page* pages = nullptr;  // The row's.
  int head = 0;                 // Of the queries.
  int first = 0;
  int count = 0;

  // A run that starts at a multiple of 64 and has at most 64 keys lies in one page.
  __device__ TilePlace in_page(int page_tokens, int column) const {
    return {first % page_tokens, count, column, pages[first / page_tokens]};
  }
};

// Tiles on their way from the loader to the consumers. Both sides number them from 0, and `n` is that number.
template <typename Contents, int kStages>
class Ring {
 public:
  __device__ void init(int consumer_warps) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(1);
      empty_[stage].init(consumer_warps);
    }
  }

  __device__ Contents& operator[](unsigned n) { return slots_[n % kStages]; }

  // For the loader: waits for a free slot, which copy(contents, barrier) must then fill completely.
  template <typename Copy>
  __device__ void fill(unsigned n, const Copy& copy) {
    wait_until_free(n);
    full_[n % kStages].arrive_expecting(sizeof(Contents));
    copy((*this)[n], full_[n % kStages]);
  }

  __device__ void wait_until_free(unsigned n) { empty_[n % kStages].wait((n / kStages + 1) % 2); }
  __device__ void pass_unfilled(unsigned n) { full_[n % kStages].arrive(); }

  // For each warp of consumers.
  __device__ const Contents& wait(unsigned n) {
    full_[n % kStages].wait(n / kStages % 2);
    return (*this)[n];
  }

  __device__ void release(unsigned n) {
    if (lane_index() == 0) empty_[n % kStages].arrive();
  }

 private:
  Contents slots_[kStages];
  Mbarrier full_[kStages];
  Mbarrier empty_[kStages];
};

// Hands the consumers one job after another, each with its tile of queries. A job without `tiles` ends the work.
template <typename Job, int kRows, int kColumns>
class JobQueue : public Ring<Tile<kRows, kColumns>, 1> {
 public:
  __device__ void post(unsigned n, const Job& job, const TileMap<kRows, kColumns>& queries, const TilePlace& place) {
    this->wait_until_free(n);
    job_ = job;
    this->fill(n, [&](auto& tile, Mbarrier& barrier) { queries.load(&tile, barrier, place); });
  }

  __device__ void close(unsigned n) {
    this->wait_until_free(n);
    job_.tiles = 0;
    this->pass_unfilled(n);
  }

  __device__ Job take(unsigned n) {
    this->wait(n);
    Job job = job_;
    job.tiles = __shfl_sync(kAllLanes, job.tiles, 0);  // Keeps the loop, and wgmma's operands, uniform.
    return job;
  }

 private:
  Job job_;
};

template <typename Shared>
__device__ inline Shared& shared_memory() {
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
  extern __shared__ __align__(1024) std::byte dynamic_shared[];
  return *reinterpret_cast<Shared*>(dynamic_shared);
}

// A block of two consuming warpgroups and the loader's divides the registers so.
inline constexpr int kConsumerRegisters = 224;
inline constexpr int kLoaderRegisters = 56;

}  // namespace headrace::cuda::attention
