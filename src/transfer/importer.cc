#include "transfer/importer.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

namespace headrace::transfer {
namespace {

constexpr int64_t kPieceBytes = 4 << 20;

// The peer reads pages only between its steps, so it must be asked for as much as a long step makes.
constexpr int64_t kMostPendingBytes = 256 << 20;

constexpr std::chrono::milliseconds kRenewalInterval{250};

}  // namespace

// The engine has let go of the ticket's sequences, so any import that is left was cancelled.
void Importer::give_up(const std::string& ticket) {
  claims_.erase(claims_.find(ticket));
  if (claims_.contains(ticket)) return;
  std::erase_if(imports_, [&](const auto& entry) { return entry.second.ticket == ticket; });
  call(Release{ticket});
}

void Importer::fetch(const std::string& ticket, const std::string& prompt, Handover handover) {
  const std::vector<Piece> pieces = station_.codec.divide(handover, kPieceBytes);
  if (pieces.empty()) return station_.engine.close(handover.id, true);
  const int known_tokens = handover.known_kv_pages * station_.engine.capacity().layout.page_tokens;
  station_.count(&Stats::asked_tokens, handover.position - known_tokens);
  const HandoverId id = handover.id;
  imports_.emplace(id, Import{ticket, prompt, std::move(handover), {pieces.begin(), pieces.end()}, pieces.size()});
  ask_for_pieces();
}

void Importer::call(const Request& request, std::optional<Asked> asked) {
  if (!connection_) connection_ = station_.transport.connect(peer_);
  if (calls_.empty()) silent_since_ = Clock::now();
  calls_.emplace(next_call_, asked);
  station_.transport.send(*connection_, {Message::Kind::kRequest, next_call_++, encode(request)});
}

// The oldest import goes first.
void Importer::ask_for_pieces() {
  for (auto& [id, import] : imports_) {
    for (; !import.unasked.empty(); import.unasked.pop_front()) {
      if (pending_bytes_ >= kMostPendingBytes) return;
      const Piece& piece = import.unasked.front();
      pending_bytes_ += station_.codec.packed_bytes(piece);
      call(Fetch{import.ticket, station_.model, import.prompt, piece}, Asked{id, piece});
    }
  }
}

void Importer::take(const Event& event) {
  if (event.connection != connection_) return;
  if (const auto* loss = std::get_if<Loss>(&event.what)) return disconnect(loss->cause);
  receive(std::get<Message>(event.what));
  ask_for_pieces();
}

void Importer::receive(const Message& message) {
  const auto call = calls_.extract(message.call);
  if (!call) return disconnect("it answered what was not asked");
  silent_since_ = Clock::now();
  if (!call.mapped()) return;
  stalled_since_ = Clock::now();
  const Asked& asked = *call.mapped();
  const int64_t bytes = station_.codec.packed_bytes(asked.piece);
  if (message.kind != Message::Kind::kAnswer) {
    fail(asked.import, {reinterpret_cast<const char*>(message.body.data()), message.body.size()});
  } else if (std::ssize(message.body) != bytes) {
    fail(asked.import, "it sent a piece of the wrong size");
  }
  if (imports_.contains(asked.import)) return write(asked, message.body);
  pending_bytes_ -= bytes;
}

// The engine refuses the write if the sequence has lost its seat meanwhile.
void Importer::write(const Asked& asked, const Bytes& packed) {
  const Handover& handover = imports_.at(asked.import).handover;
  station_.count(&Stats::received_bytes, std::ssize(packed));
  const auto written = [this, id = asked.import, bytes = std::ssize(packed)](const std::optional<Bytes>& pages) {
    pending_bytes_ -= bytes;
    if (const auto found = imports_.find(id); found != imports_.end() && (!pages || --found->second.unwritten == 0)) {
      station_.engine.close(id, pages.has_value());
      imports_.erase(found);
    }
    ask_for_pieces();
  };
  station_.access(handover, asked.piece, station_.codec.unpack(asked.piece, handover.position, packed), written);
}

void Importer::fail(HandoverId id, std::string_view why) {
  if (imports_.erase(id) == 0) return;
  spdlog::warn("Computing a prompt again, because {} did not deliver its caches: {:.200?}", peer_.text(), why);
  station_.count(&Stats::failed_imports, 1);
  station_.engine.close(id, false);
}

void Importer::disconnect(std::string_view why) {
  station_.transport.close(*std::exchange(connection_, std::nullopt));
  for (const auto& [number, asked] : std::exchange(calls_, {})) {
    if (asked) pending_bytes_ -= station_.codec.packed_bytes(asked->piece);
  }
  while (!imports_.empty()) fail(imports_.begin()->first, why);
}

// Renewals are answered at once, which tells a peer that is lost from one that is in a long step.
void Importer::keep_time(bool renews_waiting) {
  const Options& options = station_.options;
  const Clock::time_point now = Clock::now();
  if (!calls_.empty() && now - silent_since_ > options.peer_timeout) {
    disconnect(fmt::format("it has been silent for {} s", options.peer_timeout.count()));
  } else if (std::ranges::none_of(calls_, [](const auto& call) { return call.second.has_value(); })) {
    stalled_since_ = now;
  } else if (now - stalled_since_ > options.lease) {
    disconnect(fmt::format("it has sent no piece for {} s", options.lease.count()));
  }
  if (claims_.empty() || now - renewed_ < kRenewalInterval) return;
  renewed_ = now;
  const auto fetched = imports_ | std::views::values | std::views::transform(&Import::ticket);
  call(Renew{renews_waiting ? std::ranges::to<std::vector>(claims_) : std::ranges::to<std::vector>(fetched)});
}

}  // namespace headrace::transfer
