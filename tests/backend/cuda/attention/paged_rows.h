// A step's rows with their pages, for attention's tests and benchmark.
#pragma once

#include <algorithm>
#include <random>
#include <vector>

#include "backend/cuda/device_test.h"

namespace headrace::cuda {

struct RowShape {
  int position = 0;
  int tokens = 1;  // 0 makes a dead row.
};

// Gives the rows consecutive tokens from `first_token` on, and shuffled pages. A dead row takes a token too, and its
// other fields are wild.
class PagedRows {
 public:
  static constexpr int kWild = 1 << 30;

  PagedRows(const std::vector<RowShape>& shapes, int page_tokens, int first_token = 0)
      : page_tokens_(page_tokens), end_token_(first_token) {
    for (const RowShape& shape : shapes) {
      const bool live = shape.tokens > 0;
      rows_.push_back({.first_token = live ? end_token_ : kWild,
                       .token_count = shape.tokens,
                       .position = live ? shape.position : kWild,
                       .kv_pages = live ? arena_pages() : kWild});
      end_token_ += std::max(shape.tokens, 1);
      if (live) pages_.resize(pages_.size() + ceil_div(shape.position + shape.tokens, page_tokens));
    }
    pages_.emplace_back();  // Belongs to no row.
    for (int page = 0; page < arena_pages(); ++page) pages_[page] = Page{page};
    std::ranges::shuffle(pages_, std::mt19937(pages_.size()));
  }

  const std::vector<DeviceRow>& rows() const { return rows_; }
  const std::vector<Page>& pages() const { return pages_; }
  int arena_pages() const { return static_cast<int>(pages_.size()); }
  int end_token() const { return end_token_; }
  int max_row_tokens() const { return std::max(std::ranges::max(rows_, {}, &DeviceRow::token_count).token_count, 1); }

  // Counts tokens through all of the arena's pages.
  int64_t cache_index(const DeviceRow& row, int position) const {
    return int64_t{index_of(pages_[row.kv_pages + position / page_tokens_])} * page_tokens_ + position % page_tokens_;
  }

 private:
  int page_tokens_;
  int end_token_;
  std::vector<DeviceRow> rows_;
  std::vector<Page> pages_;
};

}  // namespace headrace::cuda
