// What completions and chat completions have in common.
#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "server/field.h"
#include "server/json_writer.h"
#include "server/logprobs.h"
#include "server/reply_writer.h"
#include "server/request.h"
#include "server/served_model.h"

namespace headrace {

// Refuses each field that OpenAI or vLLM knows and that asks for something we lack. Unknown fields are ignored.
void refuse_unsupported_fields(const Field& body);

// The X-Request-Id header, or else the body's `request_id`, or else a random one.
std::string read_request_id(const Field& body, std::string_view header);

// Writes the envelope of a reply, and leaves the choices' contents to the dialect.
class OpenAiWriter : public ReplyWriter {
 public:
  // `object` is the reply's type, or that of its chunks. The model must outlive the writer.
  OpenAiWriter(std::shared_ptr<const Request> request, const ServedModel& model, std::string id, const char* object);

  Dialect dialect() const final { return Dialect::kCompletions; }
  void write_whole(std::span<const ChoiceOutput> choices, const Usage& usage, std::string& out) final;
  void write_chunk(const ChoiceOutput& output, std::string& out) final;
  void write_end(const Usage& usage, std::string& out) final;
  void write_failure(const ApiError& error, std::string& out) const final;

 protected:
  const Request& request() const { return *request_; }
  const ServedModel& model() const { return model_; }
  LogprobWriter logprobs() const { return {*request_, model_.tokenizer}; }

  // `prompt_logprobs` and `prompt_token_ids`: null unless they were asked for and this is the start of the choice.
  void write_prompt_members(JsonWriter& json, const ChoiceOutput& output) const;

 private:
  virtual void write_choice_members(JsonWriter& json, const ChoiceOutput& output) = 0;
  virtual void write_reply_members(JsonWriter& /*json*/, const ChoiceOutput& /*first_choice*/) {}

  void write_object(std::span<const ChoiceOutput> choices, const Usage* usage, std::string& out);
  void write_event(std::span<const ChoiceOutput> choices, const Usage* usage, std::string& out);
  void write_choice(JsonWriter& json, const ChoiceOutput& output);

  std::shared_ptr<const Request> request_;
  const ServedModel& model_;
  std::string id_;
  const char* object_;
  int64_t created_;
};

template <std::derived_from<OpenAiWriter> Writer>
Job make_job(ValidRequest valid, const ServedModel& model, const std::string& id) {
  Job job = make_job(std::move(valid), nullptr);
  job.writer = std::make_shared<Writer>(job.request, model, id);
  return job;
}

// It tokenises, so keep it off the network thread. It throws a RequestError.
Job read_completion(const Field& body, std::string_view request_id_header, const ServedModel& model);

}  // namespace headrace
