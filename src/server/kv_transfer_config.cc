#include "server/kv_transfer_config.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <initializer_list>
#include <string>

#include "server/field.h"

namespace headrace {
namespace {

using transfer::Address;
using transfer::AddressRange;
using transfer::Seconds;

constexpr uint16_t kDefaultPort = 5600;
constexpr int kMaxPort = 65535;
constexpr uint32_t kLoopback = 0x7F000001;
constexpr size_t kMostEntries = 4096;

using Keys = std::initializer_list<std::string_view>;

void check_keys(const Field& object, Keys known, Keys idle) {
  for (const auto& [key, value] : object.members(kMostEntries)) {
    if (!value || std::ranges::contains(known, key)) continue;
    if (!std::ranges::contains(idle, key)) value.refuse("is not supported");
    spdlog::info("`{}` in --kv-transfer-config has no effect", key);
  }
}

std::optional<int> parse_number(std::string_view text, int most) {
  int number = -1;
  const bool is_whole = std::from_chars(text.begin(), text.end(), number).ptr == text.end();
  return is_whole && number >= 0 && number <= most ? std::optional(number) : std::nullopt;
}

std::vector<uint32_t> resolve(const Field& source, std::string_view host) {
  std::vector<uint32_t> ips = transfer::resolve(std::string(host));
  if (ips.empty()) source.refuse(fmt::format("names {:?}, which has no IPv4 address", host));
  return ips;
}

Address read_own_address(const Field& config) {
  constexpr const char* kHost = "VLLM_NIXL_SIDE_CHANNEL_HOST";
  constexpr const char* kPort = "VLLM_NIXL_SIDE_CHANNEL_PORT";
  Address own{kLoopback, kDefaultPort};
  if (const Field ip = config["kv_ip"]) {
    own.ip = resolve(ip, *ip.text()).front();
  } else if (const char* host = std::getenv(kHost)) {
    own.ip = resolve(Field(nullptr, kHost), host).front();
  }
  if (const Field port = config["kv_port"]) {
    own.port = *port.integer(0, kMaxPort);
  } else if (const char* text = std::getenv(kPort)) {
    const std::optional<int> number = parse_number(text, kMaxPort);
    if (!number) Field(nullptr, kPort).refuse("must be a port");
    own.port = *number;
  }
  return own;
}

// Takes the number that follows `mark` off the end of the text.
int take_suffix(const Field& peer, std::string_view& text, char mark, int most, int fallback) {
  const size_t place = text.rfind(mark);
  if (place == std::string_view::npos) return fallback;
  const std::optional<int> number = parse_number(text.substr(place + 1), most);
  if (!number) peer.refuse(R"(must be like "prefill-0", "10.0.0.7:5600" or "10.0.0.0/24:5600")");
  text = text.substr(0, place);
  return *number;
}

std::vector<AddressRange> read_peers(const Field& list, const Address& own) {
  if (!list) return {{{kLoopback, kDefaultPort}}};
  std::vector<AddressRange> peers;
  for (const Field& peer : list.items(kMostEntries)) {
    std::string_view text = *peer.required().text();
    const auto port = static_cast<uint16_t>(take_suffix(peer, text, ':', kMaxPort, kDefaultPort));
    const int bits = take_suffix(peer, text, '/', 32, 32);
    for (const uint32_t ip : resolve(peer, text)) {
      peers.push_back({{ip, port}, bits});
      if (own.is_loopback() && !peers.back().first.is_loopback() && std::getenv("UCX_NET_DEVICES") == nullptr) {
        peer.refuse("is on a network, so kv_ip must be this machine's address there");
      }
    }
  }
  return peers;
}

Seconds read_seconds(const Field& field, Seconds fallback) {
  constexpr double kDay = 24 * 3600;
  return Seconds(field.number(1, kDay).value_or(fallback.count()));
}

transfer::Options read_options(const Field& config) {
  const Field connector = config["kv_connector"].required();
  if (connector.text() != "NixlConnector" && connector.text() != "NixlPullConnector") {
    connector.refuse("must be NixlConnector, the only one whose exchange is supported");
  }
  const std::string_view role = *config["kv_role"].required().text();
  if (role != "kv_producer" && role != "kv_consumer" && role != "kv_both") {
    config["kv_role"].refuse("must be kv_producer, kv_consumer or kv_both");
  }
  const Field extra = config["kv_connector_extra_config"];
  check_keys(config, {"kv_connector", "kv_connector_extra_config", "kv_ip", "kv_port", "kv_role"},
             {"enable_permute_local_kv", "engine_id", "kv_buffer_device", "kv_buffer_size", "kv_load_failure_policy",
              "kv_parallel_size", "kv_rank"});
  check_keys(extra, {"backends", "kv_lease_duration", "peer_timeout", "peers"},
             {"enable_cross_layers_blocks", "enforce_handshake_compat", "num_threads"});
  if (const Field backends = extra["backends"]; backends && !backends.equals(R"(["UCX"])")) {
    backends.refuse(R"(must be ["UCX"])");
  }

  transfer::Options options{
      .exports = role != "kv_consumer", .imports = role != "kv_producer", .own = read_own_address(config)};
  if (options.imports) options.peers = read_peers(extra["peers"], options.own);
  options.lease = read_seconds(extra["kv_lease_duration"], options.lease);
  options.peer_timeout = read_seconds(extra["peer_timeout"], options.peer_timeout);
  return options;
}

}  // namespace

transfer::Options parse_kv_transfer_config(std::string_view text) {
  try {
    return read_options(Field(parse_json_object(text, "it").get(), ""));
  } catch (const RequestError& error) {
    throw SetupError(fmt::format("--kv-transfer-config is not valid: {}", error.what()));
  }
}

}  // namespace headrace
