// The decode side's dealings with one peer: it keeps leases alive, and fetches the pieces of imports.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "transfer/protocol.h"
#include "transfer/station.h"

namespace headrace::transfer {

// It connects when it has something to ask, and again after a loss. An import that fails is closed as not complete.
class Importer {
 public:
  Importer(Station& station, const Address& peer) : station_(station), peer_(peer) {}
  Importer(const Importer&) = delete;
  Importer& operator=(const Importer&) = delete;

  // A lease is renewed from its first claim on, and released when the last is given up.
  void claim(const std::string& ticket) { claims_.insert(ticket); }
  void give_up(const std::string& ticket);

  void fetch(const std::string& ticket, const std::string& prompt, Handover handover);

  // Ignores the events of other connections.
  void take(const Event& event);

  // Call it several times a second. Without `renews_waiting`, it renews only the leases that it is fetching from.
  void keep_time(bool renews_waiting);

  // Then no task refers to it either.
  bool is_unused() const { return !connection_ && claims_.empty() && pending_bytes_ == 0; }

 private:
  struct Import {
    std::string ticket, prompt;
    Handover handover;
    std::deque<Piece> unasked;
    size_t unwritten = 0;
  };

  struct Asked {
    HandoverId import;
    Piece piece;
  };

  void call(const Request& request, std::optional<Asked> asked = {});
  void ask_for_pieces();
  void receive(const Message& message);
  void write(const Asked& asked, const Bytes& packed);
  void fail(HandoverId id, std::string_view why);
  void disconnect(std::string_view why);

  Station& station_;
  Address peer_;
  std::optional<Connection> connection_;
  std::multiset<std::string> claims_;
  std::map<HandoverId, Import> imports_;
  std::map<uint64_t, std::optional<Asked>> calls_;  // That await an answer.
  uint64_t next_call_ = 0;
  int64_t pending_bytes_ = 0;  // Of pieces that are asked for and not yet written.
  Clock::time_point renewed_;
  Clock::time_point silent_since_;                  // While there are calls.
  Clock::time_point stalled_since_ = Clock::now();  // When a piece last came, or none was due.
};

}  // namespace headrace::transfer
