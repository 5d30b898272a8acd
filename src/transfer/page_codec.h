// Between a group's pages and the form in which caches travel, which depends on neither the device nor the ranks.
//
//   a state    fp32 [heads][value][key], with its ring's records replayed | [3 last inputs][query | key | value heads]
//   a token    for each attention block, the drafter's too:   the latent,   or [key | value heads]
//
// Nothing else that a page holds leaves the server.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "blocks/shard.h"
#include "scheduler/handover.h"
#include "transfer/transport.h"

namespace headrace::transfer {

// Some of a handover's states, of its tokens, or of the tokens of its last chunk.
struct Piece {
  enum class Kind : uint8_t { kState, kKv, kChunk };

  Kind kind{};
  int first = 0;
  int count = 0;
};

class PageCodec {
 public:
  // Any member's shard serves. `device` is not kAuto.
  PageCodec(const Model& shard, Device device);

  // All that an import lacks, in whole pages, and in pieces of at most `bytes` unless one page is more.
  std::vector<Piece> divide(const Handover& handover, int64_t bytes) const;

  // The other methods need such a piece.
  bool is_part(const Piece& piece, const Handover& handover) const;

  int64_t packed_bytes(const Piece& piece) const;
  std::vector<Page> pages_of(const Piece& piece, const Handover& handover) const;

  // Zeros, as room for those pages. Each is there once for each member, or only once if all members hold it alike.
  Bytes blank_pages(const Piece& piece) const;

  // Each takes what the other gives. `position` is the handover's.
  Bytes pack(const Piece& piece, int position, Bytes pages) const;
  Bytes unpack(const Piece& piece, int position, const Bytes& packed) const;

 private:
  struct Stretch;
  enum class Holders : uint8_t { kFirst, kAll };

  std::span<const BlockCache> caches_of(Piece::Kind kind) const;
  int count_of(Piece::Kind kind, int position) const;
  int per_page(Piece::Kind kind) const;
  int page_count(const Piece& piece) const;
  int64_t packed_bytes(const BlockCache& cache) const;
  int parts_in(Piece::Kind kind) const { return kind == Piece::Kind::kState ? members_ : token_parts_; }
  int64_t start_of(Piece::Kind kind, int page, int member) const;

  void for_each_slot(const Piece& piece, Bytes& pages, const auto& visit) const;
  void for_each_stretch(const Piece& piece, int position, Holders holders, const auto& visit) const;
  void for_each_holder(Piece::Kind kind, int heads, Holders holders, const auto& visit) const;
  void walk_state(const BlockCache& cache, int page, int position, int64_t packed, Holders holders,
                  const auto& visit) const;
  void walk_token(const BlockCache& cache, int page, int token, int64_t packed, Holders holders,
                  const auto& visit) const;
  Stretch locate(const BlockCache& cache, int token, int heads, int head, bool is_value) const;

  Device device_;
  int members_;
  int token_parts_ = 1;  // How many members' pages of tokens are read and written.
  int value_bytes_;
  CacheLayout layout_;
  std::vector<BlockCache> states_, kv_, chunked_;
};

}  // namespace headrace::transfer
