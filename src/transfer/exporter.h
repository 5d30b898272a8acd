// The prefill side: keeps exports under leases, and answers requests for their pieces.
#pragma once

#include <cstdint>
#include <map>
#include <queue>
#include <string>
#include <string_view>
#include <utility>

#include "transfer/protocol.h"
#include "transfer/station.h"

namespace headrace::transfer {

class Exporter {
 public:
  explicit Exporter(Station& station) : station_(station) {}

  // Starts the ticket's lease, or renews it.
  void offer(const std::string& ticket, const std::string& prompt, Handover handover);

  void answer(Connection connection, const Message& request);
  void expire_leases();

  // Whether one has lasted beyond its first term.
  bool has_overdue_lease() const;

 private:
  struct Lease {
    Clock::time_point began = Clock::now();
    Clock::time_point renewed;
    std::map<std::string, Handover> prompts;  // By their identities.
  };

  using Leases = std::map<std::string, Lease>;

  struct Caller {
    Connection connection;
    uint64_t call;
  };

  void serve(const Caller& caller, const Renew& renew);
  void serve(const Caller& caller, const Release& release);
  void serve(const Caller& caller, const Fetch& fetch);
  void start_reads();
  void read(const Caller& caller, const Fetch& fetch);
  void reply(const Caller& caller, Bytes body = {});
  void refuse(const Caller& caller, std::string_view why);
  void end(Leases::iterator lease);

  Station& station_;
  Leases leases_;                                 // By their tickets.
  std::queue<std::pair<Caller, Fetch>> fetches_;  // That wait for earlier ones to be read.
  int64_t reading_bytes_ = 0;
};

}  // namespace headrace::transfer
