#include "cli/bench_report.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <string_view>

#include "core/json.h"

namespace headrace {
namespace {

std::string columns(std::string_view workload, std::string_view measured, std::string_view limit,
                    std::string_view share, std::string_view experts = "") {
  return fmt::format("{:<28} {:>14} {:>14} {:>6}{}{}\n", workload, measured, limit, share, experts.empty() ? "" : "  ",
                     experts);
}

std::string rate(double tokens_per_second) { return fmt::format("{:.1f} tok/s", tokens_per_second); }
std::string duration(double seconds) { return fmt::format("{:.1f} ms", 1e3 * seconds); }
std::string percent(double share) { return fmt::format("{:.0f}%", 100 * share); }

Json traffic_json(const StepTraffic& traffic) {
  return {{"collectives", traffic.collectives},
          {"bytes", traffic.bytes},
          {"needed_collectives", traffic.needed.collectives},
          {"needed_bytes", traffic.needed.bytes}};
}

}  // namespace

std::string table_heading(const BenchReport& report) {
  return fmt::format("{} on {}, which reads {:.0f} GB/s\n", report.model, report.device,
                     report.read_bytes_per_second / 1e9) +
         columns("workload", "measured", "limit", "share", "experts (uniform)");
}

std::string table_row(const DecodeResult& result) {
  std::string row = columns(
      fmt::format("{} stream{}, prompt {}", result.streams, result.streams == 1 ? "" : "s", result.prompt_tokens),
      rate(result.tokens_per_second), rate(result.limit_tokens_per_second),
      percent(result.tokens_per_second / result.limit_tokens_per_second),
      result.experts ? fmt::format("{:.1f} ({:.1f})", result.experts->observed, result.experts->uniform) : "");
  if (result.tokens_per_step) {
    row += fmt::format("  {:.2f} tokens for a stream in a step of {:.2f} ms\n", *result.tokens_per_step,
                       1e3 * *result.tokens_per_step * result.streams / result.tokens_per_second);
  }
  if (const auto& traffic = result.traffic) {
    row += fmt::format("  {:.1f} collectives over {:.0f} bytes in a step; the layout needs {} over {}\n",
                       traffic->collectives, traffic->bytes, traffic->needed.collectives, traffic->needed.bytes);
  }
  return row;
}

std::string table_row(const FirstTokenResult& result) {
  return columns(fmt::format("first token, prompt {}", result.prompt_tokens), duration(result.seconds),
                 result.limit_seconds ? duration(*result.limit_seconds) : "-",
                 result.limit_seconds ? percent(*result.limit_seconds / result.seconds) : "-");
}

std::string as_json(const BenchReport& report) {
  Json json{{"model", report.model},
            {"device", report.device},
            {"read_bytes_per_second", report.read_bytes_per_second},
            {"decode", Json::array()},
            {"first_token", Json::array()}};
  for (const DecodeResult& result : report.decode) {
    json["decode"].push_back({{"streams", result.streams},
                              {"prompt_tokens", result.prompt_tokens},
                              {"tokens_per_second", result.tokens_per_second},
                              {"limit_tokens_per_second", result.limit_tokens_per_second},
                              {"tokens_per_step", result.tokens_per_step.value_or(1)},
                              {"distinct_experts", result.experts ? Json(result.experts->observed) : Json()},
                              {"uniform_distinct_experts", result.experts ? Json(result.experts->uniform) : Json()},
                              {"traffic", result.traffic ? traffic_json(*result.traffic) : Json()}});
  }
  for (const FirstTokenResult& result : report.first_token) {
    json["first_token"].push_back({{"prompt_tokens", result.prompt_tokens},
                                   {"seconds", result.seconds},
                                   {"limit_seconds", result.limit_seconds ? Json(*result.limit_seconds) : Json()}});
  }
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace headrace
