// Moves prompts' caches between servers, on a thread of its own. The decode side pulls them, a piece at a time.
#pragma once

#include <memory>
#include <string>

#include "engine/engine.h"
#include "transfer/options.h"
#include "transfer/page_codec.h"
#include "transfer/transport.h"

namespace headrace::transfer {

// A server's end of the network. It is made first, so that a missing library or a taken port shows before loading.
struct Port {
  // As open_transport().
  explicit Port(Options given);

  Options options;  // With the port that it got.
  std::unique_ptr<Transport> transport;
};

// Every method is thread-safe, and the listeners may outlive it.
class Transfers {
 public:
  // Keeps a peer's lease alive for as long as it or a listener made from it exists.
  class Claim;

  // The port and the engine must outlive it. `model` comes from identify_model().
  Transfers(Port& port, std::string model, PageCodec codec, Engine& engine);
  Transfers(const Transfers&) = delete;
  Transfers& operator=(const Transfers&) = delete;
  ~Transfers();

  const Options& options() const;
  Stats stats() const;

  // For Generation::on_export. `prompt` comes from identify_prompt().
  HandoverListener exporter(std::string ticket, std::string prompt);

  // Returns null unless the address is among the peers. This is the only way to a connection.
  std::shared_ptr<const Claim> claim(const Address& peer, std::string ticket);

  // For Generation::on_import.
  static HandoverListener importer(std::shared_ptr<const Claim> claim, std::string prompt);

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace headrace::transfer
