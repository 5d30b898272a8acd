#include <gtest/gtest.h>

#include <cstring>
#include <functional>
#include <optional>
#include <utility>

#include "backend/cuda/attention/mixers.h"
#include "backend/cuda/attention/paged_rows.h"

namespace headrace::cuda {
namespace {

constexpr int kPageTokens = 192;
constexpr int64_t kCacheOffset = 3 * 1024;
constexpr int kFirstToken = 37;  // Earlier ones belong to the rows of the other phase.
constexpr int kGap = 8;          // Between one token's values and the next one's.

// Bytes that make BF16 and fp32 values zero, NaN and about 1e38.
constexpr int kZero = 0x00;
constexpr int kNan = 0xFF;
constexpr int kHuge = 0x7E;

// A rounding to BF16 errs by up to 2^-8 and on average by 1.7e-3. A cached value has one. An output has up to five in a
// row, of which the scores magnify the first.
constexpr double kCacheTolerance = 3e-3;
constexpr double kOutputTolerance = 1.2e-2;

using Bf16s = std::vector<bf16>;

Bf16s filled(size_t count, int byte) {
  Bf16s values(count);
  std::memset(static_cast<void*>(values.data()), byte, count * sizeof(bf16));
  return values;
}

Vector widen(std::span<const bf16> values) {
  Vector wide(values.size());
  std::ranges::transform(values, wide.begin(), [](bf16 value) { return static_cast<float>(value); });
  return wide;
}

bool same_bits(std::span<const bf16> a, std::span<const bf16> b) {
  return a.size() == b.size() && std::memcmp(std::as_bytes(a).data(), std::as_bytes(b).data(), a.size_bytes()) == 0;
}

// One step with random inputs and earlier tokens. All else that the kernels can reach is poisoned.
class Trial {
 public:
  struct Outcome {
    Bf16s cache;
    Bf16s out;
  };

  // The arena is stretched to at least `arena_bytes`.
  Trial(const Mixer& mixer, Phase phase, const std::vector<RowShape>& shapes, int64_t arena_bytes = 0)
      : mixer_(mixer),
        phase_(phase),
        paged_(shapes, kPageTokens, kFirstToken),
        max_row_tokens_(paged_.max_row_tokens()),
        page_bytes_(
            round_up<int64_t>(std::max(kCacheOffset + array_bytes(), arena_bytes / paged_.arena_pages()), 1024)),
        projected_stride_(mixer.projected_values() + kGap),
        out_stride_(mixer.out_values() + kGap) {}

  // The rows' shapes now count from the start of a chunk at this position. What came before it is freed.
  Trial& in_chunk_at(int position) {
    chunk_start_ = position;
    return *this;
  }

  Trial& with_mask(const AttentionMask& mask) {
    mask_ = mask;
    return *this;
  }

  // As a graph that was captured for longer rows.
  Trial& with_room_for(int row_tokens) {
    max_row_tokens_ = row_tokens;
    return *this;
  }

  Trial& only_appending() {
    only_appends_ = true;
    return *this;
  }

  void check_once() const { check_against_reference(run(kNan)); }

  void check_all() const {
    const Outcome clean = run(kZero);
    check_against_reference(clean);
    for (const int poison : {kNan, kHuge}) {
      SCOPED_TRACE(poison);
      const Outcome poisoned = run(poison);
      check_same_rows(clean, poisoned, 1);
      check_rest_is_untouched(poisoned, poison);
      if (paged_.rows().size() > 1) check_same_rows(clean, run(poison, 2), 2);
    }
  }

  // Replays one graph with dead rows, and then with the real ones.
  void check_graph() const { check_same_rows(run(kZero), run(kNan, 1, true), 1); }

 private:
  int64_t array_bytes() const { return int64_t{kPageTokens} * mixer_.cached_values * sizeof(bf16); }

  // The kind of pages that is not in use is wild.
  std::vector<DeviceRow> launched_rows() const {
    std::vector<DeviceRow> rows = paged_.rows();
    for (DeviceRow& row : rows) {
      row.chunk_pages = chunk_start_ ? std::exchange(row.kv_pages, PagedRows::kWild) : PagedRows::kWild;
      row.chunk_position = chunk_start_ ? row.position : PagedRows::kWild;
      row.position += chunk_start_.value_or(0);
    }
    return rows;
  }

  template <typename Array>
  auto cache_of(Array& cache, const DeviceRow& row, int position) const {
    return std::span(cache).subspan(paged_.cache_index(row, position) * mixer_.cached_values, mixer_.cached_values);
  }

  template <typename Array>
  auto out_of(Array& out, int token) const {
    return std::span(out).subspan(token * out_stride_, mixer_.out_values());
  }

