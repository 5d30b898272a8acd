#include "server/request.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <limits>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/portable.h"
#include "server/limits.h"

namespace headrace {
namespace {

constexpr int64_t kMaxInt = std::numeric_limits<int>::max();
constexpr int64_t kMaxInt64 = std::numeric_limits<int64_t>::max();

// Together these multiply a logit by 1e8 at most, so it stays finite.
constexpr float kLeastTemperature = 1e-5F;  // Anything lower is greedy.
constexpr double kMostTemperature = 1000;
constexpr double kMostRepetitionPenalty = 1000;
constexpr double kMostBias = 100;

// The request's number, or else the checkpoint's default, which has to keep to the same bounds.
float read_number(const Field& field, double least, double most, float fallback) {
  if (const std::optional<double> number = field.number(least, most)) return static_cast<float>(*number);
  if (fallback < least || fallback > most) field.refuse(fmt::format("must be from {} to {}", least, most));
  return fallback;
}

Distribution read_distribution(const Field& body, const ServedModel& model) {
  const GenerationDefaults& defaults = model.defaults;
  const float temperature = read_number(body["temperature"], 0, kMostTemperature, defaults.temperature.value_or(1));
  const int64_t top_k = body["top_k"].integer(-1, kMaxInt64).value_or(defaults.top_k.value_or(0));
  const float top_p = read_number(body["top_p"], 0, 1, defaults.top_p.value_or(1));
  if (top_p < std::numeric_limits<float>::min()) body["top_p"].refuse("must be above 0");
  return {.temperature = temperature < kLeastTemperature ? 0 : temperature,
          .top_k = top_k > 0 && top_k < model.vocabulary_size ? static_cast<int>(top_k) : 0,
          .top_p = top_p,
          .min_p = read_number(body["min_p"], 0, 1, defaults.min_p.value_or(0)),
          .penalties = {.repetition = read_number(body["repetition_penalty"], 1 / kMostRepetitionPenalty,
                                                  kMostRepetitionPenalty, defaults.repetition_penalty.value_or(1)),
                        .presence = read_number(body["presence_penalty"], -2, 2, 0),
                        .frequency = read_number(body["frequency_penalty"], -2, 2, 0)}};
}

std::vector<BiasedToken> read_bias(const Field& field, Token vocabulary_size) {
  constexpr double kAny = std::numeric_limits<double>::infinity();
  std::map<Token, float> biases;  // "7" and "07" are one token.
  for (const auto& [key, bias] : field.members(kMaxBiasedTokens)) {
    Token token = -1;
    if (std::from_chars(key.begin(), key.end(), token).ptr != key.end() || token < 0 || token >= vocabulary_size) {
      field.refuse(fmt::format("must have token ids from 0 to {} as its keys", vocabulary_size - 1));
    }
    if (!bias.is_number()) field.refuse("must have numbers as its values");
    biases[token] = static_cast<float>(std::clamp(*bias.number(-kAny, kAny), -kMostBias, kMostBias));
  }
  std::vector<BiasedToken> biased;
  biased.reserve(biases.size());
  for (const auto& [token, bias] : biases) biased.push_back({token, bias});
  return biased;
}

std::shared_ptr<const StopStrings> read_stop_strings(const Field& field, const ServedModel& model) {
  std::vector<std::string> strings;
  for (const Field& item : field.is_text() ? std::vector{field} : field.items(kMaxStopStrings)) {
    if (!item.is_text() || item.text()->empty() || item.text()->size() > kMaxStopStringBytes) {
      field.refuse(fmt::format("must hold strings of 1 to {} bytes", kMaxStopStringBytes));
    }
    strings.emplace_back(*item.text());
  }
  if (strings.empty()) return nullptr;
  model.tokenizer_for(field);
  return std::make_shared<const StopStrings>(std::move(strings));
}

void read_stops(const Field& body, const ServedModel& model, Request& request) {
  request.text.stop = read_stop_strings(body["stop"], model);
  request.text.include_stop_str_in_output = body["include_stop_str_in_output"].flag(false);
  request.min_tokens = static_cast<int>(body["min_tokens"].integer(0, kMaxInt).value_or(0));
  // vllm-router gives a prefill server 1, for a token that it throws away. That must not rule out a constraint.
  if (request.min_tokens == 1 && body["kv_transfer_params"]["do_remote_decode"].flag(false)) request.min_tokens = 0;
  request.stop_token_ids = body["stop_token_ids"].tokens(model.vocabulary_size);
  if (request.stop_token_ids.size() > kMaxStopTokenIds) {
    body["stop_token_ids"].refuse(fmt::format("must have at most {} items", kMaxStopTokenIds));
  }
}

void read_reply_form(const Field& body, Request& request) {
  request.text.skip_special_tokens = body["skip_special_tokens"].flag(true);
  if (const Field spaces = body["spaces_between_special_tokens"];
      spaces.flag(false) && !request.text.skip_special_tokens) {
    spaces.refuse("must be false when special tokens are shown, because no spaces are put between them");
  }
  request.prompt_logprobs = body["prompt_logprobs"].integer(0, kMaxTopLogprobs);
  request.return_token_ids = body["return_token_ids"].flag(false);
  request.return_tokens_as_token_ids = body["return_tokens_as_token_ids"].flag(false);

  const Field stream_options = body["stream_options"];
  request.stream = body["stream"].flag(false);
  request.include_usage = stream_options["include_usage"].flag(false);
  request.continuous_usage = stream_options["continuous_usage_stats"].flag(false);
  if (!request.stream && stream_options && !stream_options.equals("{}"))
    stream_options.refuse("needs stream to be true");
  if (request.stream && request.prompt_logprobs) {
    body["prompt_logprobs"].refuse("cannot be streamed; use echo with logprobs, or leave stream out");
  }
}

size_t read_choices_per_prompt(const Field& field, size_t prompts) {
  const auto count = static_cast<size_t>(field.integer(1, kMaxChoices).value_or(1));
  if (count * prompts > kMaxChoices) {
    field.refuse(
        fmt::format("times the {} prompts is {} choices, and the limit is {}", prompts, count * prompts, kMaxChoices));
  }
  return count;
}

// `room` is the longest prompt that leaves space for the reply.
void truncate_prompts(const Field& body, int64_t room, std::vector<Prompt>& prompts) {
  const std::string_view side = body["truncation_side"].text().value_or("left");
  if (side != "left" && side != "right") body["truncation_side"].refuse(R"(must be "left" or "right")");
  const Field field = body["truncate_prompt_tokens"];
  const int64_t asked = field.integer(-1, kMaxInt64).value_or(kMaxInt64);
  if (asked == 0) field.refuse("must be at least 1, or -1 for as many as fit");
  const int64_t kept = asked == -1 ? std::max<int64_t>(room, 1) : asked;
  for (Prompt& prompt : prompts) {
    if (std::ssize(prompt.tokens) <= kept) continue;
    const auto first = side == "left" ? prompt.tokens.end() - kept : prompt.tokens.begin();
    prompt = {.tokens = {first, first + kept}};
  }
}

void check_prompt(const Prompt& prompt, const DialectSettings& settings, std::optional<int64_t> max_tokens,
                  const ServedModel& model) {
  const int64_t length = std::ssize(prompt.tokens);
  if (length == 0) settings.prompt.refuse("must not be empty");
  if (const Token largest = std::ranges::max(prompt.tokens); largest >= model.vocabulary_size) {
    settings.prompt.refuse(fmt::format("holds token {}, which the tokenizer has and the model lacks", largest));
  }
  if (length + max_tokens.value_or(1) <= model.max_model_len) return;
  const std::string limit = model.context_limit();
  if (length >= model.max_model_len + (max_tokens == 0 ? 1 : 0)) {
    const std::string problem = fmt::format("is too long, at {} tokens. {}, with the reply.", length, limit);
    throw PromptTooLong(settings.prompt.error(problem), length);
  }
  settings.max_tokens.refuse(fmt::format("is too large, at {}. {}, and the prompt's {} leave room for {}.", *max_tokens,
                                         limit, length, model.max_model_len - length));
}

std::optional<int> scored_prompt_alternatives(const Request& request) {
  return std::max(request.prompt_logprobs, request.echo ? request.logprobs : std::nullopt);
}

// Refuses a request whose prompts are too much work. Returns the most tokens that each choice may then draw.
int64_t check_total_work(const Field& body, const DialectSettings& settings, const Request& request,
                         int64_t least_drawn) {
  const auto choices = static_cast<int64_t>(request.choice_count());
  int64_t prompt_tokens = 0;
  for (size_t choice = 0; choice < request.choice_count(); ++choice) {
    prompt_tokens += std::ssize(request.prompt_of(choice).tokens);
  }
  if (prompt_tokens > kMaxPromptTokens) {
    settings.prompt.refuse(
        fmt::format("comes to {} tokens over all choices, and the limit is {}", prompt_tokens, kMaxPromptTokens));
  }
  const int64_t of_prompts = prompt_tokens * (scored_prompt_alternatives(request).value_or(-1) + 1);
  const int64_t of_each_step = choices * (request.logprobs.value_or(-1) + 1);
  if (const int64_t total = of_prompts + of_each_step * least_drawn; total > kMaxLogprobs) {
    (request.logprobs ? settings.logprobs : body["prompt_logprobs"])
        .refuse(
            fmt::format("asks for {} values over all tokens and choices, and the limit is {}", total, kMaxLogprobs));
  }
  return of_each_step == 0 ? kMaxInt : (kMaxLogprobs - of_prompts) / of_each_step;
}

// All that a request's generations have in common.
Generation read_pattern(const Field& body, const Request& request, const ServedModel& model) {
  std::set<Token> ends(request.stop_token_ids.begin(), request.stop_token_ids.end());
  ends.insert(model.end_tokens.begin(), model.end_tokens.end());
  Generation pattern{
      .stop_tokens = body["ignore_eos"].flag(false) ? request.stop_token_ids : std::vector(ends.begin(), ends.end()),
      .sampling = {.distribution = read_distribution(body, model),
                   .biased = read_bias(body["logit_bias"], model.vocabulary_size)},
      .logprobs = request.logprobs,
      .prompt_logprobs = scored_prompt_alternatives(request),
      .priority = body["priority"].integer(-kMaxInt64, kMaxInt64).value_or(0),
      .cache_salt = std::string(read_cache_salt(body))};
  if (request.min_tokens > 0) {
    if (std::ssize(ends) > std::min(kMaxSuppressedTokens, model.vocabulary_size - 1)) {
      body["stop_token_ids"].refuse("has too many tokens for min_tokens to hold back");
    }
    pattern.sampling.suppressed.assign(ends.begin(), ends.end());
  }
  return pattern;
}

// A seeded choice depends on its place among its own prompt's choices, so a batch draws what its prompts draw alone.
void seed_choices(const Field& field, const ServedModel& model, ValidRequest& valid) {
  constexpr int64_t kNoSeed = -1;
  const int64_t seed = field.integer(std::numeric_limits<int64_t>::min(), kMaxInt64).value_or(kNoSeed);
  for (size_t choice = 0; choice < valid.generations.size(); ++choice) {
    valid.generations[choice].sampling.distribution.seed =
        seed == kNoSeed ? model.draw_seed()
                        : random_bits(static_cast<uint64_t>(seed), choice % valid.request.choices_per_prompt);
  }
}

}  // namespace

TextLength prompt_length(const Field& body) {
  return body["truncate_prompt_tokens"] ? TextLength::kAny : TextLength::kMustFitContext;
}

ValidRequest validate_request(const Field& body, DialectSettings settings, const ServedModel& model) {
  ValidRequest valid{.request = {.prompts = std::move(settings.prompts),
                                 .text = {.starts_text = settings.starts_text},
                                 .echo = settings.echo,
                                 .logprobs = settings.top_logprobs}};
  Request& request = valid.request;
  request.choices_per_prompt = read_choices_per_prompt(body["n"], request.prompts.size());
  read_stops(body, model, request);
  read_reply_form(body, request);
  const Generation pattern = read_pattern(body, request, model);

  // A stated max_tokens must fit. A default shrinks until it does.
  const std::optional<int64_t> stated = settings.max_tokens.integer(request.echo ? 0 : 1, kMaxInt);
  truncate_prompts(body, model.max_model_len - stated.value_or(settings.default_max_tokens.value_or(1)),
                   request.prompts);
  for (const Prompt& prompt : request.prompts) check_prompt(prompt, settings, stated, model);
  const int64_t most_drawn = std::min(stated.value_or(settings.default_max_tokens.value_or(kMaxInt)),
                                      check_total_work(body, settings, request, stated.value_or(1)));

  for (size_t choice = 0; choice < request.choice_count(); ++choice) {
    Generation& generation = valid.generations.emplace_back(pattern);
    generation.prompt = request.prompt_of(choice).tokens;
    generation.boundaries = model.boundaries.find(generation.prompt);
    const auto length = static_cast<int>(generation.prompt.size());
    generation.max_tokens = static_cast<int>(std::min<int64_t>(most_drawn, model.max_model_len - length));
    if (request.min_tokens > generation.max_tokens) {
      body["min_tokens"].refuse(fmt::format("must not be above max_tokens, which is {}", generation.max_tokens));
    }
    if (request.min_tokens > 0) generation.sampling.suppressed_until = length + request.min_tokens;
  }
  seed_choices(body["seed"], model, valid);
  apply_output_rules(settings.output, valid.generations.front().max_tokens, model, request);
  return valid;
}

void validate_defaults(const ServedModel& model) {
  try {
    read_distribution({}, model);
    if (model.defaults.max_new_tokens.value_or(1) < 1) Field(nullptr, "max_new_tokens").refuse("must be at least 1");
  } catch (const RequestError& error) {
    throw SetupError(fmt::format("in generation_config.json, {}", error.what()));
  }
}

}  // namespace headrace
