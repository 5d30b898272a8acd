// A rank reads only its shard.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <deque>

#include "backend/backend.h"
#include "backend/cpu/region.h"
#include "backend/thread_ranks.h"
#include "backend/tiny_models.h"
#include "blocks/inventory.h"
#include "blocks/shard.h"

namespace headrace::testing {
namespace {

// Stands in for mapped files. To read a page that has not been opened is to crash.
class LockedFiles {
 public:
  explicit LockedFiles(const Model& model) {
    for (const Weight* weight : weights_of(model)) {
      const cpu::Region& file = files_.emplace_back(weight->size() * kValueBytes);
      protect(file.bytes(), PROT_NONE);
      const_cast<Weight*>(weight)->values = StoredValues{DType::kBFloat16, file.data()};
    }
  }

  // The pages with the weight's rows. A part of their columns lies on the same pages.
  static void open(const Weight& weight) {
    const WeightSlice slice = weight.in_whole();
    const int64_t row_bytes = slice.whole_cols * kValueBytes;
    const int64_t first = slice.first_row * row_bytes / kPageBytes * kPageBytes;
    const int64_t end = std::min(slice.first_row + weight.rows, slice.whole_rows) * row_bytes;
    const std::byte* file = std::get<StoredValues>(weight.values).data;
    if (first < end) protect({file + first, file + end}, PROT_READ);
  }

 private:
  static constexpr int64_t kValueBytes = 2;
  static constexpr int64_t kPageBytes = 4096;

  static void protect(std::span<const std::byte> bytes, int access) {
    ASSERT_EQ(mprotect(const_cast<std::byte*>(bytes.data()), bytes.size(), access), 0);
  }

  std::deque<cpu::Region> files_;
};

TEST(Loading, ARankTouchesOnlyItsOwnRowsAndExperts) {
  for (const RankLayout& layout : {RankLayout{4, 1, false}, {2, 2, true}}) {
    run_ranks(layout, [&](RankPlace place, Collectives& collectives) {
      const Model model = tiny_model(Family::kGated, WeightFormat::kBFloat16, DrafterKind::kMtp, layout.tensor);
      const LockedFiles files(model);
      const Model part = shard(model, place);
      for (const Weight* weight : weights_of(part)) LockedFiles::open(*weight);

      const BackendOptions options{.max_num_seqs = 1,
                                   .max_num_batched_tokens = 16,
                                   .pages = 8,
                                   .max_drafts = kMaxDrafts,
                                   .collectives = &collectives};
      const int64_t loaded = make_backend(Device::kCpu, part, options)->capacity().weight_bytes;
      EXPECT_LT(loaded, measure_backend(Device::kCpu, model, options).weight_bytes * 0.6);
    });
  }
}

}  // namespace
}  // namespace headrace::testing
