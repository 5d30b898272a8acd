#include "backend/arena.h"

#include <gmock/gmock.h>

#include "backend/tiny_models.h"
#include "core/error.h"

namespace headrace::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

constexpr int64_t kGib = int64_t{1} << 30;

class Arena : public ::testing::Test {
 protected:
  // 40 GiB of weights and 2 of scratch.
  static MemoryBudget gpu(int64_t available) { return {"the GPU", available, 40 * kGib, 2 * kGib, available / 9}; }
  MemoryBudget room_for(int64_t pages) const { return gpu(42 * kGib + pages * layout.page_bytes); }

  // Makes 32 GiB of the weights, in BF16, an expert, and 4 GiB its router, which is never quantised.
  void add_large_block(WeightFormat format) {
    const auto matrix = [](int gib, WeightFormat kept_in) {
      return Weight{.rows = gib << 14, .cols = 1 << 15, .format = kept_in};
    };
    model.blocks.emplace_back(Experts{.router = matrix(4, WeightFormat::kBFloat16),
                                      .routed = {{matrix(8, format), matrix(8, format), matrix(16, format)}}});
  }

  std::string refusal(const BackendOptions& options, const MemoryBudget& budget) const {
    try {
      plan_capacity(model, options, budget);
    } catch (const SetupError& error) {
      return error.what();
    }
    return "accepted";
  }

  Model model = tiny_model(Family::kHybrid, WeightFormat::kBFloat16);
  CacheLayout layout = lay_out_cache(model);
};

