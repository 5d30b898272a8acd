// What a prefix cache asks of a back end: snapshots of state, and copies of pages.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "backend/subject.h"

namespace headrace::testing {
namespace {

// Lane 0 is the source, the next few fork from it, and as many more lend their slots to its snapshots.
constexpr int kForks = kMaxRowSnapshots;
constexpr int kColdLane = 1 + 2 * kForks;

class Snapshots : public Subject {
 protected:
  void SetUp() override {
    Subject::SetUp();
    if (IsSkipped()) return;
    const int64_t spill_bytes = kForks * layout.pages_for(kTinyPositions) * layout.page_bytes;
    rig.emplace(device, model,
                BackendOptions{.max_num_seqs = kColdLane + 1,
                               .max_num_batched_tokens = 384,
                               .spill_bytes = spill_bytes + 1,
                               .poison = Poison::kNan});
    ASSERT_EQ(rig->backend().capacity().spill_pages * layout.page_bytes, spill_bytes);
  }

  Page spill_page(int index) { return Page{rig->backend().capacity().pages + index}; }

  // Around the start, and the edges of tiles, pages and chunks; a few to a row, which lies in one chunk.
  std::vector<std::vector<int>> edges_by_row() const {
    std::set<int> edges = {1, 2, 3, 4};
    for (int edge = 1; edge < kTinyPositions - 20; ++edge) {
      const int offset = layout.chunks ? layout.chunks->offset_of(edge) : edge;
      if (edge % kPageTokenMultiple == 0 || offset % kPageTokenMultiple == 0) edges.insert({edge - 1, edge, edge + 1});
    }
    std::vector<std::vector<int>> rows;
    for (const int edge : edges) {
      const auto fits = [&](const std::vector<int>& row) {
        return row.size() < kForks && edge - row.front() < rig->room_at(row.front() - 1);
      };
      (!rows.empty() && fits(rows.back()) ? rows.back() : rows.emplace_back()).push_back(edge);
    }
    return rows;
  }

  // Gives a lane copies of the source's pages. An odd one's go through host memory, with its snapshot.
  Row fork(int lane, const std::vector<Token>& prompt, const Snapshot& snapshot) {
    const Sequence& source = (*rig)[0];
    Sequence& sequence = rig->seat(lane, prompt);
    std::vector<PageCopy> copies;
    int spilled = (lane - 1) * static_cast<int>(layout.pages_for(kTinyPositions));
    const auto copy = [&](std::span<const Page> from, std::span<const Page> to) {
      for (size_t i = 0; i < from.size(); ++i) {
        const Page way = lane % 2 == 1 ? spill_page(spilled++) : from[i];
        if (way != from[i]) copies.push_back({from[i], way});
        copies.push_back({way, to[i]});
      }
    };
    copy(source.kv_pages, sequence.kv_pages);
    copy(source.chunk_pages, sequence.chunk_pages);
    if (lane % 2 == 1) copy(snapshot.state, sequence.state);
    rig->backend().copy_pages(copies);

    sequence.position = snapshot.position;
    Row row = sequence.prefill(1);
    if (lane % 2 == 0) row.read_state = snapshot.state;
    return row;
  }

  const CacheLayout layout = lay_out_cache(model);
  std::optional<Rig> rig;
};

TEST_P(Snapshots, ForksAtEveryEdgeAgreeWithColdRuns) {
  const std::vector<Token> text = random_tokens(kTinyPositions, 1);
  const auto prompt_from = [&](int edge) {
    std::vector<Token> prompt = random_tokens(12, edge);
    prompt.insert(prompt.begin(), text.begin(), text.begin() + edge);
    return prompt;
  };
  for (int i = 0; i < kForks; ++i) rig->seat(1 + kForks + i, text);
  Scores forked;
  Scores cold;
  int row_number = 0;
  for (const std::vector<int>& edges : edges_by_row()) {
    // The row starts up to 70 tokens before its first snapshot, and ends at its last or beyond.
    int start = edges.front() - 1;
    for (int back = row_number % 3 * 35; back > 0 && start > 0 && rig->room_at(start - 1) > 1; --back) --start;
    const int tokens = std::min(edges.back() - start + row_number++ % 2 * 9, rig->room_at(start));
    Sequence& source = rig->seat(0, text);
    if (start > 0) rig->run({source.prefill(start)});
    std::vector<Snapshot> snapshots;
    for (const int edge : edges) snapshots.push_back({edge, (*rig)[1 + kForks + std::ssize(snapshots)].state});
    Row row = source.prefill(tokens);
    row.snapshots = snapshots;
    rig->submit({row});

    std::vector<Row> rows;
    for (const Snapshot& snapshot : snapshots) {
      rows.push_back(fork(1 + std::ssize(rows), prompt_from(snapshot.position), snapshot));
    }
    rig->run(rows);

    for (int i = 0; i < std::ssize(edges); ++i) {
      Sequence& twin = rig->seat(kColdLane, prompt_from(edges[i]));
      rig->run({twin.prefill(edges[i])});
      expect_agreement(fmt::format("a snapshot at {} in the row of {} tokens from {}", edges[i], tokens, start),
                       read_states(rig->backend(), model, snapshots[i].state, edges[i]),
                       read_states(rig->backend(), model, twin.state, edges[i]));
      append(forked, (*rig)[1 + i].scores);
      append(forked, rig->score_rest((*rig)[1 + i]));
      append(cold, rig->score_rest(twin));
    }
    Sequence& twin = rig->seat(kColdLane, text);
    rig->run({twin.prefill(source.position)});
    expect_agreement(fmt::format("the row that ends at {}", source.position),
                     read_states(rig->backend(), model, source.state, source.position),
                     read_states(rig->backend(), model, twin.state, source.position));
  }
  expect_agreement("forks, with 11 scores each", forked, cold);
}

TEST_P(Snapshots, CopiesTakeEffectInTheirOrder) {
  for (const int lane : {0, 1}) rig->submit({rig->seat(lane, random_tokens(70, lane)).prefill()});
  const std::vector<Page> pages = {(*rig)[0].kv_pages.front(), (*rig)[1].kv_pages.front()};
  const std::vector<std::byte> swapped = read_pages(rig->backend(), std::vector{pages[1], pages[0]});
  ASSERT_FALSE(read_pages(rig->backend(), pages) == swapped);

  const Page last_spill_page = spill_page(rig->backend().capacity().spill_pages - 1);
  rig->backend().copy_pages(
      std::vector<PageCopy>{{pages[0], last_spill_page}, {pages[1], pages[0]}, {last_spill_page, pages[1]}});
  rig->backend().copy_pages({});
  EXPECT_TRUE(read_pages(rig->backend(), pages) == swapped);

  const Page spare = rig->seat(2, {}).kv_pages.front();
  rig->backend().copy_pages(std::vector<PageCopy>{{pages[0], spare}, {pages[1], pages[0]}, {spare, pages[1]}});
  EXPECT_TRUE(read_pages(rig->backend(), std::vector{pages[1], pages[0]}) == swapped);
  rig->drain();
}

using ::testing::ValuesIn;
INSTANTIATE_TEST_SUITE_P(Cpu, Snapshots, ValuesIn(published_cases(Device::kCpu)), name_of_case);
INSTANTIATE_TEST_SUITE_P(Cuda, Snapshots, ValuesIn(published_cases(Device::kCuda)), name_of_case);

}  // namespace
}  // namespace headrace::testing
