// What the leader tells the other ranks once they have loaded: the calls of Backend. A message holds one or more.
#pragma once

#include <cstdint>
#include <span>
#include <tuple>
#include <variant>

#include "backend/backend.h"
#include "ranks/wire.h"

namespace headrace::ranks {

struct Bind {
  Lane lane{};
  Sampling sampling;
  std::span<const Token> prompt, output;
};

struct Launch {
  Step step;
  StepSize agreed;
};

struct Constrain {
  std::span<const uint32_t> masks;
};

struct CopyPages {
  std::span<const PageCopy> copies;
};

// A member that gets it answers with its bytes.
struct ReadPage {
  Page page{};
  uint64_t count = 0;
};

struct WritePage {
  Page page{};
  std::span<const std::byte> bytes;
};

// The first member of a group answers with its StepResult.
struct Collect {};

// The leader answers with its HardwareLimits.
struct Measure {};

struct Stop {};

using Command = std::variant<Bind, Launch, Constrain, CopyPages, ReadPage, WritePage, Collect, Measure, Stop>;

template <>
struct Fields<Sampling> {
  static auto of(auto& sampling) {
    auto& [distribution, biased, suppressed, suppressed_until, stop_tokens] = sampling;
    return std::tie(distribution, biased, suppressed, suppressed_until, stop_tokens);
  }
};

template <>
struct Fields<Snapshot> {
  static auto of(auto& snapshot) {
    auto& [position, state] = snapshot;
    return std::tie(position, state);
  }
};

template <>
struct Fields<Row> {
  static auto of(auto& row) {
    auto& [lane, phase, position, tokens, kv_pages, chunk_pages, read_state, write_state, snapshots, draws,
           top_logprobs, constrained, drafts, guess, proposes, min_confidence, following, scored, first_scored,
           top_scored_logprobs] = row;
    return std::tie(lane, phase, position, tokens, kv_pages, chunk_pages, read_state, write_state, snapshots, draws,
                    top_logprobs, constrained, drafts, guess, proposes, min_confidence, following, scored, first_scored,
                    top_scored_logprobs);
  }
};

template <>
struct Fields<StepResult> {
  static auto of(auto& result) {
    auto& [runs, drawn, traced, scored, distinct_experts, traffic] = result;
    return std::tie(runs, drawn, traced, scored, distinct_experts, traffic);
  }
};

template <>
struct Fields<Bind> {
  static auto of(auto& bind) { return std::tie(bind.lane, bind.sampling, bind.prompt, bind.output); }
};

template <>
struct Fields<Launch> {
  static auto of(auto& launch) { return std::tie(launch.step, launch.agreed); }
};

template <>
struct Fields<Constrain> {
  static auto of(auto& constrain) { return std::tie(constrain.masks); }
};

template <>
struct Fields<CopyPages> {
  static auto of(auto& copy) { return std::tie(copy.copies); }
};

template <>
struct Fields<WritePage> {
  static auto of(auto& write) { return std::tie(write.page, write.bytes); }
};

}  // namespace headrace::ranks
