#include "ranks/launcher.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sched.h>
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
  if (loopback < 0) {
    throw std::system_error(errno, std::generic_category(), "cannot start the ranks with libheadrace_loopback.so");
  }
  try {
    mpirun_ = spawn(mpirun_command(ranks, loopback));
  } catch (const std::system_error& error) {
    throw SetupError(fmt::format("mpirun does not start: {}", error.what()));
  }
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
    const std::string text = read_some(mpirun_.socket, kPatienceMilliseconds).value_or("");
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
  const std::optional<std::string> text = read_some(mpirun_.socket, 0);
  if (!text) return std::nullopt;
  return text->empty() ? "The ranks have ended with their mpirun" : text->substr(0, text->find_first_of("\r\n"));
}

void Launcher::release() const { ::send(mpirun_.socket, "\n", 1, MSG_NOSIGNAL); }

void Launcher::end() {
  if (mpirun_.socket < 0) return;
  ::shutdown(mpirun_.socket, SHUT_WR);
  while (!read_some(mpirun_.socket, kPatienceMilliseconds).value_or("").empty()) {
  }
  ::kill(mpirun_.pid, SIGKILL);
  TEMP_FAILURE_RETRY(::waitpid(mpirun_.pid, nullptr, 0));
  ::close(std::exchange(mpirun_.socket, -1));
}

}  // namespace headrace::ranks
