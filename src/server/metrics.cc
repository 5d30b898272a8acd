#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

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

double seconds(std::chrono::steady_clock::duration time) { return std::chrono::duration<double>(time).count(); }

void raise_to(Counter& counter, int64_t total) { counter.Increment(static_cast<double>(total) - counter.Value()); }

}  // namespace

struct Metrics::Series {
  Series(const std::string& model_name, Capacity device_capacity, int max_drafts)
      : labels{{"model_name", model_name}, {"engine", "0"}}, capacity(std::move(device_capacity)) {
    gauge("cache_config_info", "The size of the cache.",
          {{"block_size", std::to_string(capacity.layout.page_tokens)},
           {"num_gpu_blocks", std::to_string(capacity.pages)}})
        .Set(1);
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
  Gauge& cache_usage = gauge("kv_cache_usage_perc", "The share of cache pages in use, from 0 to 1.");
  Counter& preemptions = counter("num_preemptions_total", "Requests put back in the queue for lack of cache.");
  Counter& prompt_tokens = counter("prompt_tokens_total", "Prompt tokens processed.");
  Counter& generation_tokens = counter("generation_tokens_total", "Tokens generated for clients.");
  Counter& draft_rounds = counter("spec_decode_num_drafts_total", "Rounds in which a request had drafts verified.");
  Counter& drafts = counter("spec_decode_num_draft_tokens_total", "Drafts verified.");
  Counter& accepted = counter("spec_decode_num_accepted_tokens_total", "Drafts accepted.");
  std::vector<Counter*> accepted_at;
  Counter& stopped = finished("stop");
  Counter& reached_length = finished("length");
  Counter& aborted = finished("abort");
  Histogram& first_token =
      histogram("time_to_first_token_seconds", "From arrival to the first token.", first_token_buckets());
  Histogram& between_tokens = histogram("inter_token_latency_seconds", "From one token to the next.", token_buckets());
  Histogram& per_token =
      histogram("request_time_per_output_token_seconds", "A request's mean time between tokens.", token_buckets());
  Histogram& decoding =
      histogram("request_decode_time_seconds", "From the first token to the last.", request_buckets());
  Histogram& latency = histogram("e2e_request_latency_seconds", "From arrival to the last token.", request_buckets());
  Histogram& prompt_length =
      histogram("request_prompt_tokens", "A request's prompt tokens.", length_buckets(capacity.max_model_len));
  Histogram& reply_length =
      histogram("request_generation_tokens", "A request's generated tokens.", length_buckets(capacity.max_model_len));
};

Metrics::Metrics(const std::string& model_name, const Capacity& capacity, int max_drafts)
    : series_(std::make_unique<Series>(model_name, capacity, max_drafts)) {}

Metrics::~Metrics() = default;

void Metrics::count(const ChoiceOutput& output, size_t prompt_tokens, Times& times) {
  const auto now = std::chrono::steady_clock::now();
  if (output.first) {
    times.first_token = now;
    series_->first_token.Observe(seconds(now - times.arrival));
    series_->prompt_tokens.Increment(static_cast<double>(prompt_tokens));
  } else {
    series_->between_tokens.Observe(seconds(now - times.last_token));
  }
  times.last_token = now;
  series_->generation_tokens.Increment(static_cast<double>(output.tokens.size()));
  if (!output.finish) return;

  const auto tokens = static_cast<double>(output.tokens_so_far);
  const double decoding = seconds(now - times.first_token);
  (output.finish->stopped ? series_->stopped : series_->reached_length).Increment();
  series_->latency.Observe(seconds(now - times.arrival));
  series_->decoding.Observe(decoding);
  if (tokens > 1) series_->per_token.Observe(decoding / (tokens - 1));
  series_->prompt_length.Observe(static_cast<double>(prompt_tokens));
  series_->reply_length.Observe(tokens);
}

void Metrics::count_abort() { series_->aborted.Increment(); }

std::string Metrics::scrape(const EngineStats& stats) {
  series_->running.Set(stats.running);
  series_->waiting.Set(stats.waiting);
  series_->cache_usage.Set(static_cast<double>(stats.pages_in_use) / series_->capacity.pages);
  raise_to(series_->preemptions, stats.preemptions);
  raise_to(series_->draft_rounds, stats.drafts.rounds);
  raise_to(series_->drafts, stats.drafts.verified);
  raise_to(series_->accepted, stats.drafts.accepted);
  for (size_t place = 0; place < series_->accepted_at.size(); ++place) {
    raise_to(*series_->accepted_at[place], stats.drafts.accepted_at[place]);
  }
  return prometheus::TextSerializer().Serialize(series_->registry.Collect());
}

}  // namespace headrace
