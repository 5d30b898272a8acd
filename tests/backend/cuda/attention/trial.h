// Runs one step of attention, and checks it against the equations and for what it must not read or write.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <functional>
#include <optional>
#include <utility>

#include "backend/cuda/attention/mixers.h"
#include "backend/cuda/attention/paged_rows.h"

namespace headrace::cuda {

inline constexpr int kPageTokens = 192;
inline constexpr int64_t kCacheOffset = 3 * 1024;
inline constexpr int kFirstToken = 37;  // Earlier ones belong to the rows of the other phase.
inline constexpr int kGap = 8;          // Between one token's values and the next one's.

// Bytes that make BF16 and fp32 values zero, NaN and about 1e38.
inline constexpr int kZero = 0x00;
inline constexpr int kNan = 0xFF;
inline constexpr int kHuge = 0x7E;

// A rounding to BF16 errs by up to 2^-8 and on average by 1.7e-3. A cached value has one. An output has up to five in a
// row, of which the scores magnify the first.
inline constexpr double kCacheTolerance = 3e-3;
inline constexpr double kOutputTolerance = 1.2e-2;

using Bf16s = std::vector<bf16>;

inline Bf16s filled(size_t count, int byte) {
  Bf16s values(count);
  std::memset(static_cast<void*>(values.data()), byte, count * sizeof(bf16));
  return values;
}

inline Vector widen(std::span<const bf16> values) {
  Vector wide(values.size());
  std::ranges::transform(values, wide.begin(), [](bf16 value) { return static_cast<float>(value); });
  return wide;
}

inline bool same_bits(std::span<const bf16> a, std::span<const bf16> b) {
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

}  // namespace headrace::cuda
