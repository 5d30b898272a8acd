#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/metric_family.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

namespace headrace {
namespace {

using prometheus::Counter;
using prometheus::Gauge;
using prometheus::Histogram;
using prometheus::Labels;
using Buckets = Histogram::BucketBoundaries;

Buckets first_token_buckets() {
  return {0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75,
          1,     2.5,   5,    7.5,  10,   20,   40,   80,  160,  640, 2560};
}

// vLLM's start at 10 ms, which is several of our steps.
Buckets token_buckets() {
  return {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3,
          0.4,   0.5,    0.75,  1,    2.5,   5,    7.5,   10,  20,   40,  80};
}

Buckets request_buckets() {
  return {0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680};
}

// 1, 2, 5, 10, 20, 50 and so on.
Buckets length_buckets(int longest) {
  Buckets buckets;
  for (int64_t scale = 1; scale <= longest; scale *= 10) {
    for (const int64_t length : {scale, 2 * scale, 5 * scale}) {
      if (length <= longest) buckets.push_back(static_cast<double>(length));
    }
  }
  return buckets;
}

Buckets step_buckets() {
  Buckets buckets;
  for (int size = 0; size + 1 < StepSizes::kClasses; ++size) buckets.push_back(1 << size);
  return buckets;
}

double seconds(std::chrono::steady_clock::duration time) { return std::chrono::duration<double>(time).count(); }

void raise_to(Counter& counter, int64_t total) { counter.Increment(static_cast<double>(total) - counter.Value()); }

void raise_to(Histogram& histogram, const StepSizes& sizes) {
  histogram.Reset();
  histogram.ObserveMultiple({sizes.counts.begin(), sizes.counts.end()}, static_cast<double>(sizes.tokens));
}

// Dashboards and routers still read these series under their earlier names.
constexpr std::pair<std::string_view, std::string_view> kEarlierNames[] = {
    {"vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"},
    {"vllm:prefix_cache_queries_total", "vllm:gpu_prefix_cache_queries_total"},
    {"vllm:prefix_cache_hits_total", "vllm:gpu_prefix_cache_hits_total"},
    {"vllm:inter_token_latency_seconds", "vllm:time_per_output_token_seconds"},
};

std::vector<prometheus::MetricFamily> with_earlier_names(std::vector<prometheus::MetricFamily> families) {
  for (const auto& [name, earlier] : kEarlierNames) {
    prometheus::MetricFamily copy = *std::ranges::find(families, name, &prometheus::MetricFamily::name);
    copy.name = earlier;
    families.push_back(std::move(copy));
  }
  return families;
}

Capacity of_all(Capacity capacity, int groups) {
  capacity.pages *= groups;
  capacity.spill_pages *= groups;
  return capacity;
}

}  // namespace

struct Metrics::Series {
  Series(const std::string& model_name, Capacity device_capacity, int max_drafts)
      : labels{{"model_name", model_name}, {"engine", "0"}}, capacity(std::move(device_capacity)) {
    gauge("cache_config_info", "The size of the cache.",
          {{"block_size", std::to_string(capacity.layout.page_tokens)},
           {"num_gpu_blocks", std::to_string(capacity.pages)},
           {"num_cpu_blocks", std::to_string(capacity.spill_pages)}})
        .Set(1);
    gauge("num_requests_swapped", "Always 0: a preempted request waits.");
    for (int place = 0; place < max_drafts; ++place) {
      accepted_at.push_back(&counter("spec_decode_num_accepted_tokens_per_pos_total",
                                     "Drafts accepted, by their place in a round.",
                                     {{"position", std::to_string(place)}}));
    }
  }

  Gauge& gauge(const std::string& name, const std::string& help, const Labels& more = {}) {
    return prometheus::BuildGauge().Name("vllm:" + name).Help(help).Labels(labels).Register(registry).Add(more);
  }

  Counter& counter(const std::string& name, const std::string& help, const Labels& more = {}) {
    return prometheus::BuildCounter().Name("vllm:" + name).Help(help).Labels(labels).Register(registry).Add(more);
  }

