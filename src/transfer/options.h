#pragma once

#include <chrono>
#include <cstdint>
#include <vector>

#include "transfer/address.h"

namespace headrace::transfer {

using Seconds = std::chrono::duration<double>;

struct Options {
  bool exports = false;
  bool imports = false;
  Address own;                      // Where it listens if it exports, and whose interface it uses. Port 0 picks one.
  std::vector<AddressRange> peers;  // All that it imports from.
  Seconds lease{30};                // How long an export lasts unless it is renewed, and an import without progress.
  Seconds peer_timeout{5};          // Of silence, after which a peer counts as lost.
};

struct Stats {
  int64_t leases = 0;  // That are open.
  int64_t expired_leases = 0;
  int64_t failed_imports = 0;
  int64_t asked_tokens = 0;
  int64_t received_bytes = 0;
};

}  // namespace headrace::transfer
