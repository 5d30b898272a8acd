#include "server/kv_transfer_params.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <limits>
#include <memory>
#include <utility>

#include "server/json_writer.h"
#include "server/random_id.h"
#include "transfer/identity.h"

namespace headrace {
namespace {

using transfer::Transfers;

constexpr size_t kMaxTicketBytes = 64;

// Adds a last member to a reply that is not streamed.
class ParamsWriter final : public ReplyWriter {
 public:
  ParamsWriter(std::shared_ptr<ReplyWriter> writer, std::string params)
      : writer_(std::move(writer)), params_(std::move(params)) {}

  Dialect dialect() const override { return writer_->dialect(); }

  void write_whole(std::span<const ChoiceOutput> choices, const Usage& usage, std::string& out) override {
    writer_->write_whole(choices, usage, out);
    out.insert(out.rfind('}'), R"(,"kv_transfer_params":)" + params_);
  }

  void write_chunk(const ChoiceOutput& output, std::string& out) override { writer_->write_chunk(output, out); }
  void write_end(const Usage& usage, std::string& out) override { writer_->write_end(usage, out); }
  void write_failure(const ApiError& error, std::string& out) const override { writer_->write_failure(error, out); }

 private:
  std::shared_ptr<ReplyWriter> writer_;
  std::string params_;
};

// Caches hold no prompt logprobs, and never the last token.
bool can_hand_over(const Generation& generation) {
  return generation.prompt.size() > 1 && generation.max_tokens > 0 && !generation.prompt_logprobs;
}

std::string identity_of(const Generation& generation) {
  return transfer::identify_prompt(generation.cache_salt, generation.prompt);
}

// A lease is claimed only after the whole reply, so it must leave the request's other choices room to run.
int64_t pages_to_lease(const Job& job, const Capacity& capacity) {
  if (job.generations.size() == 1) return std::numeric_limits<int64_t>::max();
  int64_t longest = 0;
  for (const Generation& generation : job.generations) {
    longest = std::max(longest, std::ssize(generation.prompt) + generation.max_tokens);
  }
  return capacity.pages - capacity.layout.pages_for(longest) - capacity.layout.state_pages;
}

// Routers pass it on as it is. Some look for vLLM's members, of which two mean nothing here.
std::string describe_lease(const transfer::Address& own, const std::string& ticket) {
  std::string params;
  JsonWriter json(params);
  json.begin_object().key("do_remote_prefill").literal("true").key("do_remote_decode").literal("false");
  json.member("remote_engine_id", own.text()).key("remote_block_ids").literal("[]");
  json.member("remote_host", own.host()).member("remote_port", own.port).member("remote_request_id", ticket);
  json.end_object();
  return params;
}

void add_exports(Transfers& transfers, const Capacity& capacity, Job& job) {
  const std::string ticket = random_id();
  int64_t room = pages_to_lease(job, capacity);
  bool has_lease = false;
  for (size_t choice = 0; choice < job.generations.size(); choice += job.request->choices_per_prompt) {
    Generation& generation = job.generations[choice];
    const int64_t pages = capacity.layout.pages_for(std::ssize(generation.prompt));
    if (!can_hand_over(generation) || pages > room) continue;
    room -= pages;
    generation.on_export = transfers.exporter(ticket, identity_of(generation));
    has_lease = true;
  }
  job.writer = std::make_shared<ParamsWriter>(std::move(job.writer),
                                              has_lease ? describe_lease(transfers.options().own, ticket) : "null");
}

std::shared_ptr<const Transfers::Claim> claim_lease(const Field& params, Transfers& transfers) {
  const Field host = params["remote_host"].required();
  const std::optional<uint32_t> ip = transfer::parse_ip(*host.text());
  if (!ip) host.refuse("must be an IPv4 address, as the prefill server gave it");
  const transfer::Address peer{*ip, static_cast<uint16_t>(*params["remote_port"].required().integer(1, UINT16_MAX))};
  const Field id = params["remote_request_id"].required();
  const std::string_view ticket = *id.text();
  if (ticket.size() > kMaxTicketBytes ||
      !std::ranges::all_of(ticket, [](unsigned char c) { return std::isxdigit(c); })) {
    id.refuse("must be as the prefill server gave it");
  }
  std::shared_ptr<const Transfers::Claim> claim = transfers.claim(peer, std::string(ticket));
  if (!claim) params.refuse(fmt::format("names {}, which is not among the peers in --kv-transfer-config", peer.text()));
  return claim;
}

void add_imports(const Field& params, Transfers& transfers, Job& job) {
  const std::shared_ptr<const Transfers::Claim> claim = claim_lease(params, transfers);
  HandoverListener importer;
  for (size_t choice = 0; choice < job.generations.size(); ++choice) {
    Generation& generation = job.generations[choice];
    if (!can_hand_over(generation)) continue;
    if (choice % job.request->choices_per_prompt == 0) importer = Transfers::importer(claim, identity_of(generation));
    generation.on_import = importer;
  }
}

}  // namespace

void apply_kv_transfer_params(const Field& params, Transfers* transfers, const Capacity& capacity, Job& job) {
  const bool exports = params["do_remote_decode"].flag(false);
  const bool imports = params["do_remote_prefill"].flag(false);
  if (exports && (transfers == nullptr || !transfers->options().exports)) {
    params.refuse("has do_remote_decode, which needs --kv-transfer-config with the role kv_producer or kv_both");
  }
  if (imports && (transfers == nullptr || !transfers->options().imports)) {
    params.refuse("has do_remote_prefill, which needs --kv-transfer-config with the role kv_consumer or kv_both");
  }
  if (exports && job.request->stream) params.refuse("has do_remote_decode, which needs stream to be false");
  if (imports) add_imports(params, *transfers, job);
  if (exports) add_exports(*transfers, capacity, job);
}

}  // namespace headrace
