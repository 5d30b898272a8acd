// Drives a back end with a drafter through chunked prefill and rounds of decoding, and prints what the drafter drew,
// for tests/e2e/test_drafters.py to compare with an oracle.
//
//   draft_probe TARGET DRAFTER cpu|cuda fp32|bf16|fp8 DRAFTS < a line of token ids for each prompt
#include <fmt/ranges.h>

#include <algorithm>
#include <iostream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "core/error.h"
#include "models/load.h"

namespace headrace {
namespace {

constexpr int kChunk = 48;
constexpr int kRounds = 12;  // The first sequence has twice as many, and so ends alone.
constexpr int kLongest = 320;
// So flat that most drafts pass, even a random drafter's: it draws with the target's noise.
constexpr float kTemperature = 8;

struct Sequence {
  Lane lane{};
  std::vector<Token> tokens;
  int prompt_length = 0;
  int position = 0;
  int proposed = 0;
  std::vector<Page> kv_pages, state;
  std::vector<std::string> proposals;  // As JSON, one for each draw so far.
};

std::vector<Sequence> read_prompts() {
  std::vector<Sequence> sequences;
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    Sequence& sequence = sequences.emplace_back();
    sequence.lane = static_cast<Lane>(sequences.size() - 1);
    sequence.tokens.assign(std::istream_iterator<Token>(words), {});
    sequence.prompt_length = static_cast<int>(sequence.tokens.size());
  }
  return sequences;
}

// The sequences take pages in turn, so that none has two in a row.
void seat(Backend& backend, std::vector<Sequence>& sequences) {
  const CacheLayout& layout = backend.capacity().layout;
  int next = 0;
  for (int index = 0; index < layout.pages_for(kLongest); ++index) {
    for (Sequence& sequence : sequences) {
      (index < layout.state_pages ? sequence.state : sequence.kv_pages).push_back(static_cast<Page>(next++));
    }
  }
  for (const Sequence& sequence : sequences) {
    Sampling sampling;
    sampling.distribution.temperature = kTemperature;
    sampling.distribution.seed = index_of(sequence.lane);
    backend.bind(sequence.lane, sampling, sequence.tokens, {});
  }
}

// Every fourth round proposes fewer drafts than it could, and at first none.
Row next_row(const Sequence& sequence, int most_drafts) {
  Row row;
  row.lane = sequence.lane;
  row.position = sequence.position;
  row.kv_pages = sequence.kv_pages;
  row.write_state = sequence.state;
  if (row.position > 0) row.read_state = sequence.state;
  const int left = sequence.prompt_length - row.position;
  row.draws = left <= kChunk;
  if (left > 0) {
    row.tokens = std::span(sequence.tokens).subspan(row.position, std::min(left, kChunk));
  } else {
    row.phase = Phase::kDecode;
    row.drafts = sequence.proposed;
  }
  const auto round = static_cast<int>(sequence.proposals.size());
  if (row.draws) {
    row.proposes = round % 4 == 3 ? round / 4 % most_drafts : most_drafts;
  } else {
    row.following = sequence.tokens[row.position + kChunk];
  }
  return row;
}

// The drawn token comes first.
std::string describe(const TracedDraft& draft) {
  std::vector<Token> tokens = {draft.draw.token};
  std::vector<float> logprobs = {draft.draw.logprob};
  for (const TokenLogprob& entry : std::span(draft.draw.top, draft.draw.top_count)) {
    tokens.push_back(entry.token);
    logprobs.push_back(entry.logprob);
  }
  return fmt::format(R"({{"tokens": {}, "logprobs": {}, "confidence": {}}})", tokens, logprobs, draft.confidence);
}

void file_result(const std::vector<Row>& rows, const StepResult& result, std::vector<Sequence>& sequences) {
  auto run = result.runs.begin();
  auto drawn = result.drawn.begin();
  auto traced = result.traced.begin();
  for (const Row& row : rows) {
    Sequence& sequence = sequences[index_of(row.lane)];
    sequence.position += row.phase == Phase::kDecode ? run->count : row.token_count();
    if (!row.draws) continue;
    for (int index = 0; index < run->count; ++index) sequence.tokens.push_back(drawn++->token);
    sequence.proposed = run->proposal.count;
    invariant(sequence.proposed == row.proposes, "a drafter proposes as many drafts as it is asked for");
    std::vector<std::string> drafts(sequence.proposed);
    for (std::string& draft : drafts) draft = describe(*traced++);
    sequence.proposals.push_back(fmt::format(R"({{"anchor": {}, "accepted_before": {}, "drafts": [{}]}})",
                                             sequence.position, run->count - 1, fmt::join(drafts, ", ")));
    ++run;
  }
}

void run_rounds(Backend& backend, std::vector<Sequence>& sequences, int most_drafts) {
  while (true) {
    std::vector<Row> rows;
    for (const Sequence& sequence : sequences) {
      const int rounds = sequence.lane == Lane{0} ? 2 * kRounds : kRounds;
      if (std::ssize(sequence.proposals) < rounds) rows.push_back(next_row(sequence, most_drafts));
    }
    if (rows.empty()) return;
    std::ranges::stable_partition(rows, [](const Row& row) { return row.phase == Phase::kDecode; });
    backend.launch(rows);
    file_result(rows, backend.collect(), sequences);
  }
}

void probe(const std::vector<std::string>& arguments) {
  if (arguments.size() != 5) throw SetupError("usage: draft_probe TARGET DRAFTER cpu|cuda fp32|bf16|fp8 DRAFTS");
  const std::string& precision = arguments[3];
  const Model model = load_model(
      arguments[0], {.dtype = precision == "fp32" ? DType::kFloat32 : DType::kBFloat16,
                     .quantize_fp8 = precision == "fp8",
                     .drafter = DrafterSource{.folder = arguments[1], .max_drafts = std::stoi(arguments[4])}});
  std::vector<Sequence> sequences = read_prompts();
  BackendOptions options;
  options.max_num_seqs = static_cast<int>(sequences.size());
  options.max_num_batched_tokens = options.max_num_seqs * kChunk;
  options.max_model_len = kLongest;
  options.pages = static_cast<int>(options.max_num_seqs * lay_out_cache(model).pages_for(kLongest));
  options.max_drafts = model.drafter->max_drafts;
  options.trace_drafts = true;
  options.poison = Poison::kNan;
  const auto backend = make_backend(arguments[2] == "cuda" ? Device::kCuda : Device::kCpu, model, options);
  seat(*backend, sequences);
  run_rounds(*backend, sequences, options.max_drafts);

  std::vector<std::string> reports(sequences.size());
  std::ranges::transform(sequences, reports.begin(), [](const Sequence& sequence) {
    return fmt::format(R"({{"tokens": {}, "proposals": [{}]}})", sequence.tokens, fmt::join(sequence.proposals, ",\n"));
  });
  fmt::print("[{}]\n", fmt::join(reports, ",\n"));
}

}  // namespace
}  // namespace headrace

int main(int count, char** words) {
  try {
    headrace::probe({words + 1, words + count});
  } catch (const headrace::SetupError& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
