#include "transfer/page_codec.h"

#include <algorithm>
#include <cstring>

#include "backend/cpu/delta_rule/recurrence.h"
#include "backend/cpu/kernels/attention.h"
#include "delta_rule/page.h"

namespace headrace::transfer {
namespace {

using delta_rule::kHeadSize;
using enum Piece::Kind;

constexpr int64_t kStateBytes = delta_rule::kStateValues * sizeof(float);
constexpr int kWindowInputs = delta_rule::kFilterTaps - 1;
constexpr int kWordBytes = 4;

// Keys and values, or a latent that is both.
int parts_of(const BlockCache& cache) { return cache.kind == BlockCache::Kind::kGrouped ? 2 : 1; }

delta_rule::PageLayout page_layout(const BlockCache& state, int members) {
  return {held_heads(state.heads, members, 0).count, held_heads(state.key_heads, members, 0).count};
}

int panel_offset(int value_bytes, int input, int output, int width) {
  return value_bytes * (value_bytes == kWordBytes ? cpu::panel_index<float>(input, output, width)
                                                  : cpu::panel_index<uint16_t>(input, output, width));
}

template <int kUnit>
void copy_units(const std::byte* from, int from_stride, std::byte* to, int to_stride, int64_t bytes) {
  for (int64_t unit = 0; unit < bytes / kUnit; ++unit)
    std::memcpy(to + unit * to_stride, from + unit * from_stride, kUnit);
}

// With a unit of 0, both sides are dense.
void copy_units(int unit, const std::byte* from, int from_stride, std::byte* to, int to_stride, int64_t bytes) {
  if (unit == 0) return void(std::memcpy(to, from, bytes));
  (unit == kWordBytes ? copy_units<kWordBytes> : copy_units<2>)(from, from_stride, to, to_stride, bytes);
}

void replay_ring(const delta_rule::Slot& slot, int head, int position) {
  const int pending = delta_rule::Row{.position = position, .from = slot}.pending(head);
  if (pending == 0) return;
  std::byte* checkpoint = slot.state + head * kStateBytes;
  cpu::delta_rule::State state;
  cpu::delta_rule::restore(checkpoint, delta_rule::Type::kFloat32, std::span(slot.rings[head].records, pending), state);
  cpu::delta_rule::save(state, delta_rule::Type::kFloat32, checkpoint);
}

}  // namespace

// Bytes that are consecutive when packed. In the pages they are too, or else come in units that are `stride` apart.
struct PageCodec::Stretch {
  int64_t in_pages = 0;
  int64_t bytes = 0;
  int unit = 0;
  int stride = 0;
};

PageCodec::PageCodec(const Model& shard, Device device)
    : device_(device),
      members_(shard.place.layout.tensor),
      value_bytes_(size_of(shard.dtype)),
      layout_(lay_out_cache(shard)) {
  for (const BlockCache& cache : block_caches(shard)) {
    (cache.kind == BlockCache::Kind::kState ? states_ : cache.chunked ? chunked_ : kv_).push_back(cache);
    if (cache.kind != BlockCache::Kind::kState && cache.heads > 1) token_parts_ = members_;
  }
}

std::span<const BlockCache> PageCodec::caches_of(Piece::Kind kind) const {
  return kind == kState ? states_ : kind == kKv ? kv_ : chunked_;
}

int PageCodec::count_of(Piece::Kind kind, int position) const {
  if (caches_of(kind).empty()) return 0;
  return kind == kState ? layout_.state_pages : kind == kKv ? position : layout_.chunks->offset_of(position);
}

int PageCodec::per_page(Piece::Kind kind) const {
  return kind == kState ? 1 : kind == kKv ? layout_.page_tokens : layout_.chunks->page_tokens;
}

int PageCodec::page_count(const Piece& piece) const {
  return ceil_div(piece.first + piece.count, per_page(piece.kind)) - piece.first / per_page(piece.kind);
}

std::vector<Piece> PageCodec::divide(const Handover& handover, int64_t bytes) const {
  std::vector<Piece> pieces;
  for (const Piece::Kind kind : {kState, kKv, kChunk}) {
    const int end = count_of(kind, handover.position);
    if (end == 0) continue;
    const int64_t pages = std::max<int64_t>(bytes / packed_bytes({kind, 0, per_page(kind)}), 1);
    for (int first = kind == kKv ? handover.known_kv_pages * per_page(kind) : 0; first < end;) {
      pieces.push_back({kind, first, static_cast<int>(std::min<int64_t>(pages * per_page(kind), end - first))});
      first += pieces.back().count;
    }
  }
  return pieces;
}

bool PageCodec::is_part(const Piece& piece, const Handover& handover) const {
  return piece.first >= 0 && piece.count > 0 && piece.count <= count_of(piece.kind, handover.position) - piece.first;
}

// Of a state, or of one token.
int64_t PageCodec::packed_bytes(const BlockCache& cache) const {
  if (cache.kind != BlockCache::Kind::kState) return parts_of(cache) * cache.heads * cache.head_size * value_bytes_;
  return cache.heads * kStateBytes + kWindowInputs * page_layout(cache, 1).window_channels() * value_bytes_;
}

int64_t PageCodec::packed_bytes(const Piece& piece) const {
  const std::span<const BlockCache> caches = caches_of(piece.kind);
  int64_t bytes = 0;
  for (const BlockCache& cache : piece.kind == kState ? caches.subspan(piece.first, piece.count) : caches) {
    bytes += packed_bytes(cache);
  }
  return piece.kind == kState ? bytes : bytes * piece.count;
}

std::vector<Page> PageCodec::pages_of(const Piece& piece, const Handover& handover) const {
  const std::vector<Page>& all = piece.kind == kState ? handover.state
                                 : piece.kind == kKv  ? handover.kv
                                                      : handover.chunk;
  const auto first = all.begin() + piece.first / per_page(piece.kind);
  return {first, first + page_count(piece)};
}

int64_t PageCodec::start_of(Piece::Kind kind, int page, int member) const {
  return (int64_t{page} * parts_in(kind) + member) * layout_.page_bytes;
}

Bytes PageCodec::blank_pages(const Piece& piece) const { return Bytes(start_of(piece.kind, page_count(piece), 0)); }

// Calls visit(member, its heads).
void PageCodec::for_each_holder(Piece::Kind kind, int heads, Holders holders, const auto& visit) const {
  const int step = holders == Holders::kAll ? 1 : std::max(members_ / heads, 1);
  for (int member = 0; member < parts_in(kind); member += step) visit(member, held_heads(heads, members_, member));
}

// Calls visit(slot, head) for every head of every member's states.
void PageCodec::for_each_slot(const Piece& piece, Bytes& pages, const auto& visit) const {
  for (int page = 0; piece.kind == kState && page < piece.count; ++page) {
    const delta_rule::PageLayout layout = page_layout(states_[piece.first + page], members_);
    for (int member = 0; member < members_; ++member) {
      const delta_rule::Slot slot = layout.slot(&pages[start_of(kState, page, member)]);
      for (int head = 0; head < layout.heads; ++head) visit(slot, head);
    }
  }
}

void PageCodec::walk_state(const BlockCache& cache, int page, int position, int64_t packed, Holders holders,
                           const auto& visit) const {
  // `offset` is where each member keeps its own heads.
  const auto walk_heads = [&](int heads, int64_t head_bytes, int64_t offset) {
    for_each_holder(kState, heads, holders, [&](int member, HeadRange held) {
      visit(packed + held.first * head_bytes,
            Stretch{start_of(kState, page, member) + offset, held.count * head_bytes});
    });
    packed += heads * head_bytes;
  };
  walk_heads(cache.heads, kStateBytes, 0);

  const delta_rule::PageLayout layout = page_layout(cache, members_);
  const int64_t head_bytes = kHeadSize * value_bytes_;
  for (int input = position - kWindowInputs; input < position; ++input) {
    const int64_t row =
        layout.window_offset() + delta_rule::window_row(input) * layout.window_channels() * value_bytes_;
    walk_heads(cache.key_heads, head_bytes, row);
    walk_heads(cache.key_heads, head_bytes, row + layout.key_heads * head_bytes);
    walk_heads(cache.heads, head_bytes, row + 2 * layout.key_heads * head_bytes);
  }
}

// A head's key or value, within the part that a block of `heads` heads has of a page. The GPU keeps tokens as they
// travel, and the CPU as backend/cpu/kernels/attention.h says.
PageCodec::Stretch PageCodec::locate(const BlockCache& cache, int token, int heads, int head, bool is_value) const {
  const int64_t bytes = cache.head_size * value_bytes_;
  const int parts = parts_of(cache);
  const int part = is_value ? 1 : 0;
  if (device_ == Device::kCuda) return {((token * parts + part) * heads + head) * bytes, bytes};

  const int64_t panel = ((token / cpu::kTileTokens * heads + head) * parts + part) * cpu::kTileTokens * bytes;
  const int slot = token % cpu::kTileTokens;
  if (is_value) return {panel + panel_offset(value_bytes_, slot, 0, cache.head_size), bytes, value_bytes_, kWordBytes};
  return {panel + panel_offset(value_bytes_, 0, slot, cpu::kTileTokens), bytes, kWordBytes,
          cpu::kTileTokens * kWordBytes};
}

void PageCodec::walk_token(const BlockCache& cache, int page, int token, int64_t packed, Holders holders,
                           const auto& visit) const {
  const Piece::Kind kind = cache.chunked ? kChunk : kKv;
  for_each_holder(kind, cache.heads, holders, [&](int member, HeadRange held) {
    for (int part = 0; part < parts_of(cache); ++part) {
      for (int head = 0; head < held.count; ++head) {
        Stretch stretch = locate(cache, token, held.count, head, part == 1);
        stretch.in_pages += start_of(kind, page, member) + layout_.kv_offsets[cache.index];
        visit(packed + (part * cache.heads + held.first + head) * stretch.bytes, stretch);
      }
    }
  });
}

// Calls visit(offset when packed, stretch).
void PageCodec::for_each_stretch(const Piece& piece, int position, Holders holders, const auto& visit) const {
  const int size = per_page(piece.kind);
  int64_t packed = 0;
  for (int index = piece.first; index < piece.first + piece.count; ++index) {
    const int page = index / size - piece.first / size;
    if (piece.kind == kState) {
      walk_state(states_[index], page, position, packed, holders, visit);
      packed += packed_bytes(states_[index]);
      continue;
    }
    for (const BlockCache& cache : caches_of(piece.kind)) {
      walk_token(cache, page, index % size, packed, holders, visit);
      packed += packed_bytes(cache);
    }
  }
}

Bytes PageCodec::pack(const Piece& piece, int position, Bytes pages) const {
  for_each_slot(piece, pages, [&](const delta_rule::Slot& slot, int head) { replay_ring(slot, head, position); });
  Bytes packed(packed_bytes(piece));
  for_each_stretch(piece, position, Holders::kFirst, [&](int64_t offset, const Stretch& stretch) {
    copy_units(stretch.unit, &pages[stretch.in_pages], stretch.stride, &packed[offset], stretch.unit, stretch.bytes);
  });
  return packed;
}

// The pages are zero elsewhere, and each ring is seeded as empty.
Bytes PageCodec::unpack(const Piece& piece, int position, const Bytes& packed) const {
  Bytes pages = blank_pages(piece);
  for_each_stretch(piece, position, Holders::kAll, [&](int64_t offset, const Stretch& stretch) {
    copy_units(stretch.unit, &packed[offset], stretch.unit, &pages[stretch.in_pages], stretch.stride, stretch.bytes);
  });
  for_each_slot(piece, pages, [&](const delta_rule::Slot& slot, int head) { slot.rings[head].position = position; });
  return pages;
}

}  // namespace headrace::transfer
