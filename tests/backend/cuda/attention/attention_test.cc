#include <gtest/gtest.h>

#include "backend/cuda/attention/trial.h"

namespace headrace::cuda {
namespace {

constexpr int64_t kBeyond32Bits = 6LL << 30;
constexpr RowShape kDead{0, 0};

const std::vector<RowShape> kDecodeEdges{{0}, {63}, kDead, {64}, {191}, {192}, {700}, {1}, kDead};
const std::vector<RowShape> kDraftEdges{kDead,     {0, 16},  {62, 4},  kDead,    {60, 4}, {64, 2},
                                        {185, 16}, {300, 1}, {127, 7}, {500, 3}, kDead};
const std::vector<RowShape> kPrefillEdges{{0, 1}, {0, 129}, {0, 64}, {191, 2}, {70, 128}, {300, 1}, {5, 300}};

// Short turns after long contexts, between rows that are not split.
const std::vector<RowShape> kTurns{{0, 40}, {9000, 200}, {6100, 3}, {7, 9}, {8191, 65}};

// Uneven rows. For decoding, some of them are dead.
std::vector<RowShape> many_rows(int count, int max_position, int max_tokens) {
  std::vector<RowShape> shapes(count);
  for (int i = 0; i < count; ++i) {
    shapes[i] = {static_cast<int>(random_bits(1, i) % max_position),
                 static_cast<int>(random_bits(2, i) % max_tokens) + 1};
    if (max_tokens <= 16 && i % 7 == 5) shapes[i] = kDead;
  }
  return shapes;
}

class AttentionTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "Needs a GPU";
  }
};

using LatentDecode = AttentionTest;
using LatentPrefill = AttentionTest;
using GroupedDecode = AttentionTest;
using GroupedPrefill = AttentionTest;

TEST_F(LatentDecode, MatchesAtTheEdgesOfTilesAndPages) {
  for (const int heads : {2, 32}) {
    SCOPED_TRACE(heads);
    Trial(LatentMixer(heads), Phase::kDecode, kDecodeEdges).check_all();
  }
}

void check_latent_variants(Phase phase, const std::vector<RowShape>& rows) {
  for (const LatentMixer& mixer :
       {LatentMixer(12, kKimiK3), LatentMixer(64, kKimiK2), LatentMixer(96, kKimiK3), LatentMixer(128, kKimiK2)}) {
    SCOPED_TRACE(mixer.heads);
    Trial(mixer, phase, rows).check_all();
  }
}

TEST_F(LatentDecode, RotatesAndGates) { check_latent_variants(Phase::kDecode, kDecodeEdges); }

TEST_F(LatentDecode, SplitsLongContexts) {
  const LatentMixer mixer(3);
  Trial(mixer, Phase::kDecode, {{8400}}).check_all();
  Trial(mixer, Phase::kDecode, std::vector<RowShape>(9, {1024})).check_all();  // Leaves room to pad the strands.
  Trial(mixer, Phase::kDecode, {{5}, {26000}, {1000}}).check_all();
}

TEST_F(LatentDecode, ServesBatchesOfAnySize) {
  const LatentMixer mixer(2, {.rotary = true, .gate = true});
  for (const int rows : {1, 2, 5, 16, 17, 65, 257, 530}) {
    SCOPED_TRACE(rows);
    Trial(mixer, Phase::kDecode, many_rows(rows, 150, 1)).check_all();
  }
}

TEST_F(LatentDecode, DeadRowsAloneTouchNothing) { Trial(LatentMixer(2), Phase::kDecode, {kDead, kDead}).check_all(); }

TEST_F(LatentDecode, OneGraphServesAnyRows) {
  Trial(LatentMixer(2, kKimiK2), Phase::kDecode, kDecodeEdges).check_graph();
}

TEST_F(LatentDecode, ReachesFarPages) {
  Trial(LatentMixer(2), Phase::kDecode, kDecodeEdges, kBeyond32Bits).check_all();
}

TEST_F(LatentDecode, ServesRowsOfSeveralTokens) {
  Trial(LatentMixer(32), Phase::kDecode, kDraftEdges).check_all();
  Trial(LatentMixer(12, kKimiK3), Phase::kDecode, kDraftEdges).check_all();
  Trial(LatentMixer(5, kKimiK2), Phase::kDecode, many_rows(150, 150, 8)).check_all();
}

TEST_F(LatentDecode, ServesTheShapesOfDrafters) {
  Trial(LatentMixer(96, kKimiK2), Phase::kDecode, {{125, 7}, {3, 7}}).check_all();
  Trial(LatentMixer(64, kKimiK2), Phase::kDecode, {{700, 16}}).with_mask({.causal = false}).check_all();
}

