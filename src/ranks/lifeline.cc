#include "ranks/lifeline.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "ranks/wire.h"

namespace headrace::ranks {
namespace {

constexpr std::chrono::milliseconds kBeat{100};

// So short a message travels in one piece, and receiving it never waits for its sender.
constexpr size_t kMaxAlarmBytes = 2000;

// A beat is nothing. From a follower an alarm is its error, and from the leader it is the order to exit.
using Signal = std::optional<std::string>;

}  // namespace

Lifeline::Lifeline(World& world, Seconds timeout, Launcher* launcher)
    : world_(world), timeout_(timeout), launcher_(launcher) {
  if (world.rank() != kLeader) peers_.push_back({kLeader});
  for (int rank = kLeader + 1; rank < world.size() && world.rank() == kLeader; ++rank) peers_.push_back({rank});
  thread_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

void Lifeline::on_failure(std::function<void(const std::string&)> farewell) {
  const std::scoped_lock lock(mutex_);
  farewell_ = std::move(farewell);
}

void Lifeline::dismiss() {
  stop();
  signal("");
}

void Lifeline::leave() {
  stop();
  const Deadline deadline(timeout_, "A rank was lost while the server stopped");
  world_.leave();
}

void Lifeline::stop() { thread_ = {}; }

void Lifeline::watch(const std::stop_token& stop) {
  try {
    do {
      signal(std::nullopt);
      for (Peer& peer : peers_) listen(peer);
      if (const auto loss = launcher_ != nullptr ? launcher_->find_loss() : std::nullopt) fail(*loss);
    } while (sleep_for(stop, kBeat));
  } catch (const std::exception& error) {
    fail(fmt::format("Rank {} has lost its link to the others: {}", world_.rank(), error.what()));
  }
}

// Silence is counted in beats, so that a host that was suspended as a whole goes on.
void Lifeline::listen(Peer& peer) {
  peer.silence += kBeat;
  while (const std::optional<Bytes> message = world_.try_receive(peer.rank, Channel::kLifeline)) {
    peer.silence = {};
    const auto alarm = decode<Signal>(*message);
    if (!alarm) continue;
    if (peer.rank == kLeader) std::_Exit(EXIT_FAILURE);
    fail(fmt::format("Rank {} has failed: {}", peer.rank, *alarm));
  }
  if (peer.silence > timeout_) {
    fail(fmt::format("Rank {} has been silent for {} s (--rank-timeout)", peer.rank, timeout_.count()));
  }
}

void Lifeline::signal(const Signal& alarm) {
  const std::shared_ptr<const Bytes> message = encode(alarm);
  for (const Peer& peer : peers_) world_.post(peer.rank, Channel::kLifeline, message);
}

// A follower leaves the telling to the leader, and waits to be ended.
void Lifeline::report(const std::string& error) {
  if (world_.rank() == kLeader) fail(fmt::format("Rank {} has failed: {}", kLeader, error));
  signal(error.substr(0, kMaxAlarmBytes));
  while (true) ::pause();
}

void Lifeline::fail(const std::string& cause) {
  mutex_.lock();
  spdlog::error("{}", cause);
  if (farewell_) farewell_(cause);
  if (launcher_ != nullptr) {
    launcher_->end();
  } else if (world_.rank() == kLeader) {
    signal("");
  }
  std::_Exit(EXIT_FAILURE);
}

}  // namespace headrace::ranks
