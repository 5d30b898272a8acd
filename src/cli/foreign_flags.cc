#include "cli/foreign_flags.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace headrace {
namespace {

constexpr const char* kIdleSwitches[] = {
    // vLLM
    "--aggregate-engine-logging",
    "--async-scheduling",
    "--disable-cascade-attn",
    "--disable-custom-all-reduce",
    "--disable-fastapi-docs",
    "--disable-frontend-multiprocessing",
    "--disable-hybrid-kv-cache-manager",
    "--disable-log-requests",
    "--disable-log-stats",
    "--disable-nccl-for-dp-synchronization",
    "--disable-uvicorn-access-log",
    "--enable-chunked-prefill",
    "--enable-dbo",
    "--enable-flashinfer-autotune",
    "--enable-prompt-tokens-details",
    "--enable-request-id-headers",
    "--enable-tokenizer-info-endpoint",
    "--language-model-only",
    "--skip-mm-profiling",
    "--trust-remote-code",
    "--use-tqdm-on-load",
    // trtllm-serve
    "--disable-overlap-scheduler",
    "--enable-autotuner",
    "--enable-iter-perf-stats",
    "--print-iter-log",
};

constexpr const char* kIdleValues[] = {
    // vLLM
    "--additional-config",
    "--all2all-backend",
    "--api-server-count",
    "--attention-backend",
    "--attention-config",
    "--block-size",
    "--chat-template-content-format",
    "--compilation-config",
    "--dcp-comm-backend",
    "--distributed-executor-backend",
    "--gdn-prefill-backend",
    "--guided-decoding-backend",
    "--kernel-config",
    "--limit-mm-per-prompt",
    "--linear-backend",
    "--long-prefill-token-threshold",
    "--mamba-backend",
    "--mamba-block-size",
    "--mamba-cache-dtype",
    "--mamba-cache-mode",
    "--mamba-ssm-cache-dtype",
    "--max-cudagraph-capture-size",
    "--max-long-partial-prefills",
    "--max-num-partial-prefills",
    "--max-parallel-loading-workers",
    "--max-seq-len-to-capture",
    "--mm-encoder-tp-mode",
    "--mm-processor-cache-gb",
    "--mm-processor-cache-type",
    "--mm-processor-kwargs",
    "--model-loader-extra-config",
    "--moe-backend",
    "--optimization-level",
    "--performance-mode",
    "--prefix-caching-hash-algo",
    "--prefix-match-unit",
    "--safetensors-load-strategy",
    "--stream-interval",
    "--swap-space",
    "--tokenizer-mode",
    "--uvicorn-log-level",
    // trtllm-serve
    "--allreduce-strategy",
    "--attn-backend",
    "--backend",
    "--cuda-graph-config",
    "--kv-cache-config",
    "--log-level",
    "--moe-config",
    "--num-postprocess-workers",
    "--scheduler-config",
    "--torch-compile-config",
};

constexpr const char* kIdleLists[] = {"--cuda-graph-sizes", "--cudagraph-capture-sizes"};

struct Missing {
  const char* flag;
  std::string_view reason;
  std::array<std::string_view, 2> harmless = {};  // The values that ask for nothing.
};

constexpr std::string_view kOwnLaunch = "start the ranks of all hosts with one mpirun or srun";
constexpr std::string_view kNoTls = "there is no TLS, so put a proxy before the server";

constexpr Missing kMissingSwitches[] = {
    {"--data-parallel-hybrid-lb", kOwnLaunch},
    {"--enable-eplb", "experts are not rebalanced"},
    {"--enable-log-outputs", "the log never holds a prompt or a reply"},
    {"--enable-lora", "there are no adapters"},
    {"--enable-sleep-mode", "there is no sleep mode"},
    {"--headless", kOwnLaunch},
};

constexpr Missing kMissingValues[] = {
    {"--cpu-offload-gb", "weights stay on the device", {"0"}},
    {"--data-parallel-address", kOwnLaunch},
    {"--data-parallel-rank", kOwnLaunch},
    {"--data-parallel-rpc-port", kOwnLaunch},
    {"--data-parallel-size-local", kOwnLaunch, {"1"}},
    {"--data-parallel-start-rank", kOwnLaunch, {"0"}},
    {"--decode-context-parallel-size", "a context is not split over GPUs", {"1"}},
    {"--download-dir", "set HF_HUB_CACHE instead"},
    {"--hf-token", "set HF_TOKEN instead"},
    {"--kv-cache-dtype", "caches have the type of --dtype, so use `auto`", {"auto", "bfloat16"}},
    {"--kv-offloading-backend", "the prefix cache spills to host memory only", {"native"}},
    {"--logprobs-mode", "logprobs are those of the raw distribution", {"raw_logprobs"}},
    {"--master-addr", kOwnLaunch},
    {"--master-port", kOwnLaunch},
    {"--max-beam-width", "there is no beam search", {"1"}},
    {"--max-logprobs", "a token shows up to 20 alternatives", {"20"}},
    {"--max-num-queued-tokens", "the queue is bounded by --max-num-queued-reqs"},
    {"--nnodes", kOwnLaunch, {"1"}},
    {"--node-rank", kOwnLaunch, {"0"}},
    {"--pipeline-parallel-size", "layers are not split into stages", {"1"}},
    {"--prefill-context-parallel-size", "a context is not split over GPUs", {"1"}},
    {"--runner", "models only generate", {"auto", "generate"}},
    {"--ssl-certfile", kNoTls},
    {"--ssl-keyfile", kNoTls},
};

void log_idle(std::string_view flag) { spdlog::info("{} has no effect", flag); }

}  // namespace

void add_foreign_flags(Flags& flags) {
  for (const char* flag : kIdleSwitches) flags.toggle(flag, "", [flag](bool) { log_idle(flag); });
  for (const char* flag : kIdleValues) flags.value(flag, "", "", [flag](const std::string&) { log_idle(flag); });
  for (const char* flag : kIdleLists) {
    flags.values(flag, "", "", [flag](const std::vector<std::string>&) { log_idle(flag); });
  }
  for (const Missing& missing : kMissingSwitches) {
    flags.toggle(missing.flag, "", [&missing](bool on) {
      if (on) throw UsageError(fmt::format("{} is not supported: {}", missing.flag, missing.reason));
    });
  }
  for (const Missing& missing : kMissingValues) {
    flags.value(missing.flag, "", "", [&missing](const std::string& value) {
      if (!value.empty() && std::ranges::contains(missing.harmless, value)) return;
      const std::string shown = missing.harmless.front().empty() ? "" : " " + value;  // Others may be secret.
      throw UsageError(fmt::format("{}{} is not supported: {}", missing.flag, shown, missing.reason));
    });
  }
}

}  // namespace headrace