TEST_F(LatentDecode, SharesLongContextsInTeams) {
  const LatentMixer mixer(32);
  Trial(mixer, Phase::kDecode, {{9000, 4}}).check_all();
  Trial(mixer, Phase::kDecode, {{100, 1}, {6000, 5}, {700, 16}, {900, 2}}).check_all();
}

TEST_F(LatentDecode, ServesAMillionTokens) { Trial(LatentMixer(1), Phase::kDecode, {{1'000'000, 2}}).check_once(); }

TEST_F(LatentDecode, OneGraphServesRowsOfAnyLength) {
  const LatentMixer mixer(12, {.rotary = true, .gate = true});
  Trial(mixer, Phase::kDecode, kDraftEdges).check_graph();
  Trial(mixer, Phase::kDecode, kDecodeEdges).with_room_for(16).check_all();
}

void check_masks(const Mixer& mixer) {
  for (const bool causal : {true, false}) {
    for (const int window : {0, 1, 3, 64, 150}) {
      SCOPED_TRACE(testing::Message() << "causal " << causal << ", window " << window);
      Trial(mixer, Phase::kDecode, kDraftEdges).with_mask({causal, window}).check_once();
    }
  }
  Trial(mixer, Phase::kDecode, {{30'000, 8}, {10, 8}}).with_mask({.window = 1024}).check_all();
}

TEST_F(LatentDecode, AppliesMasks) { check_masks(LatentMixer(6, kKimiK2)); }

void check_appends(const Mixer& mixer) {
  Trial(mixer, Phase::kPrefill, kPrefillEdges).only_appending().check_all();
  Trial(mixer, Phase::kDecode, many_rows(40, 400, 8)).only_appending().check_all();
  Trial(mixer, Phase::kDecode, {kDead}).only_appending().check_all();
}

TEST_F(LatentDecode, AppendsWithoutAttending) {
  check_appends(LatentMixer(2));
  check_appends(LatentMixer(2, kKimiK2));
}

TEST_F(LatentPrefill, SplitsLongContexts) {
  Trial(LatentMixer(12, {.rotary = true, .gate = true}), Phase::kPrefill, kTurns).check_all();
  Trial(LatentMixer(2), Phase::kPrefill, {{6000, 700}, {6000, 500}}).check_all();
}

TEST_F(LatentPrefill, MatchesAtTheEdgesOfTilesAndPages) {
  for (const int heads : {2, 11}) {
    SCOPED_TRACE(heads);
    Trial(LatentMixer(heads), Phase::kPrefill, kPrefillEdges).check_all();
  }
}

TEST_F(LatentPrefill, RotatesAndGates) { check_latent_variants(Phase::kPrefill, {{0, 2}, {130, 129}}); }

TEST_F(LatentPrefill, MatchesWithMoreJobsThanBlocks) {
  Trial(LatentMixer(32), Phase::kPrefill, {{0, 700}}).check_all();
}

TEST_F(LatentPrefill, CarriesLongContextsThroughPasses) {
  const std::vector<RowShape> rows{{10, 20}, {5000, 1100}, {0, 33}, {500, 300}, {600, 1}};
  Trial(LatentMixer(2), Phase::kPrefill, rows).check_all();
  Trial(LatentMixer(2, {.rotary = true, .gate = true}), Phase::kPrefill, rows).check_all();
}

TEST_F(LatentPrefill, PacksManyShortRows) {
  Trial(LatentMixer(2, kKimiK2), Phase::kPrefill, many_rows(100, 30, 20)).check_all();
}

TEST_F(LatentPrefill, ReachesFarPages) {
  Trial(LatentMixer(2), Phase::kPrefill, kPrefillEdges, kBeyond32Bits).check_all();
}

void check_grouped_shapes(Phase phase, const std::vector<RowShape>& rows) {
  for (const GroupedMixer& mixer :
       {GroupedMixer({9, 3, 64}, kLlama), GroupedMixer({16, 8, 128}, kQwen3), GroupedMixer({32, 8, 128}, kLlama),
        GroupedMixer({1, 1, 64}, kLlama), GroupedMixer({142, 2, 64}, kQwen3Next),
        GroupedMixer({16, 2, 256}, kQwen3Next), GroupedMixer({8, 2, 256}, kLlama),
        GroupedMixer({24, 4, 256}, kQwen3Next), GroupedMixer({40, 8, 128}, kLlama4Global)}) {
    SCOPED_TRACE(mixer.heads);
    Trial(mixer, phase, rows).check_all();
  }
}

TEST_F(GroupedDecode, MatchesAtTheEdgesOfTilesAndPages) { check_grouped_shapes(Phase::kDecode, kDecodeEdges); }

TEST_F(GroupedDecode, SeesOnlyItsChunkAndRotatesByTheWholePosition) {
  const GroupedMixer mixer({40, 8, 128}, kQwen3);
  Trial(mixer, Phase::kDecode, kDecodeEdges).in_chunk_at(3001).check_all();
  Trial(mixer, Phase::kDecode, kDecodeEdges).in_chunk_at(3001).check_graph();
}

TEST_F(GroupedDecode, ServesLargeBatches) {
  Trial(GroupedMixer({4, 2, 128}, kQwen3), Phase::kDecode, many_rows(257, 300, 1)).check_all();
}

TEST_F(GroupedDecode, RotatesAccuratelyAtLargePositions) {
  Trial(GroupedMixer({2, 1, 64}, kLlama), Phase::kDecode, {{131'071}}).check_all();
}

TEST_F(GroupedDecode, OneGraphServesAnyRows) {
  Trial(GroupedMixer({9, 3, 64}, kLlama), Phase::kDecode, kDecodeEdges).check_graph();
}

TEST_F(GroupedDecode, ServesRowsOfSeveralTokens) { check_grouped_shapes(Phase::kDecode, kDraftEdges); }

TEST_F(GroupedDecode, ServesTheShapesOfDrafters) {
  for (const GroupedAttentionShape shape :
       {GroupedAttentionShape{64, 64, 128}, {64, 16, 64}, {64, 8, 128}, {32, 4, 128}, {32, 2, 128}}) {
    SCOPED_TRACE(shape.kv_heads);
    Trial(GroupedMixer(shape, kQwen3), Phase::kDecode, {{185, 16}, kDead, {700, 7}})
        .with_mask({.causal = false})
        .check_all();
  }
}

TEST_F(GroupedDecode, SharesLongContextsInTeams) {
  Trial(GroupedMixer({32, 2, 128}, kQwen3Next), Phase::kDecode, {{100, 1}, {9000, 9}, {700, 16}}).check_all();
}

TEST_F(GroupedDecode, OneGraphServesRowsOfAnyLength) {
  const GroupedMixer mixer({16, 2, 256}, kQwen3Next);
  Trial(mixer, Phase::kDecode, kDraftEdges).in_chunk_at(3001).check_graph();
  Trial(mixer, Phase::kDecode, many_rows(100, 200, 3)).with_room_for(16).check_all();
}

TEST_F(GroupedDecode, AppliesMasks) { check_masks(GroupedMixer({14, 2, 64}, kQwen3)); }

TEST_F(GroupedDecode, AppendsWithoutAttending) {
  check_appends(GroupedMixer({9, 3, 64}, kLlama));
  check_appends(GroupedMixer({40, 40, 128}, kQwen3));
}

TEST_F(GroupedPrefill, SplitsLongContexts) {
  Trial(GroupedMixer({16, 2, 256}, kQwen3Next), Phase::kPrefill, kTurns).check_all();
  Trial(GroupedMixer({9, 3, 64}, kLlama), Phase::kPrefill, kTurns).in_chunk_at(3001).check_all();
}

TEST_F(GroupedPrefill, ServesAMillionTokens) {
  Trial(GroupedMixer({2, 1, 64}, kLlama), Phase::kPrefill, {{1'000'000, 100}}).check_once();
}

TEST_F(GroupedPrefill, MatchesAtTheEdgesOfTilesAndPages) { check_grouped_shapes(Phase::kPrefill, kPrefillEdges); }

TEST_F(GroupedPrefill, SeesOnlyItsChunkAndRotatesByTheWholePosition) {
  Trial(GroupedMixer({10, 2, 128}, kQwen3), Phase::kPrefill, kPrefillEdges).in_chunk_at(3001).check_all();
}

TEST_F(GroupedPrefill, PacksManyShortRows) {
  Trial(GroupedMixer({4, 2, 128}, kQwen3), Phase::kPrefill, many_rows(100, 300, 20)).check_all();
}

TEST_F(GroupedPrefill, ReachesFarPages) {
  Trial(GroupedMixer({2, 1, 256}, kQwen3Next), Phase::kPrefill, {{3000, 200}, {100, 200}}, kBeyond32Bits).check_all();
}

}  // namespace
}  // namespace headrace::cuda
