// What `headrace bench` measures, and how it is printed.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "blocks/rank_layout.h"

namespace headrace {

struct ExpertSpread {
  double observed = 0;  // Distinct routed experts per layer and step.
  double uniform = 0;   // What uniform routing would give.
};

// What the first rank exchanged in a step, on average.
struct StepTraffic {
  double collectives = 0;
  double bytes = 0;
  Traffic needed;
};

struct DecodeResult {
  int streams = 0;
  int prompt_tokens = 0;
  double tokens_per_second = 0;
  double limit_tokens_per_second = 0;
  std::optional<double> tokens_per_step;  // Of a stream. Absent without drafts.
  std::optional<ExpertSpread> experts;    // Absent for a dense model.
  std::optional<StepTraffic> traffic;     // Absent for one rank.
};

struct FirstTokenResult {
  int prompt_tokens = 0;
  double seconds = 0;
  std::optional<double> limit_seconds;  // Absent where the device's arithmetic rate is not known.
};

struct BenchReport {
  std::string model;
  std::string device;
  double read_bytes_per_second = 0;
  std::vector<DecodeResult> decode;
  std::vector<FirstTokenResult> first_token;
};

// The table is printed a row at a time, as each is measured. Every text ends with a newline.
std::string table_heading(const BenchReport& report);
std::string table_row(const DecodeResult& result);
std::string table_row(const FirstTokenResult& result);
std::string as_json(const BenchReport& report);

}  // namespace headrace
