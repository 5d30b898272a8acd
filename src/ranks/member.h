#pragma once

#include <memory>

#include "backend/backend.h"
#include "blocks/rank_layout.h"
#include "ranks/world.h"

namespace headrace::ranks {

// Carries out commands on this rank's back end. The leader has one too, so all ranks run the very same bytes.
class Member {
 public:
  Member(std::unique_ptr<Backend> backend, const RankPlace& place) : backend_(std::move(backend)), place_(place) {}

  // Returns the answer to the message, or null if it takes none.
  std::shared_ptr<const Bytes> obey(const Bytes& message);

  bool stopped() const { return stopped_; }
  const Capacity& capacity() const { return backend_->capacity(); }

 private:
  std::unique_ptr<Backend> backend_;
  RankPlace place_;
  bool stopped_ = false;
};

}  // namespace headrace::ranks
