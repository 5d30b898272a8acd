#pragma once

#include <atomic>
#include <cstddef>
#include <utility>

namespace headrace {

// Bounds the bytes that all requests and replies hold together. Thread-safe, and it must outlive its shares.
class MemoryBudget {
 public:
  // A share of this size is always granted, so that large requests cannot shut out small ones.
  static constexpr size_t kSmallShareBytes = 64 << 10;

  // What one holder has taken. Destruction gives it back.
  class Share {
   public:
    explicit Share(MemoryBudget& budget) : budget_(&budget) {}
    Share(Share&& other) noexcept : budget_(other.budget_), bytes_(std::exchange(other.bytes_, 0)) {}
    Share& operator=(Share&&) = delete;
    ~Share() { release(bytes_); }

    size_t bytes() const { return bytes_; }

    // Takes `more` bytes, or returns false and takes none.
    [[nodiscard]] bool grow(size_t more) {
      const bool fits = (budget_->used_ += more) <= budget_->limit_;
      bytes_ += more;
      if (fits || more == 0 || bytes_ <= kSmallShareBytes) return true;
      release(more);
      return false;
    }

    void release(size_t bytes) {
      budget_->used_ -= bytes;
      bytes_ -= bytes;
    }

   private:
    MemoryBudget* budget_;
    size_t bytes_ = 0;
  };

  explicit MemoryBudget(size_t limit) : limit_(limit) {}

 private:
  size_t limit_;
  std::atomic<size_t> used_ = 0;
};

inline constexpr const char* kOverBudgetMessage =
    "open requests and replies fill the memory that the server allows them; try again later, or ask for less at once";

}  // namespace headrace
