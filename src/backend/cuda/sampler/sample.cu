// One cluster takes each row of logits. Nothing is sorted: every question is a few reductions over shared memory.
#include <cfloat>

#include "backend/cuda/sampler/logit_row.cuh"
#include "backend/cuda/sampler/sample.h"

namespace headrace::cuda {
namespace {

// A token in the order of falling value and then rising id. The default is below every token.
struct Candidate {
  uint64_t key = 0;

  Candidate() = default;
  // Adding zero turns -0 into the +0 that it equals.
  __device__ Candidate(Token token, float value) : key(uint64_t{ordered_key(value + 0.0F)} << 32 | ~uint32_t(token)) {}

  __device__ Token token() const { return static_cast<Token>(~key); }
  __device__ float value() const { return from_ordered_key(key >> 32); }
};

__device__ Candidate join(Candidate a, Candidate b) { return a.key > b.key ? a : b; }

struct Survey {
  Candidate best;
  int non_finite = 0;
};

__device__ Survey join(Survey a, Survey b) { return {join(a.best, b.best), a.non_finite + b.non_finite}; }

// The logits on either side of a pivot.
struct Partition {
  float weight_above = 0;  // Of those at the pivot or above it.
  float lowest_above = FLT_MAX;
  float highest_below = -FLT_MAX;
};

__device__ Partition join(Partition a, Partition b) {
  return {a.weight_above + b.weight_above, fminf(a.lowest_above, b.lowest_above),
          fmaxf(a.highest_below, b.highest_below)};
}

template <typename Weigh>
__device__ Partition partition(LogitRow& row, float pivot, const Weigh& weigh) {
  return row.reduce([&](Token /*token*/, float logit) {
    return logit >= pivot ? Partition{.weight_above = weigh(logit), .lowest_above = logit}
                          : Partition{.highest_below = logit};
  });
}

// The highest logit in [low, high] such that it and those above weigh at least `target`; `low` if there is none.
// Each bound moves to a logit that exists, so the search ends long before the floats between them run out.
template <typename Weigh>
__device__ float find_cutoff(LogitRow& row, float low, float high, float target, const Weigh& weigh) {
  while (low < high) {
    const float middle = low / 2 + high / 2;
    const Partition parts = partition(row, middle > low ? middle : high, weigh);
    if (parts.weight_above >= target) {
      low = parts.lowest_above;
    } else {
      high = parts.highest_below;
    }
  }
  return low;
}

__device__ Candidate find_best(LogitRow& row) {
  return row.reduce([](Token token, float logit) { return Candidate(token, logit); });
}

// Applies the bias, suppression and penalties. Returns whether there were any.
__device__ bool adjust(LogitRow& row, const Lanes& lanes, const SampleTask& task) {
  const LaneSettings& settings = lanes.settings[index_of(task.lane)];
  const int suppressed = task.position < settings.suppressed_until ? settings.suppressed_count : 0;
  const Penalties penalties = settings.distribution.penalties;
  if (settings.biased_count == 0 && suppressed == 0 && !penalties.any()) return false;

  row.add_biases(settings.biased_count, [&](int i) { return settings.biased[i]; });
  row.add_biases(suppressed, [&](int i) { return BiasedToken{settings.suppressed[i], -INFINITY}; });
  if (penalties.any()) {
    const uint32_t* occurrences = lanes.occurrences_of(task.lane);
    row.transform([&](Token token, float logit) {
      const uint32_t seen = occurrences[token];
      return penalties.apply(logit, (seen & Lanes::kInPrompt) != 0, seen & ~Lanes::kInPrompt);
    });
  }
  return true;
}

__device__ Token draw(LogitRow& row, const Distribution& distribution, int position, Candidate best) {
  if (distribution.temperature == 0) return best.token();

  // From here on the best logit is 0, and a token's mass is the exponential of its logit.
  row.transform([&](Token /*token*/, float logit) { return (logit - best.value()) / distribution.temperature; });
  const auto one = [](float /*logit*/) { return 1.0F; };
  const auto mass = [](float logit) { return __expf(logit); };

  float cutoff = distribution.min_p > 0 ? logf(distribution.min_p) : -FLT_MAX;
  if (distribution.top_k > 0) {
    cutoff = find_cutoff(row, fmaxf(cutoff, partition(row, cutoff, one).lowest_above), 0, distribution.top_k, one);
  }
  if (distribution.top_p < 1) {
    const Partition kept = partition(row, cutoff, mass);
    cutoff = find_cutoff(row, kept.lowest_above, 0, distribution.top_p * kept.weight_above, mass);
  }

  const uint64_t noise = noise_stream(distribution.seed, position);
  const Candidate winner = row.reduce([&](Token token, float logit) {
    return logit >= cutoff ? Candidate(token, logit + gumbel_noise(noise, token)) : Candidate();
  });
  return winner.key != 0 ? winner.token() : best.token();
}

// `row` holds the raw logits, of which `best` is the best. Only one thread has a `result`.
__device__ void score(LogitRow& row, Candidate best, float logit, int top_count, ScoredToken* result) {
  const float largest = best.value();
  const float log_total =
      logf(partition(row, -FLT_MAX, [&](float other) { return __expf(other - largest); }).weight_above);
  const float larger = partition(row, logit, [&](float other) { return other > logit ? 1.0F : 0.0F; }).weight_above;
  if (result != nullptr) {
    result->logprob = logit - largest - log_total;
    result->rank = 1 + static_cast<int>(larger);
    result->top_count = top_count;
  }
  for (int i = 0; i < top_count; ++i) {
    if (i > 0) {
      best = row.reduce([&](Token token, float other) {
        const Candidate candidate(token, other);
        return candidate.key < best.key ? candidate : Candidate();
      });
    }
    if (result != nullptr) result->top[i] = {best.token(), best.value() - largest - log_total};
  }
}

// Grid: (LogitRow::kBlocks, tasks).
__global__ void __launch_bounds__(LogitRow::kThreads, 2) sample_kernel(SampleArgs args) {
  extern __shared__ __align__(16) float slice[];
  let_next_kernel_start();
  if (blockIdx.y >= *args.count.live) return wait_for_earlier_kernels();

  const SampleTask task = args.tasks[blockIdx.y];
  const bool reports = blockIdx.x == 0 && threadIdx.x == 0;
  ScoredToken* result = reports ? *args.results + args.first_result + blockIdx.y : nullptr;
  const Distribution distribution = task.draws ? args.lanes.settings[index_of(task.lane)].distribution : Distribution{};
  cooperative_groups::this_cluster().sync();  // A block's shared memory exists only once it has started.
  wait_for_earlier_kernels();

  const float* logits = args.logits[blockIdx.y];
  LogitRow row(slice, args.lanes.vocabulary);
  row.load(logits);
  const Survey survey = row.reduce([](Token token, float logit) { return Survey{{token, logit}, !isfinite(logit)}; });
  const bool is_finite = survey.non_finite == 0;

  Token token = task.draws ? survey.best.token() : task.given;
  if (task.draws && is_finite) {
    token = draw(row, distribution, task.position, adjust(row, args.lanes, task) ? find_best(row) : survey.best);
  }
  if (reports) {
    result->token = token;
    result->finite = is_finite;
    if (task.draws) args.lanes.last_tokens[index_of(task.lane)] = token;
    if (task.draws && distribution.penalties.any()) ++args.lanes.occurrences_of(task.lane)[token];
  }
  if (task.scores && is_finite) {
    if (task.draws) row.load(logits);
    score(row, survey.best, logits[token], task.top_count, result);
  }
}

}  // namespace

void sample(const SampleArgs& args, cudaStream_t stream) {
  launch(sample_kernel,
         {dim3(LogitRow::kBlocks, args.count.padded), dim3(LogitRow::kThreads),
          LogitRow::slice_size(args.lanes.vocabulary) * sizeof(float), LogitRow::kBlocks},
         stream, args);
}

}  // namespace headrace::cuda
