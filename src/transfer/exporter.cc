#include "transfer/exporter.h"

#include <algorithm>
#include <ranges>
#include <span>
#include <utility>

namespace headrace::transfer {
namespace {

// Far more than any page holds.
constexpr int64_t kMostPieceBytes = 256 << 20;

// Pages can be many times their packed size. Making room for all that peers ask for would hold up the answers to
// renewals for seconds, and this is more than the engine reads in a turn.
constexpr int64_t kMostReadingBytes = 512 << 20;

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
  fetches_.emplace(caller, fetch);
  start_reads();
}

void Exporter::start_reads() {
  for (; !fetches_.empty() && reading_bytes_ < kMostReadingBytes; fetches_.pop()) {
    const auto& [caller, fetch] = fetches_.front();
    read(caller, fetch);
  }
}

void Exporter::read(const Caller& caller, const Fetch& fetch) {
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
  Bytes room = codec.blank_pages(fetch.piece);
  const int64_t bytes = std::ssize(room);
  reading_bytes_ += bytes;
  const auto send = [this, caller, bytes, piece = fetch.piece,
                     position = handover.position](std::optional<Bytes> pages) {
    pages ? reply(caller, station_.codec.pack(piece, position, std::move(*pages))) : refuse(caller, kNoLease);
    reading_bytes_ -= bytes;
    start_reads();
  };
  station_.access(handover, fetch.piece, std::move(room), send);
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

bool Exporter::has_overdue_lease() const {
  const auto is_overdue = [&, now = Clock::now()](const Lease& lease) {
    return now - lease.began > station_.options.lease;
  };
  return std::ranges::any_of(std::views::values(leases_), is_overdue);
}

void Exporter::end(Leases::iterator lease) {
  for (const auto& [prompt, handover] : lease->second.prompts) station_.engine.close(handover.id, true);
  leases_.erase(lease);
  station_.count(&Stats::leases, -1);
}

}  // namespace headrace::transfer
