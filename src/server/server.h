// A model behind the HTTP API.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "blocks/model.h"
#include "core/dtype.h"
#include "engine/engine.h"
#include "ranks/ranks.h"
#include "server/service_options.h"
#include "server/speculative_config.h"
#include "text/reply_format.h"
#include "transfer/options.h"

namespace headrace {

struct ServerOptions {
  std::string model;  // A folder or a Hugging Face id.
  std::string revision = "main";
  Device device = Device::kAuto;
  std::optional<DType> dtype;  // Without it, BF16; but a float32 checkpoint stays float32 on the CPU.
  bool quantize_fp8 = false;
  bool dummy_weights = false;
  std::string config_overrides = "{}";  // JSON to merge into config.json.
  bool allows_longer_context = false;   // Than the checkpoint declares.
  bool uses_generation_config = true;
  std::string generation_overrides = "{}";
  BackendOptions backend;
  bool has_own_step_size = false;  // If not, the CPU lowers backend.max_num_batched_tokens.
  RankOptions ranks;
  std::optional<transfer::Options> transfer;
  SpeculativeConfig speculation;
  bool prefix_caching = true;
  std::optional<double> spill_gibibytes;  // Of host memory for the prefix cache. Without it, what suits the machine.

  bool skip_tokenizer_init = false;
  std::optional<std::string> tokenizer;  // A folder or a Hugging Face id, in place of the model's own.
  std::optional<std::filesystem::path> chat_template;
  FormatChoice formats;           // What is left out comes from the checkpoint.
  bool needs_tool_calls = false;  // Fail to start if their format is unknown.
  std::string default_template_kwargs = "{}";

  ServiceOptions service;
  double shutdown_timeout = 25;  // In seconds; less than the 30 that Kubernetes allows by default.
  std::string host = "127.0.0.1";
  uint16_t port = 8000;                         // 0 picks a free one.
  std::vector<std::string> served_model_names;  // Without any, `model`.
  std::optional<uint64_t> seed;                 // Makes the seeds of unseeded requests repeat from run to run.
};

// Downloads the model and its drafter, if need be. `device` is not kAuto.
ModelSource find_model(const ServerOptions& options, Device device);

// The most tokens in a step.
int step_tokens(const ServerOptions& options, Device device);

// Serves on threads of its own, from construction to destruction.
class Server {
 public:
  // Takes the port, then starts the other ranks, loads the model and logs its progress. Throws a SetupError.
  explicit Server(const ServerOptions& options);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  // Stops, and waits for the step in progress.
  ~Server();

  // From now on /health fails and new requests are refused.
  void drain();
  int open_requests() const;  // One whose caches a peer has yet to fetch counts too.

  // Fails the requests that are still open, and closes the port.
  void stop();

  uint16_t port() const;
  std::string address() const;  // HOST:PORT, as a URL has it.

  const Model& model() const;  // This rank's shard.
  Engine& engine();
  Device device() const;
  double step_timeout() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace headrace
