// The processes of one server. Rank 0 is the leader, which serves and plans; the others follow its commands.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "blocks/model.h"
#include "blocks/rank_layout.h"
#include "models/load.h"

namespace headrace {

struct RankOptions {
  RankLayout layout;
  double timeout = 30;  // Seconds of silence, after which a rank counts as lost.
};

struct ModelSource {
  std::filesystem::path folder;
  LoadOptions options;
  int least_positions = 0;  // Raises the limit that the checkpoint declares.

  // The whole model.
  Model load() const;
};

// The leader's side. With one rank it starts nothing, and loads no library.
//
// If a rank fails or is lost, the leader logs why and every process exits with status 1, wherever its threads stand.
class Ranks {
 public:
  // Joins the ranks that mpirun or srun has started, or else starts them. That changes the environment, so no other
  // thread may run yet. Throws a SetupError.
  explicit Ranks(const RankOptions& options);
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  ~Ranks();

  int on_this_host() const;

  // Has every rank load its shard of `source`, of which `shard` is the leader's. Gives a back end for each group, as
  // ranks/leader.h describes. They must be destroyed before this is.
  std::vector<std::unique_ptr<Backend>> load(const ModelSource& source, const Model& shard, Device device,
                                             const BackendOptions& options);

  // Runs before such an exit, on any thread, and gets the cause. It may be empty.
  void on_failure(std::function<void(const std::string&)> farewell);

 private:
  struct Team;
  std::unique_ptr<Team> team_;
};

// The whole life of any other rank, whose own options count only until it has heard the leader's. Returns its exit
// status.
int follow(const RankOptions& own_options = {});

}  // namespace headrace