  Bf16s projection(int token) const { return random_vector<bf16>(mixer_.projected_values(), 1000 + token, 2); }

  // From the noise in either precision.
  template <typename T>
  std::span<const T> earlier_token(const std::vector<T>& noise, const DeviceRow& row, int position) const {
    const size_t first = random_bits(row.first_token, position) % (noise.size() - mixer_.cached_values);
    return std::span(noise).subspan(first, mixer_.cached_values);
  }

  // Over every `row_step`-th row that lives.
  void for_each_row(size_t row_step, const std::function<void(const DeviceRow&)>& visit) const {
    for (size_t i = 0; i < paged_.rows().size(); i += row_step) {
      SCOPED_TRACE(testing::Message() << "row " << i);
      if (paged_.rows()[i].token_count > 0) visit(paged_.rows()[i]);
    }
  }

  Bf16s cache_before(int poison, size_t row_step) const {
    Bf16s cache = filled(paged_.arena_pages() * array_bytes() / sizeof(bf16), poison);
    for_each_row(row_step, [&](const DeviceRow& row) {
      for (int position = 0; position < row.position; ++position) {
        std::ranges::copy(earlier_token(noise_, row, position), cache_of(cache, row, position).begin());
      }
    });
    return cache;
  }

  // With a `row_step` of 2, the inputs and the earlier tokens of odd rows are poison too.
  Outcome run(int poison, size_t row_step = 1, bool in_graph = false) const {
    Bf16s projected = filled(paged_.end_token() * projected_stride_, poison);
    for_each_row(row_step, [&](const DeviceRow& row) {
      for (int token = row.first_token; token < row.first_token + row.token_count; ++token) {
        std::ranges::copy(projection(token), &projected[token * projected_stride_]);
      }
    });

    const bool decodes = phase_ == Phase::kDecode;
    const StepLimits limits{.rows = static_cast<int>(paged_.rows().size()),
                            .tokens = paged_.end_token(),
                            .decode_row_tokens = decodes ? max_row_tokens_ : 1};
    const DeviceArray<bf16> device_projected(projected);
    const DeviceArray<Page> pages(paged_.pages());
    const std::vector<DeviceRow> host_rows = launched_rows();
    DeviceArray<DeviceRow> rows(host_rows);
    DeviceArray<bf16> out(filled(paged_.end_token() * out_stride_, poison));
    DeviceArray<std::byte> workspace(mixer_.workspace_bytes(limits));
    DeviceArray<std::byte> arena(paged_.arena_pages() * page_bytes_);
    workspace.fill_bytes(poison);
    arena.fill_bytes(poison);
    Bf16s cache = cache_before(poison, row_step);
    check(cudaMemcpy2D(arena.data() + kCacheOffset, page_bytes_, cache.data(), array_bytes(), array_bytes(),
                       paged_.arena_pages(), cudaMemcpyHostToDevice));

    const MixerCall call{.phase = phase_,
                         .only_appends = only_appends_,
                         .mask = mask_,
                         .rows = {rows.data(), pages.data(), limits.rows, decodes ? nullptr : host_rows.data(),
                                  limits.decode_row_tokens, limits.tokens},
                         .cache = {{arena.data(), page_bytes_, kPageTokens, paged_.arena_pages()},
                                   kCacheOffset,
                                   chunk_start_.has_value()},
                         .projected = {device_projected.data(), projected_stride_},
                         .out = {out.data(), out_stride_},
                         .limits = limits,
                         .workspace = workspace.data()};
    in_graph ? replay(call, rows) : mixer_.run(call);

    check(cudaMemcpy2D(cache.data(), array_bytes(), arena.data() + kCacheOffset, page_bytes_, array_bytes(),
                       paged_.arena_pages(), cudaMemcpyDeviceToHost));
    return {std::move(cache), out.download()};
  }

  void replay(MixerCall call, DeviceArray<DeviceRow>& rows) const {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    call.stream = cudaStreamPerThread;
    check(cudaStreamBeginCapture(call.stream, cudaStreamCaptureModeThreadLocal));
    mixer_.run(call);
    check(cudaStreamEndCapture(call.stream, &graph));
    check(cudaGraphInstantiate(&executable, graph));
    rows.fill_bytes(0);
    check(cudaGraphLaunch(executable, call.stream));
    rows.upload(launched_rows());
    check(cudaGraphLaunch(executable, call.stream));
    check(cudaStreamSynchronize(call.stream));
    check(cudaGraphExecDestroy(executable));
    check(cudaGraphDestroy(graph));
  }

