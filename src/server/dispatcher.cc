#include "server/dispatcher.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "server/api_error.h"
#include "server/choice.h"

namespace headrace {
namespace {

// Output with more tokens than this is written on a worker, so that other streams keep their pace.
constexpr size_t kMostTokensInline = 64;

constexpr size_t kBytesPerChoice = 4 << 10;  // Its bookkeeping, stop tokens and stop strings' state, at their largest.
constexpr size_t kBytesPerConstraint = 64 << 10;  // Two masks of the largest vocabulary.

ApiError over_budget_error() { return {503, kOverBudgetMessage}; }

ApiError queue_full_error(size_t open) {
  return {429, fmt::format("the queue is full, with {} requests running or waiting; try again later", open)};
}

size_t bytes_of(const auto& values) { return std::span(values).size_bytes(); }

size_t bytes_to_keep(const ChoiceOutput& output) {
  return bytes_of(output.prompt_scores) + output.text.bytes() + bytes_of(output.tokens) + bytes_of(output.scores);
}

void begin_stream(const Job& job, const Exchange& exchange) {
  std::string events;
  job.writer->write_start({.prompt_tokens = std::ssize(job.request->prompts.front().tokens)}, events);
  exchange.begin_stream(job.writer->heartbeat());
  exchange.stream(events);
}

// Output that is ready to be written, and all that writing it needs.
struct Draft {
  std::shared_ptr<ReplyWriter> writer;
  bool stream = false;
  std::vector<ChoiceOutput> outputs;
  std::optional<Usage> usage;  // Set if this ends the reply.

  std::string write() const {
    std::string text;
    if (!stream) {
      writer->write_whole(outputs, *usage, text);
      return text;
    }
    for (const ChoiceOutput& output : outputs) writer->write_chunk(output, text);
    if (usage) writer->write_end(*usage, text);
    return text;
  }
};

}  // namespace

size_t bytes_to_run(const Job& job) {
  const StopStrings* stop = job.request->text.stop.get();
  size_t bytes = stop != nullptr ? stop->bytes() : 0;
  for (const Prompt& prompt : job.request->prompts)
    bytes += bytes_of(prompt.tokens) + (prompt.text ? prompt.text->size() : 0);
  for (const Generation& generation : job.generations) {
    bytes += kBytesPerChoice + bytes_of(generation.prompt) + bytes_of(generation.sampling.biased);
    if (generation.constraint) bytes += kBytesPerConstraint;
  }
  return bytes;
}

class Dispatcher::Reply : public std::enable_shared_from_this<Reply> {
 public:
  Reply(Dispatcher& dispatcher, Job job, MemoryBudget::Share job_share, Exchange exchange)
      : dispatcher_(dispatcher),
        id_(std::move(job.id)),
        arrival_(job.arrival),
        request_(std::move(job.request)),
        writer_(std::move(job.writer)),
        exchange_(std::move(exchange)),
        job_share_(std::move(job_share)),
        output_share_(dispatcher.http_.budget()),
        unfinished_(job.generations.size()) {
    dispatcher_.replies_.insert(this);
    for (const Prompt& prompt : request_->prompts) usage_.prompt_tokens += std::ssize(prompt.tokens);
    if (!request_->stream) unsent_.resize(unfinished_);
    for (size_t index = 0; index < job.generations.size(); ++index) {
      const Metrics::Record record{.arrival = arrival_,
                                   .prompt_tokens = request_->prompt_of(index).tokens.size(),
                                   .max_tokens = job.generations[index].max_tokens};
      const SequenceId id = dispatcher_.engine_.submit(std::move(job.generations[index]));
      dispatcher_.recipients_.emplace(id, Recipient{this, index});
      sequences_.push_back({.id = id, .choice = Choice(*request_, index, dispatcher_.tokenizer_), .record = record});
    }
  }

  Reply(const Reply&) = delete;
  Reply& operator=(const Reply&) = delete;

  ~Reply() {
    for (const Sequence& sequence : sequences_) {
      if (dispatcher_.recipients_.erase(sequence.id) == 0) continue;
      dispatcher_.engine_.cancel(sequence.id);
      dispatcher_.metrics_.count_unfinished(failed_);
    }
    if (unfinished_ == 0) dispatcher_.metrics_.count_request(request_->choices_per_prompt, longest_choice_);
    if (dispatcher_.options_.logs_requests) log();
    dispatcher_.replies_.erase(this);
  }

  void advance(size_t index, Progress progress) {
    if (progress.finish == FinishReason::kFailed) return fail({500, "the engine has failed"});
    if (progress.finish == FinishReason::kConstraintFailed) {
      return fail({400, "the output's grammar came to a dead end, or is too slow to follow", request_->grammar_field});
    }
    if (progress.finish == FinishReason::kNonFinite) {
      spdlog::warn("Request {:?} failed because the model's values overflowed", id_);
      return fail({500, "the model's values overflowed for this request"});
    }
    Sequence& sequence = sequences_[index];
    const bool engine_is_done = progress.finish.has_value();
    sequence.record.admission = progress.admission;
    ChoiceOutput output = sequence.choice.advance(std::move(progress));
    const size_t prompt_tokens = request_->prompt_of(index).tokens.size();
    dispatcher_.metrics_.count(output, sequence.record);
    longest_choice_ = std::max(longest_choice_, output.tokens_so_far);
    usage_.completion_tokens += std::ssize(output.tokens);
    if (output.first && index % request_->choices_per_prompt == 0) usage_.cached_tokens += output.cached_tokens;
    if (output.finish) {
      dispatcher_.recipients_.erase(sequence.id);
      if (!engine_is_done) dispatcher_.engine_.cancel(sequence.id);
      --unfinished_;
    }

    const size_t bytes = bytes_to_keep(output);
    if (!output_share_.grow(bytes)) return fail(over_budget_error());
    unsent_bytes_ += bytes;
    const bool shows_prompt =
        output.first && (request_->echo || request_->return_token_ids || request_->prompt_logprobs);
    unsent_tokens_ += output.tokens.size() + (shows_prompt ? prompt_tokens : 0);
    if (request_->stream) {
      unsent_.push_back(std::move(output));
    } else {
      unsent_[index].append(std::move(output));
    }
    flush();
  }

