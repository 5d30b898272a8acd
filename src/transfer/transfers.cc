#include "transfer/transfers.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>
#include <stop_token>
#include <thread>
#include <utility>

#include "transfer/exporter.h"
#include "transfer/importer.h"
#include "transfer/station.h"

namespace headrace::transfer {
namespace {

constexpr std::chrono::milliseconds kTick{50};

}  // namespace

Port::Port(Options given) : options(std::move(given)), transport(open_transport(options.own)) {
  if (!options.exports) return;
  options.own.port = transport->listen(options.own);
  spdlog::info("Offering caches at {}", options.own.text());
}

class Transfers::Loop {
 public:
  Loop(Port& port, std::string model, PageCodec codec, Engine& engine)
      : station{port.options, std::move(model), std::move(codec), engine, *port.transport},
        exporter(station),
        thread_([this](const std::stop_token& stop) { run(stop); }) {}

  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  ~Loop() { station.mailbox->close(); }

  Importer& importer(const Address& peer) { return importers_.try_emplace(peer, station, peer).first->second; }

  Station station;
  Exporter exporter;

 private:
  void run(const std::stop_token& stop) {
    for (Clock::time_point next_tick; !stop.stop_requested();) {
      for (const Event& event : station.transport.poll(kTick)) take(event);
      for (const Mailbox::Task& task : station.mailbox->take()) task();
      if (Clock::now() < next_tick) continue;
      next_tick = Clock::now() + kTick;
      exporter.expire_leases();
      // Servers of both roles could each wait for pages that they keep for the other, and renew the leases for ever.
      const bool renews_waiting = !exporter.has_overdue_lease();
      for (auto& [peer, importer] : importers_) importer.keep_time(renews_waiting);
      std::erase_if(importers_, [](const auto& entry) { return entry.second.is_unused(); });
    }
  }

  void take(const Event& event) {
    const auto* message = std::get_if<Message>(&event.what);
    if (message != nullptr && message->kind == Message::Kind::kRequest) {
      return exporter.answer(event.connection, *message);
    }
    for (auto& [peer, importer] : importers_) importer.take(event);
  }

  std::map<Address, Importer> importers_;
  std::jthread thread_;  // Last, so that it is joined before the rest is destroyed.
};

// The mailbox runs a task only while the loop exists.
class Transfers::Claim {
 public:
  Claim(Loop& loop, const Address& peer, std::string ticket)
      : mailbox_(loop.station.mailbox), loop_(&loop), peer_(peer), ticket_(std::move(ticket)) {
    post(&Importer::claim);
  }

  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim() { post(&Importer::give_up); }

  // Calls a method of the peer's importer, with the ticket and these arguments.
  void post(auto method, auto... arguments) const {
    mailbox_->post([loop = loop_, peer = peer_, ticket = ticket_, method, ... arguments = std::move(arguments)] {
      (loop->importer(peer).*method)(ticket, arguments...);
    });
  }

 private:
  std::shared_ptr<Mailbox> mailbox_;
  Loop* loop_;
  Address peer_;
  std::string ticket_;
};

Transfers::Transfers(Port& port, std::string model, PageCodec codec, Engine& engine)
    : loop_(std::make_unique<Loop>(port, std::move(model), std::move(codec), engine)) {}

Transfers::~Transfers() = default;

const Options& Transfers::options() const { return loop_->station.options; }

Stats Transfers::stats() const {
  const std::scoped_lock lock(loop_->station.stats_mutex);
  return loop_->station.stats;
}

HandoverListener Transfers::exporter(std::string ticket, std::string prompt) {
  return [mailbox = loop_->station.mailbox, exporter = &loop_->exporter, ticket = std::move(ticket),
          prompt = std::move(prompt)](Handover handover) {
    mailbox->post(
        [exporter, ticket, prompt, handover = std::move(handover)] { exporter->offer(ticket, prompt, handover); });
  };
}

std::shared_ptr<const Transfers::Claim> Transfers::claim(const Address& peer, std::string ticket) {
  if (std::ranges::none_of(options().peers, [&](const AddressRange& range) { return range.contains(peer); })) {
    return nullptr;
  }
  return std::make_shared<const Claim>(*loop_, peer, std::move(ticket));
}

HandoverListener Transfers::importer(std::shared_ptr<const Claim> claim, std::string prompt) {
  return [claim = std::move(claim), prompt = std::move(prompt)](Handover handover) {
    claim->post(&Importer::fetch, prompt, std::move(handover));
  };
}

}  // namespace headrace::transfer
