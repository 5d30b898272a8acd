// How ranks come to run: under mpirun or srun, or started by the leader.
#pragma once

#include <optional>
#include <string>

#include "core/spawn.h"

namespace headrace::ranks {

// The only argument of a rank that the leader has started.
inline constexpr const char* kFollowCommand = "follow";

struct LaunchedRank {
  int rank = 0;
  int ranks = 0;
};

// What mpirun or srun says of this process, if it has started several.
std::optional<LaunchedRank> launched_rank();

// Whether Open MPI's mpirun has started this process. It ends a job with SIGTERM, and a second later with SIGKILL.
bool is_under_mpirun();

// `mpirun -n 1` binds its process to one core, which every thread and every rank that it starts would then share. This
// gives the calling thread mpirun's own cores, unless mpirun was told which to use.
void undo_default_binding();

// Starts the other ranks on this host, with Open MPI's mpirun.
//
// The process that the user started must be the leader, for it has the terminal, gets the signals and gives the exit
// status. So mpirun's rank 0 is a stand-in, which hands this process its environment, and with that its place in the
// job. It lives as long as this process keeps a socket open, and mpirun kills all ranks if it ends unbidden.
class Launcher {
 public:
  // Changes the environment, so no other thread may run yet. Throws a SetupError.
  explicit Launcher(int ranks);
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;
  ~Launcher() { end(); }

  // Says which rank has ended before its time, if any has. It does not wait.
  std::optional<std::string> find_loss() const;

  // Lets the job end well, once this process has left the world.
  void release() const;

  // Returns when no rank is left.
  void end();

 private:
  void take_place() const;

  Child mpirun_;
};

}  // namespace headrace::ranks
