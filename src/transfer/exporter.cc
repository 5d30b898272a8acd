#include "transfer/exporter.h"

#include <span>
#include <utility>

namespace headrace::transfer {
namespace {

// Far more than any page holds.
constexpr int64_t kMostPieceBytes = 256 << 20;

constexpr std::string_view kNoLease = "its lease has ended, or never began";

}  // namespace

void Exporter::offer(const std::string& ticket, const std::string& prompt, Handover handover) {
  const auto [entry, is_new] = leases_.try_emplace(ticket);
  if (is_new) station_.count(&Stats::leases, 1);
  Lease& lease = entry->second;
  lease.renewed = Clock::now();
  if (lease.prompts.contains(prompt)) return station_.engine.close(handover.id, true);
  lease.prompts.emplace(prompt, std::move(handover));
}

void Exporter::answer(Connection connection, const Message& request) {
  const Caller caller{connection, request.call};
  const std::optional<Request> asked = decode(request.body);
  if (!asked) return refuse(caller, "it does not understand the request");
  std::visit([&](const auto& kind) { serve(caller, kind); }, *asked);
}

void Exporter::serve(const Caller& caller, const Renew& renew) {
  for (const std::string& ticket : renew.tickets) {
    if (const auto lease = leases_.find(ticket); lease != leases_.end()) lease->second.renewed = Clock::now();
  }
  reply(caller);
}

void Exporter::serve(const Caller& caller, const Release& release) {
  if (const auto lease = leases_.find(release.ticket); lease != leases_.end()) end(lease);
  reply(caller);
}

void Exporter::serve(const Caller& caller, const Fetch& fetch) {
  const auto lease = leases_.find(fetch.ticket);
  if (lease == leases_.end()) return refuse(caller, kNoLease);
  if (fetch.model != station_.model) return refuse(caller, "it runs another model, drafter or precision");
  const auto found = lease->second.prompts.find(fetch.prompt);
  if (found == lease->second.prompts.end())
    return refuse(caller, "its lease is for other tokens or another cache_salt");
  const Handover& handover = found->second;
  const PageCodec& codec = station_.codec;
  if (!codec.is_part(fetch.piece, handover) || codec.packed_bytes(fetch.piece) > kMostPieceBytes) {
    return refuse(caller, "it has no such piece");
  }
  station_.access(handover, fetch.piece, Bytes(codec.pages_of(fetch.piece, handover).size() * codec.page_bytes()),
                  [this, caller, piece = fetch.piece, position = handover.position](std::optional<Bytes> pages) {
                    if (!pages) return refuse(caller, kNoLease);
                    reply(caller, station_.codec.pack(piece, position, std::move(*pages)));
                  });
}

void Exporter::reply(const Caller& caller, Bytes body) {
  station_.transport.send(caller.connection, {Message::Kind::kAnswer, caller.call, std::move(body)});
}

void Exporter::refuse(const Caller& caller, std::string_view why) {
  const std::span<const std::byte> bytes = std::as_bytes(std::span(why));
  station_.transport.send(caller.connection, {Message::Kind::kRefusal, caller.call, {bytes.begin(), bytes.end()}});
}

void Exporter::expire_leases() {
  for (auto next = leases_.begin(); next != leases_.end();) {
    const auto lease = next++;
    if (Clock::now() - lease->second.renewed < station_.options.lease) continue;
    station_.count(&Stats::expired_leases, 1);
    end(lease);
  }
}

void Exporter::end(Leases::iterator lease) {
  for (const auto& [prompt, handover] : lease->second.prompts) station_.engine.close(handover.id, true);
  leases_.erase(lease);
  station_.count(&Stats::leases, -1);
}

}  // namespace headrace::transfer
