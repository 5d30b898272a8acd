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

__device__ Token token_of(const SampleArgs& args, int index) {
  return args.head_tokens == nullptr ? index : args.head_tokens[index];
}

__device__ void penalize(LogitRow& row, const SampleArgs& args, const SampleTask& task, Penalties penalties) {
  const uint32_t* occurrences = args.lanes.occurrences_of(task.lane);
  Token drafts[kMaxDrafts];
#pragma unroll
  for (int i = 0; i < kMaxDrafts; ++i) drafts[i] = i < task.earlier_drafts ? args.inputs[task.source - i] : 0;
  row.transform([&](Token token, float logit) {
    const uint32_t seen = occurrences[token];
    uint32_t times = seen & ~Lanes::kInPrompt;
#pragma unroll
    for (int i = 0; i < kMaxDrafts; ++i) times += i < task.earlier_drafts && drafts[i] == token;
    return penalties.apply(logit, (seen & Lanes::kInPrompt) != 0, times);
  });
}

// Applies the bias, the mask, suppression and penalties to the raw `logits`, which `row` holds. Returns the new best.
__device__ Candidate adjust(LogitRow& row, const float* logits, const SampleArgs& args, const SampleTask& task,
                            Candidate best) {
  const DeviceLane& lane = args.lanes[task.lane];
  const Penalties penalties = lane.distribution.penalties;
  int suppressed = task.position < lane.suppressed_until ? lane.suppressed_count : 0;
  if (lane.biased_count == 0 && suppressed == 0 && !penalties.any() && task.mask == nullptr) return best;

  for (;; suppressed = 0) {
    row.add_biases(lane.biased_count, [&](int i) { return lane.biased[i]; });
    row.add_biases(suppressed, [&](int i) { return BiasedToken{lane.suppressed[i], -INFINITY}; });
    if (task.mask != nullptr) row.apply_mask(task.mask);
    if (penalties.any()) penalize(row, args, task, penalties);
    best = find_best(row);
    if (best.value() > -INFINITY || suppressed == 0) return best;
    row.load(logits);  // The mask allows only suppressed tokens.
  }
}

// Returns the number of a logit. After a forbidden draft, a mask may have left none.
__device__ int draw(LogitRow& row, const SampleArgs& args, const Distribution& distribution, int position,
                    Candidate best) {
  if (distribution.temperature == 0 || best.value() == -INFINITY) return best.token();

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
  const float score_to_beat = gumbel_noise(noise, token_of(args, best.token()));
  const Candidate winner = row.reduce([&](int index, float logit) {
    if (logit < cutoff) return Candidate();
    const Token token = token_of(args, index);
    if (logit + noise_ceiling(noise, token) < score_to_beat) return Candidate();
    return Candidate(index, logit + gumbel_noise(noise, token));
  });
  return winner.key != 0 ? winner.token() : best.token();
}

// `row` holds the raw logits, of which `best` is the best. Only one thread has a `result`.
__device__ void score(LogitRow& row, const SampleArgs& args, Candidate best, float logit, int top_count,
                      ScoredToken* result) {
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
    if (result != nullptr) result->top[i] = {token_of(args, best.token()), best.value() - largest - log_total};
  }
}

// Grid: (LogitRow::kBlocks, tasks).
__global__ void __launch_bounds__(LogitRow::kThreads, 2) sample_kernel(const __grid_constant__ SampleArgs args) {
  static_assert(kMaxStopTokens <= LogitRow::kThreads);
  using Kind = SampleTask::Kind;
  extern __shared__ __align__(16) float slice[];
  let_next_kernel_start();
  const SampleTask task = blockIdx.y < *args.count.live ? args.tasks[blockIdx.y] : SampleTask{};
  if (task.kind == Kind::kIdle) return wait_for_earlier_kernels();

  const bool draws = task.kind != Kind::kScore;
  const DeviceLane& lane = args.lanes[task.lane];
  const Distribution distribution = draws ? lane.distribution : Distribution{};
  const bool has_stop_token = task.kind == Kind::kDraw && threadIdx.x < lane.stop_count;
  const Token stop_token = has_stop_token ? lane.stop_tokens[threadIdx.x] : 0;
  cooperative_groups::this_cluster().sync();  // A block's shared memory exists only once it has started.
  wait_for_earlier_kernels();

  const float* logits = args.logits[blockIdx.y];
  LogitRow row(slice, args.vocabulary);
  row.load(logits);
  const Survey survey = row.reduce([](Token token, float logit) { return Survey{{token, logit}, !isfinite(logit)}; });
  const bool is_finite = survey.non_finite == 0;

  int index = draws ? survey.best.token() : task.given;
  if (draws && is_finite) {
    const Candidate best = task.kind == Kind::kDraw ? adjust(row, logits, args, task, survey.best) : survey.best;
    index = draw(row, args, distribution, task.position, best);
  }
  const Token token = token_of(args, index);
  const bool stops = __syncthreads_or(!is_finite || (has_stop_token && token == stop_token));

  const bool reports = blockIdx.x == 0 && threadIdx.x == 0;
  ScoredToken* result = reports ? task.result : nullptr;
  if (reports && draws) args.drawn[task.source] = token;
  if (reports && task.kind == Kind::kDraw) args.stops[task.source] = stops;
  if (result != nullptr) {
    result->token = token;
    result->finite = is_finite;
  }
  if (task.scores && is_finite) {
    if (draws) row.load(logits);
    score(row, args, survey.best, logits[index], min(task.top_count, args.vocabulary), result);
  }
}

}  // namespace

void sample(const SampleArgs& args, cudaStream_t stream) {
  launch(sample_kernel,
         {dim3(LogitRow::kBlocks, args.count.padded), dim3(LogitRow::kThreads),
          LogitRow::slice_size(args.vocabulary) * sizeof(float), LogitRow::kBlocks},
         stream, args);
}

}  // namespace headrace::cuda
