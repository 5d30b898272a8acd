// The seam to MPI, which is a plug-in so that a lone rank needs no library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "backend/collectives.h"
#include "blocks/rank_layout.h"

namespace headrace::ranks {

using Bytes = std::vector<std::byte>;

inline constexpr int kLeader = 0;

// Between two ranks, the messages of a channel keep their order.
enum class Channel : uint8_t { kWork, kLifeline };

struct HostShare {
  int ranks = 1;
  int index = 0;
};

// This process among the others. Any thread may call it. A wait sleeps, and has no deadline: see Lifeline.
class World : public Collectives {
 public:
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // All ranks call it together, before any collective.
  virtual HostShare arrange(const RankLayout& layout) = 0;

  // A message that was posted may advance only while this process waits for something, until its channel is flushed.
  virtual void post(int rank, Channel channel, std::shared_ptr<const Bytes> message) = 0;
  virtual void flush(Channel channel) = 0;

  virtual Bytes receive(int rank, Channel channel) = 0;
  virtual std::optional<Bytes> try_receive(int rank, Channel channel) = 0;

  // All ranks call it together, and nothing after it. A process that ends without it has failed.
  virtual void leave() = 0;
};

// The plug-in's `extern "C"` function of this name joins the ranks that were launched with this process.
inline constexpr const char* kJoinSymbol = "headrace_join_world";
using Join = void(std::unique_ptr<World>& world);

// Loads the plug-in for the life of the process. Throws a SetupError if it or MPI is missing.
Join& load_mpi();

}  // namespace headrace::ranks
