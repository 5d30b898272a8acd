#include "ranks/ranks.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <optional>
#include <string_view>
#include <utility>

#include "blocks/shard.h"
#include "core/error.h"
#include "ranks/assignment.h"
#include "ranks/deadline.h"
#include "ranks/launcher.h"
#include "ranks/leader.h"
#include "ranks/lifeline.h"
#include "ranks/member.h"
#include "ranks/wire.h"
#include "ranks/world.h"

namespace headrace {
namespace ranks {
namespace {

constexpr int kMostRanksToStart = 64;

void tell_followers(World& world, const auto& value) {
  const std::shared_ptr<const Bytes> message = encode(value);
  for (int rank = kLeader + 1; rank < world.size(); ++rank) world.post(rank, Channel::kWork, message);
  world.flush(Channel::kWork);
}

template <typename T>
T hear_leader(World& world) {
  return decode<T>(world.receive(kLeader, Channel::kWork));
}

BackendOptions placed(BackendOptions options, World& world, const HostShare& host) {
  options.collectives = &world;
  options.ranks_on_host = host.ranks;
  options.index_on_host = host.index;
  return options;
}

// So that the leader serves only once all ranks have loaded.
void wait_for_all(World& world, const RankPlace& place) { gather_values(world, place, Scope::kAll, place.rank); }

void check_count(const RankLayout& layout, int launched) {
  if (launched == layout.ranks()) return;
  throw SetupError(fmt::format("--tensor-parallel-size {} and --data-parallel-size {} take {} ranks, and MPI has {}.",
                               layout.tensor, layout.data, layout.ranks(), launched));
}

struct Meeting {
  RankOptions options;  // The leader's.
  HostShare host;
};

// The first messages, before there is a lifeline. MPI starts even where a firewall lets none of them through.
Meeting meet(World& world, RankOptions options) {
  const Deadline deadline(Seconds(options.timeout),
                          fmt::format("Rank {} has not reached the others within {} s (--rank-timeout). Check the "
                                      "firewall, and the network interface that MPI uses.",
                                      world.rank(), options.timeout));
  if (world.rank() == kLeader) {
    tell_followers(world, std::string_view(HEADRACE_VERSION));
    tell_followers(world, options);
  } else {
    if (const auto version = hear_leader<std::string>(world); version != HEADRACE_VERSION) {
      throw SetupError(
          fmt::format("Rank {} runs version {}, and rank 0 runs {}.", world.rank(), HEADRACE_VERSION, version));
    }
    options = hear_leader<RankOptions>(world);
  }
  return {options, world.arrange(options.layout)};
}

void serve_leader(World& world, const RankPlace& place, const HostShare& host) {
  const auto assignment = hear_leader<Assignment>(world);
  const Model model = shard(assignment.source.load(), place);
  Member member(make_backend(assignment.device, model, placed(assignment.options, world, host)), place);
  wait_for_all(world, place);
  while (!member.stopped()) {
    if (auto answer = member.obey(world.receive(kLeader, Channel::kWork))) {
      world.post(kLeader, Channel::kWork, std::move(answer));
    }
  }
}

}  // namespace
}  // namespace ranks

Model ModelSource::load() const {
  Model model = load_model(folder, options);
  model.max_positions = std::max(model.max_positions, least_positions);
  return model;
}

// Each part may use those above it.
struct Ranks::Team {
  explicit Team(const RankOptions& options) {
    ranks::Join& join = ranks::load_mpi();
    if (!ranks::launched_rank()) start(options.layout.ranks());
    join(world);
    ranks::check_count(options.layout, world->size());
    host = ranks::meet(*world, options).host;
    lifeline.emplace(*world, ranks::Seconds(options.timeout), launcher ? &*launcher : nullptr);
  }

  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  ~Team() {
    if (!loaded) {
      lifeline->dismiss();
      return;
    }
    lifeline->leave();
    if (launcher) launcher->release();
  }

  void start(int count) {
    if (count > ranks::kMostRanksToStart) {
      throw SetupError(fmt::format("At most {} ranks are started on one host, not {}. Use mpirun or srun for more.",
                                   ranks::kMostRanksToStart, count));
    }
    launcher.emplace(count);
  }

  std::optional<ranks::Launcher> launcher;
  std::unique_ptr<ranks::World> world;
  ranks::HostShare host;
  std::optional<ranks::Lifeline> lifeline;
  bool loaded = false;  // Only then do the others listen for the command to stop.
};

Ranks::Ranks(const RankOptions& options)
    : team_(options.layout.ranks() > 1 ? std::make_unique<Team>(options) : nullptr) {}

Ranks::~Ranks() = default;

int Ranks::on_this_host() const { return team_ ? team_->host.ranks : 1; }

std::vector<std::unique_ptr<Backend>> Ranks::load(const ModelSource& source, const Model& shard, Device device,
                                                  const BackendOptions& options) {
  if (!team_) {
    std::vector<std::unique_ptr<Backend>> lone;
    lone.push_back(make_backend(device, shard, options));
    return lone;
  }
  ranks::World& world = *team_->world;
  ranks::tell_followers(world, ranks::Assignment{source, device, options});
  std::unique_ptr<Backend> own = make_backend(device, shard, ranks::placed(options, world, team_->host));
  ranks::wait_for_all(world, shard.place);
  team_->loaded = true;
  return ranks::lead(world, *team_->lifeline, std::move(own), shard);
}

void Ranks::on_failure(std::function<void(const std::string&)> farewell) {
  if (team_) team_->lifeline->on_failure(std::move(farewell));
}

int follow(const RankOptions& own_options) {
  // srun and service managers signal every process, and the leader needs the others until it has drained.
  for (const int signal : {SIGINT, SIGTERM, SIGPIPE}) std::signal(signal, SIG_IGN);
  spdlog::set_level(spdlog::level::warn);

  std::unique_ptr<ranks::World> world;
  ranks::load_mpi()(world);
  if (world->rank() == ranks::kLeader) throw SetupError("MPI has not joined this rank to the others.");
  const ranks::Meeting meeting = ranks::meet(*world, own_options);
  ranks::Lifeline lifeline(*world, ranks::Seconds(meeting.options.timeout));
  lifeline.guard([&] { ranks::serve_leader(*world, {meeting.options.layout, world->rank()}, meeting.host); });
  lifeline.leave();
  return EXIT_SUCCESS;
}

}  // namespace headrace