  // The reference is slow, so of a long row it computes the tokens at the edges of tiles and a few between them.
  static bool is_sampled(int index, int count) {
    return count <= 16 || index == count - 1 || (index + 1) % 128 < 2 || index % 53 == 0;
  }

  Vector expected_output(const Vector& projected, int head, int position, std::span<const Values> tokens) const {
    const auto query = projected.begin() + head * mixer_.query_size;
    Vector out = mixer_.attend(head, {query, query + mixer_.query_size}, position, tokens);
    if (!mixer_.has_gate) return out;
    const double* gate = &projected[mixer_.first_gate() + head * mixer_.value_size];
    for (int i = 0; i < mixer_.value_size; ++i) out[i] /= 1 + std::exp(-gate[i]);
    return out;
  }

  // Of all that a row has cached, what its token at `position` sees.
  std::span<const Values> seen_from(int position, std::span<const Values> tokens) const {
    const auto sees = [&](int key) {
      return (key <= position || !mask_.causal) && (mask_.window == 0 || std::abs(key - position) < mask_.window);
    };
    int first = position;
    int end = position;
    while (first > 0 && sees(first - 1)) --first;
    while (end < std::ssize(tokens) && sees(end)) ++end;
    return tokens.subspan(first, end - first);
  }

  void check_token(const Outcome& outcome, const DeviceRow& row, int index, std::span<const Values> tokens) const {
    const int position = chunk_start_.value_or(0) + row.position + index;
    const Vector projected = widen(projection(row.first_token + index));
    const Vector to_cache(projected.begin() + mixer_.query_values(), projected.begin() + mixer_.first_gate());
    ASSERT_LT(relative_error(tokens[row.position + index], mixer_.cached(to_cache, position)), kCacheTolerance)
        << "token " << index;
    if (only_appends_ || !is_sampled(index, row.token_count)) return;
    const auto out = out_of(outcome.out, row.first_token + index);
    const auto seen = seen_from(row.position + index, tokens);
    for (int head = 0; head < mixer_.heads; ++head) {
      ASSERT_LT(relative_error(out.subspan(head * mixer_.value_size, mixer_.value_size),
                               expected_output(projected, head, position, seen)),
                kOutputTolerance)
          << "token " << index << ", head " << head;
    }
  }

  void check_against_reference(const Outcome& outcome) const {
    const Vector noise = widen(noise_);
    for_each_row(1, [&](const DeviceRow& row) {
      std::vector<Values> tokens(row.position);
      for (int position = 0; position < row.position; ++position)
        tokens[position] = earlier_token(noise, row, position);
      std::vector<Vector> appended(row.token_count);
      for (int index = 0; index < row.token_count; ++index) {
        appended[index] = widen(cache_of(outcome.cache, row, row.position + index));
        tokens.emplace_back(appended[index]);
      }
      for (int index = 0; index < row.token_count; ++index) {
        ASSERT_NO_FATAL_FAILURE(check_token(outcome, row, index, tokens));
      }
    });
  }

  void check_same_rows(const Outcome& a, const Outcome& b, size_t row_step) const {
    for_each_row(row_step, [&](const DeviceRow& row) {
      for (int index = 0; index < row.token_count; ++index) {
        const int token = row.first_token + index;
        const int position = row.position + index;
        ASSERT_TRUE(only_appends_ || same_bits(out_of(a.out, token), out_of(b.out, token))) << "token " << index;
        ASSERT_TRUE(same_bits(cache_of(a.cache, row, position), cache_of(b.cache, row, position))) << "token " << index;
      }
    });
  }

  void check_rest_is_untouched(const Outcome& outcome, int poison) const {
    Outcome expected{cache_before(poison, 1), filled(outcome.out.size(), poison)};
    for_each_row(1, [&](const DeviceRow& row) {
      for (int index = 0; index < row.token_count; ++index) {
        const int token = row.first_token + index;
        const int position = row.position + index;
        if (!only_appends_) std::ranges::copy(out_of(outcome.out, token), out_of(expected.out, token).begin());
        std::ranges::copy(cache_of(outcome.cache, row, position), cache_of(expected.cache, row, position).begin());
      }
    });
    EXPECT_TRUE(same_bits(outcome.cache, expected.cache));
    EXPECT_TRUE(same_bits(outcome.out, expected.out));
  }

  const Mixer& mixer_;
  Phase phase_;
  PagedRows paged_;
  int max_row_tokens_;
  int64_t page_bytes_;
  int64_t projected_stride_;
  int64_t out_stride_;
  std::optional<int> chunk_start_;
  AttentionMask mask_;
  bool only_appends_ = false;
  Bf16s noise_ = random_vector<bf16>(1 << 20, 3, 2);
};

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