TEST_F(Arena, LeavesAPrefixCacheRoomWithinBounds) {
  const int64_t one_sequence = layout.pages_for(kTinyPositions);
  const auto pages = [&](const MemoryBudget& budget) {
    return plan_capacity(model, {.max_num_seqs = 3}, budget).pages;
  };
  EXPECT_EQ(pages(room_for(100)), 100);
  MemoryBudget large = room_for(100'000);
  EXPECT_EQ(pages(large), (3 + 256) * one_sequence);
  large.ample_cache_bytes = 50 * layout.page_bytes;
  EXPECT_EQ(pages(large), 50);
  large.ample_cache_bytes = 0;
  EXPECT_EQ(pages(large), one_sequence);
}

TEST_F(Arena, ShortensTheContextOnlyIfNoneWasAskedFor) {
  const MemoryBudget budget = room_for(layout.state_pages + 1);
  EXPECT_EQ(plan_capacity(model, {}, budget).max_model_len, layout.page_tokens);
  EXPECT_THAT(refusal({.max_model_len = layout.page_tokens + 1}, budget),
              HasSubstr("--max-model-len " + std::to_string(layout.page_tokens) + " or less"));
  EXPECT_THAT(refusal({.max_model_len = kTinyPositions + 1}, room_for(1000)), HasSubstr("checkpoint declares"));
}

TEST_F(Arena, AnOverrideIsKeptOrRefused) {
  EXPECT_EQ(plan_capacity(model, {.max_num_seqs = 1, .pages = 77}, room_for(77)).pages, 77);
  EXPECT_THAT(refusal({.pages = 78}, room_for(77)), HasSubstr("--num-gpu-blocks-override 77 or less"));
  EXPECT_THAT(refusal({.pages = layout.state_pages}, room_for(77)), HasSubstr("too few"));
}

TEST_F(Arena, ARefusalNamesTheSizesAndOnlyFlagsThatHelp) {
  add_large_block(WeightFormat::kBFloat16);
  EXPECT_THAT(refusal({}, gpu(30 * kGib)),
              AllOf(HasSubstr("needs 42.0 GiB"), HasSubstr("30.0 GiB is available"), HasSubstr("--quantization fp8"),
                    Not(HasSubstr("--max-")), Not(HasSubstr("--gpu-memory-utilization"))));
  model = tiny_model(Family::kHybrid, WeightFormat::kFp8Block);
  add_large_block(WeightFormat::kFp8Block);
  EXPECT_THAT(refusal({}, gpu(41 * kGib)), AllOf(HasSubstr("--gpu-memory-utilization"),
                                                 HasSubstr("--max-num-batched-tokens"), Not(HasSubstr("fp8"))));
  EXPECT_THAT(refusal({}, gpu(30 * kGib)), Not(HasSubstr("--")));

  MemoryBudget shared_card = gpu(41 * kGib);
  shared_card.withheld_bytes = 0;
  EXPECT_THAT(refusal({}, shared_card), Not(HasSubstr("--gpu-memory-utilization")));
}

TEST_F(Arena, Fp8IsAdvisedOnlyIfTheModelThenFits) {
  add_large_block(WeightFormat::kBFloat16);  // Of the 42 GiB that are needed, FP8 saves 16.
  EXPECT_THAT(refusal({}, gpu(27 * kGib)), HasSubstr("--quantization fp8"));
  EXPECT_THAT(refusal({}, gpu(25 * kGib)), AllOf(Not(HasSubstr("fp8")), HasSubstr("more devices")));
}

TEST_F(Arena, FreshPagesAreThoseARowStartsOrOverwrites) {
  const std::vector<Page> kv = {Page{5}, Page{6}, Page{7}, Page{8}};
  const std::vector<Page> slot = {Page{1}};
  const std::vector<Page> other_slot = {Page{2}};
  const std::vector<Token> tokens(layout.page_tokens);
  const auto fresh = [&](const Row& row) { return fresh_pages({&row, 1}, layout); };
  EXPECT_THAT(fresh({.tokens = tokens, .kv_pages = kv, .write_state = slot}), ElementsAre(Page{5}, Page{1}));
  EXPECT_THAT(fresh({.position = 1, .tokens = tokens, .kv_pages = kv, .read_state = slot, .write_state = slot}),
              ElementsAre(Page{6}));
  EXPECT_THAT(
      fresh({.phase = Phase::kDecode, .position = 1, .kv_pages = kv, .read_state = slot, .write_state = other_slot}),
      ElementsAre(Page{2}));
}

TEST_F(Arena, AChunkStartsItsPagesAfreshUnlessARowMayStillBeInTheLastOne) {
  const CacheLayout chunked{.page_tokens = 32, .chunks = ChunkLayout{.tokens = 20, .page_tokens = 8}};
  const std::vector<Page> kv = {Page{1}, Page{2}};
  const std::vector<Page> chunk = {Page{5}, Page{6}, Page{7}};
  const std::vector<Token> token = {0};
  const auto fresh = [&](Phase phase, int position) {
    const Row row{.phase = phase, .position = position, .tokens = token, .kv_pages = kv, .chunk_pages = chunk};
    return fresh_pages({&row, 1}, chunked);
  };
  EXPECT_THAT(fresh(Phase::kDecode, 16), ElementsAre(Page{7}));
  EXPECT_THAT(fresh(Phase::kPrefill, 20), ElementsAre(Page{5}));
  EXPECT_THAT(fresh(Phase::kDecode, 20), ElementsAre());
  EXPECT_THAT(fresh(Phase::kDecode, 28), ElementsAre(Page{6}));
  EXPECT_THAT(fresh(Phase::kDecode, 32), ElementsAre(Page{2}));
}

TEST_F(Arena, ADrafterSharesTheKvPagesAndItsReachCountsOnlyIfItProposes) {
  model = tiny_model(Family::kDense, WeightFormat::kBFloat16, DrafterKind::kDflash);
  layout = lay_out_cache(model);
  constexpr int64_t kBlockBytes = int64_t{64} * 256 * 2;  // Each block caches 256 values.
  EXPECT_THAT(layout.kv_offsets, ElementsAre(0, kBlockBytes, 2 * kBlockBytes, 3 * kBlockBytes));
  EXPECT_EQ(layout.page_bytes, 4 * kBlockBytes);

  const std::vector<Page> kv = {Page{1}, Page{2}};
  Row row{.phase = Phase::kDecode, .position = 60, .kv_pages = kv, .drafts = 3};
  EXPECT_THAT(fresh_pages({&row, 1}, layout), ElementsAre());
  row.proposes = 1;
  EXPECT_THAT(fresh_pages({&row, 1}, layout), ElementsAre(Page{2}));
}

TEST_F(Arena, ChunkedBlocksFillPagesOfTheirOwnAndNeedOneChunk) {
  const GroupedAttention whole{.kv_heads = 8, .head_size = 128};
  GroupedAttention chunked = whole;
  chunked.chunk = 8192;
  model = {.max_positions = 1 << 20, .blocks = {chunked, chunked, whole, chunked}};
  layout = lay_out_cache(model);
  constexpr int64_t kBlockBytes = int64_t{64} * 2048 * 2;
  EXPECT_EQ(layout.page_tokens, 192);
  EXPECT_EQ(layout.page_bytes, 3 * kBlockBytes);
  EXPECT_THAT(layout.kv_offsets, ElementsAre(0, kBlockBytes, 0, 2 * kBlockBytes));
  EXPECT_EQ(plan_capacity(model, {}, room_for(4)).max_model_len, 192);
  EXPECT_EQ(plan_capacity(model, {}, room_for(1000 + 8192 / 64)).max_model_len, 192'000);

  chunked.chunk = 100;
  model.blocks.emplace_back(chunked);
  EXPECT_THAT(refusal({}, room_for(1000)), HasSubstr("both 8192 and 100"));
}

}  // namespace
}  // namespace headrace::testing
