#include "ranks/launcher.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sched.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/installation.h"

namespace headrace::ranks {
namespace {

constexpr int kPatienceMilliseconds = 30'000;

// The environment ends with an empty entry. `read` fails unless it gets a whole line.
constexpr const char* kStandIn = R"(env -0 && printf '\0' && read -r _)";

// A follower's shell reports its failure and then lingers, or mpirun would end the job before the leader has answered
// its clients. The shell also takes back the library that was meant for mpirun alone.
constexpr const char* kFollower =
    R"(LD_PRELOAD=$2 "$0" "$1" >&2 || { echo "Rank $OMPI_COMM_WORLD_RANK has ended with status $?"; exec sleep 60; })";

// Shared memory between all ranks, and no remote shell or batch system. The environment may say otherwise.
constexpr std::pair<const char*, const char*> kSettings[] = {
    {"OMPI_MCA_pml", "ob1"},
    {"OMPI_MCA_btl", "self,vader"},
    {"OMPI_MCA_osc", "sm"},
    {"OMPI_MCA_coll", "basic,libnbc,self,tuned"},
    {"OMPI_MCA_btl_vader_single_copy_mechanism", "none"},  // Containers forbid the other ways.
    {"OMPI_MCA_mpi_yield_when_idle", "0"},                 // Waits sleep instead.
    {"OMPI_MCA_plm_rsh_agent", "false"},
    {"OMPI_MCA_ras", "^slurm,gridengine,tm,lsf"},
    {"OMPI_MCA_oob_tcp_if_include", "lo"},
    {"OMPI_MCA_odls_base_sigkill_timeout", "0"},
};

std::optional<int> number_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::optional(static_cast<int>(std::strtol(text, nullptr, 10))) : std::nullopt;
}

bool describes_job(std::string_view entry) { return entry.starts_with("OMPI_") || entry.starts_with("PMIX_"); }

// What --bind-to, --cpu-set and --map-by leave in the environment.
bool places_ranks(std::string_view entry) {
  return entry.starts_with("OMPI_MCA_hwloc_base_") || entry.starts_with("OMPI_MCA_rmaps_base_mapping_policy");
}

std::string name_of(std::string_view entry) { return std::string(entry.substr(0, entry.find('='))); }

std::vector<std::string> variables_that(bool (*matches)(std::string_view)) {
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (matches(*entry)) names.push_back(name_of(*entry));
  }
  return names;
}

// Recipes for trtllm-serve start with `mpirun -n 1`, and mpirun refuses to run within a job.
void forget_job() {
  for (const std::string& name : variables_that(describes_job)) ::unsetenv(name.c_str());
}

std::vector<std::string> mpirun_command(int ranks, int preloaded) {
  const char* preload = std::getenv("LD_PRELOAD");
  const std::string usual = preload != nullptr ? preload : "";
  // A list of libraries cannot hold a path with a space in it, so this one goes by its descriptor.
  std::vector<std::string> command{"env", fmt::format("LD_PRELOAD=/proc/{}/fd/{} {}", ::getpid(), preloaded, usual)};
  command.insert(command.end(), {"mpirun", "--quiet", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"});
  command.insert(command.end(), {"-np", "1", "sh", "-c", kStandIn, ":"});
  command.insert(command.end(), {"-np", std::to_string(ranks - 1), "sh", "-c", kFollower});
  command.insert(command.end(), {std::filesystem::canonical("/proc/self/exe").string(), kFollowCommand, usual});
  return command;
}

// In a session of its own, mpirun does not get the terminal's Ctrl-C.
pid_t spawn(std::vector<std::string> command, int socket) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& argument : command) arguments.push_back(argument.data());
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, socket, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, socket, STDOUT_FILENO);
  posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  pid_t child = 0;
  const int error = posix_spawnp(&child, arguments[0], &files, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) throw SetupError(fmt::format("mpirun does not start: {}", std::generic_category().message(error)));
  return child;
}

// Gives nothing if nothing comes in time, and no text once mpirun has ended.
std::optional<std::string> read_some(int socket, int milliseconds) {
  pollfd request{.fd = socket, .events = POLLIN, .revents = 0};
  if (TEMP_FAILURE_RETRY(::poll(&request, 1, milliseconds)) <= 0) return std::nullopt;
  std::array<char, 4096> buffer{};
  const ssize_t count = ::read(socket, buffer.data(), buffer.size());
  return std::string(buffer.data(), count > 0 ? count : 0);
}

}  // namespace

std::optional<LaunchedRank> launched_rank() {
  constexpr std::pair<const char*, const char*> kVariables[] = {{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                                                {"PMI_RANK", "PMI_SIZE"},
                                                                {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}};
  for (const auto& [rank, ranks] : kVariables) {
    if (number_in(rank) && number_in(ranks) > 1) return LaunchedRank{*number_in(rank), *number_in(ranks)};
  }
  return std::nullopt;
}

bool is_under_mpirun() { return std::getenv("OMPI_COMM_WORLD_RANK") != nullptr; }

void undo_default_binding() {
  if (!is_under_mpirun() || launched_rank() || !variables_that(places_ranks).empty()) return;
  if (cpu_set_t cores; ::sched_getaffinity(::getppid(), sizeof(cores), &cores) == 0) {
    ::sched_setaffinity(0, sizeof(cores), &cores);
  }
}

Launcher::Launcher(int ranks) {
  if (is_under_mpirun()) forget_job();
  for (const auto& [name, value] : kSettings) ::setenv(name, value, 0);
  const int loopback = ::open(installed_file("lib/libheadrace_loopback.so").c_str(), O_RDONLY | O_CLOEXEC);
  std::array<int, 2> ends{};
  if (loopback < 0 || ::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot start the ranks with libheadrace_loopback.so");
  }
  socket_ = ends[0];
  mpirun_ = spawn(mpirun_command(ranks, loopback), ends[1]);
  ::close(ends[1]);
  try {
    take_place();
  } catch (const SetupError&) {
    end();
    throw;
  }
}

void Launcher::take_place() const {
  std::string entries;
  while (!entries.ends_with(std::string_view("\0\0", 2))) {
    const std::string text = read_some(socket_, kPatienceMilliseconds).value_or("");
    if (text.empty()) throw SetupError("The ranks did not start. That takes Open MPI's mpirun, from openmpi-bin.");
    entries += text;
  }
  for (const char* entry = entries.c_str(); *entry != '\0'; entry += std::strlen(entry) + 1) {
    if (!describes_job(entry)) continue;
    const std::string name = name_of(entry);
    ::setenv(name.c_str(), entry + name.size() + 1, 1);
  }
}

std::optional<std::string> Launcher::find_loss() const {
  const std::optional<std::string> text = read_some(socket_, 0);
  if (!text) return std::nullopt;
  return text->empty() ? "The ranks have ended with their mpirun" : text->substr(0, text->find_first_of("\r\n"));
}

void Launcher::release() const { ::send(socket_, "\n", 1, MSG_NOSIGNAL); }

void Launcher::end() {
  if (socket_ < 0) return;
  ::shutdown(socket_, SHUT_WR);
  while (!read_some(socket_, kPatienceMilliseconds).value_or("").empty()) {
  }
  ::kill(mpirun_, SIGKILL);
  TEMP_FAILURE_RETRY(::waitpid(mpirun_, nullptr, 0));
  ::close(std::exchange(socket_, -1));
}

}  // namespace headrace::ranks