  Histogram& histogram(const std::string& name, const std::string& help, const Buckets& buckets) {
    return prometheus::BuildHistogram()
        .Name("vllm:" + name)
        .Help(help)
        .Labels(labels)
        .Register(registry)
        .Add({}, buckets);
  }

  Counter& finished(const std::string& reason) {
    return counter("request_success_total", "Requests that ended, by reason.", {{"finished_reason", reason}});
  }

  prometheus::Registry registry;
  Labels labels;
  Capacity capacity;

  Gauge& running = gauge("num_requests_running", "Requests in the batch.");
  Gauge& waiting = gauge("num_requests_waiting", "Requests that wait for a place in the batch.");
  Gauge& cache_usage = gauge("kv_cache_usage_perc", "The share of cache pages that requests hold, from 0 to 1.");
  Gauge& cached_pages = gauge("prefix_cache_pages", "Pages that only the prefix cache holds.");
  Gauge& spilled_pages = gauge("prefix_cache_spilled_pages", "Pages of the prefix cache in host memory.");
  Counter& preemptions = counter("num_preemptions_total", "Requests put back in the queue to make room for others.");
  Counter& prompt_tokens = counter("prompt_tokens_total", "Prompt tokens processed.");
  Counter& cached_tokens = counter("prompt_tokens_cached_total", "Prompt tokens that were cached or imported.");
  Counter& cache_queries = counter("prefix_cache_queries_total", "Tokens looked up in the prefix cache.");
  Counter& cache_hits = counter("prefix_cache_hits_total", "Tokens found in the prefix cache.");
  Counter& asked_tokens = counter("external_prefix_cache_queries_total", "Tokens asked of prefill servers.");
  Counter& imported_tokens = counter("external_prefix_cache_hits_total", "Prompt tokens that came from them.");
  Counter& received_bytes = counter("kv_transfer_bytes_total", "Bytes of caches that came from them.");
  Counter& failed_imports =
      counter("nixl_num_failed_transfers_total", "Prompts computed again after a failed transfer.");
  Gauge& leases = gauge("kv_transfer_leases", "Requests whose caches are kept for a decode server.");
  Counter& expired_leases = counter("nixl_num_kv_expired_reqs_total", "Requests whose lease ran out.");
  Counter& generation_tokens = counter("generation_tokens_total", "Tokens generated for clients.");
  Counter& draft_rounds = counter("spec_decode_num_drafts_total", "Rounds in which a request had drafts verified.");
  Counter& drafts = counter("spec_decode_num_draft_tokens_total", "Drafts verified.");
  Counter& accepted = counter("spec_decode_num_accepted_tokens_total", "Drafts accepted.");
  std::vector<Counter*> accepted_at;
  Counter& stopped = finished("stop");
  Counter& reached_length = finished("length");
  Counter& aborted = finished("abort");
  Counter& failed = finished("error");
  Histogram& first_token =
      histogram("time_to_first_token_seconds", "From arrival to the first token.", first_token_buckets());
  Histogram& between_tokens = histogram("inter_token_latency_seconds", "From one token to the next.", token_buckets());
  Histogram& per_token =
      histogram("request_time_per_output_token_seconds", "A request's mean time between tokens.", token_buckets());
  Histogram& queueing = histogram("request_queue_time_seconds", "From arrival to the first step.", request_buckets());
  Histogram& prefill =
      histogram("request_prefill_time_seconds", "From the first step to the first token.", request_buckets());
  Histogram& inference =
      histogram("request_inference_time_seconds", "From the first step to the last token.", request_buckets());
  Histogram& decoding =
      histogram("request_decode_time_seconds", "From the first token to the last.", request_buckets());
  Histogram& latency = histogram("e2e_request_latency_seconds", "From arrival to the last token.", request_buckets());
  Histogram& prompt_length =
      histogram("request_prompt_tokens", "A request's prompt tokens.", length_buckets(capacity.max_model_len));
  Histogram& reply_length =
      histogram("request_generation_tokens", "A request's generated tokens.", length_buckets(capacity.max_model_len));
  Histogram& max_tokens =
      histogram("request_params_max_tokens", "A request's max_tokens.", length_buckets(capacity.max_model_len));
  Histogram& longest_choice =
      histogram("request_max_num_generation_tokens", "The tokens of a request's longest choice.",
                length_buckets(capacity.max_model_len));
  Histogram& choices = histogram("request_params_n", "A request's n.", length_buckets(20));
  Histogram& step_tokens = histogram("iteration_tokens_total", "The tokens of a step.", step_buckets());
};

Metrics::Metrics(const std::string& model_name, const Capacity& capacity, int groups, int max_drafts)
    : series_(std::make_unique<Series>(model_name, of_all(capacity, groups), max_drafts)) {}

Metrics::~Metrics() = default;

void Metrics::count(const ChoiceOutput& output, Record& record) {
  const auto now = std::chrono::steady_clock::now();
  if (output.first) {
    record.first_token = now;
    series_->first_token.Observe(seconds(now - record.arrival));
  } else {
    series_->between_tokens.Observe(seconds(now - record.last_token));
  }
  record.last_token = now;
  series_->generation_tokens.Increment(static_cast<double>(output.tokens.size()));
  if (!output.finish) return;

  const auto tokens = static_cast<double>(output.tokens_so_far);
  const double decoding = seconds(now - record.first_token);
  (output.finish->stopped ? series_->stopped : series_->reached_length).Increment();
  series_->latency.Observe(seconds(now - record.arrival));
  series_->queueing.Observe(seconds(record.admission - record.arrival));
  series_->inference.Observe(seconds(now - record.admission));
  series_->prefill.Observe(seconds(record.first_token - record.admission));
  series_->decoding.Observe(decoding);
  if (tokens > 1) series_->per_token.Observe(decoding / (tokens - 1));
  series_->prompt_length.Observe(static_cast<double>(record.prompt_tokens));
  series_->reply_length.Observe(tokens);
  series_->max_tokens.Observe(record.max_tokens);
}

void Metrics::count_unfinished(bool failed) { (failed ? series_->failed : series_->aborted).Increment(); }

void Metrics::count_request(size_t choices_per_prompt, int64_t longest_choice) {
  series_->choices.Observe(static_cast<double>(choices_per_prompt));
  series_->longest_choice.Observe(static_cast<double>(longest_choice));
}

std::string Metrics::scrape(const EngineStats& stats, const transfer::Stats& transfers) {
  series_->running.Set(stats.running);
  series_->waiting.Set(stats.waiting);
  series_->cache_usage.Set(static_cast<double>(stats.pages_in_use) / series_->capacity.pages);
  series_->cached_pages.Set(stats.cached_pages);
  series_->spilled_pages.Set(stats.spilled_pages);
  raise_to(series_->preemptions, stats.preemptions);
  raise_to(series_->prompt_tokens, stats.prompt_tokens);
  raise_to(series_->cached_tokens, stats.cache_hits + stats.imported_tokens);
  raise_to(series_->cache_queries, stats.cache_queries);
  raise_to(series_->cache_hits, stats.cache_hits);
  raise_to(series_->asked_tokens, transfers.asked_tokens);
  raise_to(series_->imported_tokens, stats.imported_tokens);
  raise_to(series_->received_bytes, transfers.received_bytes);
  raise_to(series_->failed_imports, transfers.failed_imports);
  series_->leases.Set(static_cast<double>(transfers.leases));
  raise_to(series_->expired_leases, transfers.expired_leases);
  raise_to(series_->step_tokens, stats.step_sizes);
  raise_to(series_->draft_rounds, stats.drafts.rounds);
  raise_to(series_->drafts, stats.drafts.verified);
  raise_to(series_->accepted, stats.drafts.accepted);
  for (size_t place = 0; place < series_->accepted_at.size(); ++place) {
    raise_to(*series_->accepted_at[place], stats.drafts.accepted_at[place]);
  }
  return prometheus::TextSerializer().Serialize(with_earlier_names(series_->registry.Collect()));
}

}  // namespace headrace