  void fail(const ApiError& error) {
    failed_ = true;
    if (!request_->stream) return exchange_.respond(error.response(writer_->dialect()));
    std::string events;
    writer_->write_failure(error, events);
    exchange_.stream(events);
    exchange_.end_stream();
  }

 private:
  struct Sequence {
    SequenceId id;
    Choice choice;
    Metrics::Record record;
  };

  void log() const {
    const char* ending = unfinished_ == 0 ? "finished" : "was left by its client";
    spdlog::info("Request {:?} {} after {:.3f} s: {} prompt tokens, {} cached, {} generated", id_,
                 failed_ ? "failed" : ending,
                 std::chrono::duration<double>(std::chrono::steady_clock::now() - arrival_).count(),
                 usage_.prompt_tokens, usage_.cached_tokens, usage_.completion_tokens);
  }

  void flush() {
    const bool ends = unfinished_ == 0;
    if (worker_is_writing_ || unsent_.empty() || !(request_->stream || ends)) return;
    Draft draft{.writer = writer_,
                .stream = request_->stream,
                .outputs = std::exchange(unsent_, {}),
                .usage = ends ? std::optional(usage_) : std::nullopt};
    drafted_bytes_ = std::exchange(unsent_bytes_, 0);
    if (std::exchange(unsent_tokens_, 0) <= kMostTokensInline) return send(draft.write(), ends);

    worker_is_writing_ = true;
    dispatcher_.writers_.post([&http = dispatcher_.http_, weak = weak_from_this(), draft = std::move(draft), ends] {
      if (weak.expired()) return;
      http.post([weak, text = draft.write(), ends]() mutable {
        const std::shared_ptr<Reply> reply = weak.lock();
        if (!reply) return;
        reply->worker_is_writing_ = false;
        reply->send(std::move(text), ends);
        reply->flush();
      });
    });
  }

  void send(std::string text, bool ends) {
    output_share_.release(std::exchange(drafted_bytes_, 0));
    if (!request_->stream) return exchange_.respond({.body = std::move(text)});
    exchange_.stream(text);
    if (ends) exchange_.end_stream();
  }

  Dispatcher& dispatcher_;
  std::string id_;
  std::chrono::steady_clock::time_point arrival_;
  std::shared_ptr<const Request> request_;
  std::shared_ptr<ReplyWriter> writer_;
  Exchange exchange_;
  MemoryBudget::Share job_share_;
  MemoryBudget::Share output_share_;  // Apart, so that a stream that keeps up stays small however long its prompt is.
  std::vector<Sequence> sequences_;
  size_t unfinished_;
  Usage usage_;
  int64_t longest_choice_ = 0;
  bool failed_ = false;

  std::vector<ChoiceOutput> unsent_;  // A stream's stretches in their order, or each choice so far of a whole reply.
  size_t unsent_tokens_ = 0;
  size_t unsent_bytes_ = 0;
  size_t drafted_bytes_ = 0;  // Of the output that is being written.
  bool worker_is_writing_ = false;
};

Dispatcher::Dispatcher(Engine& engine, HttpServer& http, Metrics& metrics, const Tokenizer* tokenizer,
                       const ServiceOptions& options)
    : engine_(engine), http_(http), metrics_(metrics), tokenizer_(tokenizer), options_(options) {}

void Dispatcher::start(Job job, const Exchange& exchange) {
  if (why_stopped_) return exchange.respond(ApiError(503, *why_stopped_).response(job.writer->dialect()));
  // An empty queue takes a request of any size, which would otherwise be retried for ever.
  if (!recipients_.empty() && recipients_.size() + job.generations.size() > options_.max_open_choices) {
    return exchange.respond(queue_full_error(recipients_.size()).response(job.writer->dialect()));
  }
  MemoryBudget::Share share(http_.budget());
  if (!share.grow(bytes_to_run(job))) return exchange.respond(over_budget_error().response(job.writer->dialect()));
  if (job.request->stream) begin_stream(job, exchange);
  exchange.own(std::make_shared<Reply>(*this, std::move(job), std::move(share), exchange));
}

void Dispatcher::deliver(std::vector<Progress> step) {
  for (Progress& progress : step) {
    const auto found = recipients_.find(progress.sequence);
    if (found == recipients_.end()) continue;
    // A connection may let go of its reply in the middle of a call.
    const std::shared_ptr<Reply> reply = found->second.reply->shared_from_this();
    reply->advance(found->second.choice, std::move(progress));
  }
}

void Dispatcher::stop(const std::string& reason) {
  if (!why_stopped_) why_stopped_ = reason;
  for (Reply* reply : std::exchange(replies_, {})) reply->shared_from_this()->fail({503, reason});
}

}  // namespace headrace
