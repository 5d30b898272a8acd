#include "transfer/protocol.h"

#include <nlohmann/json.hpp>
#include <span>

#include "core/json.h"

namespace headrace::transfer {

// NOLINTBEGIN: the library's macros.
NLOHMANN_JSON_SERIALIZE_ENUM(Piece::Kind,
                             {{Piece::Kind::kState, "state"}, {Piece::Kind::kKv, "kv"}, {Piece::Kind::kChunk, "chunk"}})
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Piece, kind, first, count)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Renew, tickets)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Release, ticket)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Fetch, ticket, model, prompt, piece)
// NOLINTEND

// The request's index in the variant, and then its members.
Bytes encode(const Request& request) {
  const std::string text =
      std::visit([&](const auto& kind) { return SortedJson::array({request.index(), kind}).dump(); }, request);
  const std::span<const std::byte> bytes = std::as_bytes(std::span(text));
  return {bytes.begin(), bytes.end()};
}

std::optional<Request> decode(const Bytes& bytes) {
  try {
    const SortedJson json = SortedJson::parse(bytes);
    const int index = json.at(0);
    if (index == 0) return json.at(1).get<Renew>();
    if (index == 1) return json.at(1).get<Release>();
    if (index == 2) return json.at(1).get<Fetch>();
    return std::nullopt;
  } catch (const SortedJson::exception&) {
    return std::nullopt;
  }
}

}  // namespace headrace::transfer
