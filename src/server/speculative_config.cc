#include "server/speculative_config.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>
#include <variant>

#include "checkpoint/hub.h"
#include "core/error.h"
#include "core/json.h"

namespace headrace {
namespace {

constexpr int kMinMatchBesideDrafter = 4;

// They tune vLLM's internals, or a choice that is made here for each step.
constexpr auto kIdleKeys = std::to_array<std::string_view>({"attention_backend",
                                                            "code_revision",
                                                            "disable_by_batch_size",
                                                            "disable_log_stats",
                                                            "disable_logprobs",
                                                            "disable_padded_drafter_batch",
                                                            "draft_load_config",
                                                            "draft_sample_method",
                                                            "draft_tensor_parallel_size",
                                                            "enforce_eager",
                                                            "kv_cache_dtype",
                                                            "max_model_len",
                                                            "moe_backend",
                                                            "num_speculative_tokens_per_batch_size",
                                                            "parallel_drafting",
                                                            "prompt_lookup_max",
                                                            "quantization",
                                                            "rejection_sample_method",
                                                            "suffix_decoding_max_cached_requests",
                                                            "suffix_decoding_max_spec_factor",
                                                            "suffix_decoding_max_tree_depth",
                                                            "use_local_argmax_reduction"});

constexpr std::pair<const char*, const char*> kTrtllmKeys[] = {{"decoding_type", "method"},
                                                               {"num_nextn_predict_layers", "num_speculative_tokens"},
                                                               {"max_draft_len", "num_speculative_tokens"},
                                                               {"max_matching_ngram_size", "prompt_lookup_max"},
                                                               {"speculative_model", "model"},
                                                               {"speculative_model_dir", "model"}};

[[noreturn]] void refuse(std::string_view reason) { throw SetupError(fmt::format("--speculative-config {}", reason)); }

// The keys that have not been read yet. A null counts as absent.
class Keys {
 public:
  explicit Keys(std::string_view text) : rest_(SortedJson::parse(text, nullptr, false)) {
    if (!rest_.is_object()) refuse(R"(must be a JSON object, such as '{"method": "mtp"}')");
    std::erase_if(rest_.get_ref<SortedJson::object_t&>(), [](const auto& item) { return item.second.is_null(); });
    rename_trtllm_keys();
  }

  std::optional<std::string> text(const char* key) {
    return take<std::string>(key, "a string", [](const SortedJson& value) { return value.is_string(); });
  }

  std::optional<bool> flag(const char* key) {
    return take<bool>(key, "true or false", [](const SortedJson& value) { return value.is_boolean(); });
  }

  std::optional<int> count(const char* key) {
    return take<int>(key, "a whole number from 1 on", [](const SortedJson& value) {
      return value.is_number_unsigned() && value >= 1 && value <= std::numeric_limits<int>::max();
    });
  }

  std::optional<float> chance(const char* key) {
    return take<float>(key, "a number from 0 to 1",
                       [](const SortedJson& value) { return value.is_number() && value >= 0 && value <= 1; });
  }

  // Refuses a key that is unknown, or asks for a feature that is missing.
  std::vector<std::string> idle() const {
    std::vector<std::string> keys;
    for (const auto& [key, value] : rest_.items()) {
      if (!std::ranges::contains(kIdleKeys, key)) refuse(fmt::format("has the key `{}`, which is not supported", key));
      if ((key == "parallel_drafting" && value != false) || (key == "draft_tensor_parallel_size" && value != 1) ||
          (key == "rejection_sample_method" && (value == "synthetic" || value == "fly"))) {
        refuse(fmt::format("sets `{}` to a value that is not supported", key));
      }
      keys.push_back(key);
    }
    return keys;
  }

 private:
  void rename_trtllm_keys() {
    if (std::optional<std::string> type = text("decoding_type")) {
      std::ranges::transform(*type, type->begin(), [](unsigned char letter) { return std::tolower(letter); });
      rest_["decoding_type"] = *type == "eagle" ? "eagle3" : *type;
    }
    for (const auto& [theirs, ours] : kTrtllmKeys) {
      const auto found = rest_.find(theirs);
      if (found == rest_.end()) continue;
      if (rest_.contains(ours) && rest_[ours] != *found) {
        refuse(fmt::format("has `{}`, which means `{}`, and also gives that another value", theirs, ours));
      }
      rest_[ours] = *found;
      rest_.erase(found);
    }
  }

  template <typename T>
  std::optional<T> take(const char* key, std::string_view expected, bool (*is_valid)(const SortedJson&)) {
    const auto found = rest_.find(key);
    if (found == rest_.end()) return std::nullopt;
    if (!is_valid(*found)) refuse(fmt::format("needs {} for `{}`", expected, key));
    T value = found->get<T>();
    rest_.erase(found);
    return value;
  }

  SortedJson rest_;
};

bool only_guesses(std::string_view method) { return method == "suffix" || method == "ngram" || method == "ngram_gpu"; }

DraftMethod neural_method(const std::string& name) {
  static const std::map<std::string, DraftMethod> kMethods{
      {"mtp", DraftMethod::kMtp},         {"deepseek_mtp", DraftMethod::kMtp}, {"qwen3_next_mtp", DraftMethod::kMtp},
      {"qwen3_5_mtp", DraftMethod::kMtp}, {"eagle3", DraftMethod::kEagle3},    {"dflash", DraftMethod::kDflash},
      {"dspark", DraftMethod::kDspark}};
  if (const auto found = kMethods.find(name); found != kMethods.end()) return found->second;
  refuse(fmt::format(
      "needs a `method` of none, suffix, ngram, mtp, eagle3, dflash or dspark, and `{}` is not supported", name));
}

void read_method(Keys& keys, SpeculativeConfig& config) {
  std::optional<std::string> method = keys.text("method");
  std::optional<std::string> model = keys.text("model");
  const std::optional<std::string> revision = keys.text("revision");
  if (model && only_guesses(*model) && only_guesses(method.value_or(*model))) method = std::exchange(model, {});
  if (!method && !model) refuse("needs a `method` or a `model`");
  if (revision && !model) config.idle_keys.emplace_back("revision");

  if (method == "none" || only_guesses(method.value_or(""))) {
    if (model) refuse(fmt::format("has a `model`, but the method {} uses none", *method));
    config.enabled = method != "none";
    return;
  }
  config.drafter = {.model = model, .revision = revision.value_or("main")};
  if (method) config.drafter->method = neural_method(*method);
  if (!model && config.drafter->method != DraftMethod::kMtp) {
    refuse(fmt::format("needs a `model` for {}: the drafter's folder or Hugging Face id", *method));
  }
}

}  // namespace

SpeculativeConfig parse_speculative_config(std::string_view text) {
  Keys keys(text);
  SpeculativeConfig config;
  read_method(keys, config);
  config.max_drafts = keys.count("num_speculative_tokens");
  config.min_match = keys.count("prompt_lookup_min");
  config.min_chance = keys.chance("suffix_decoding_min_token_prob").value_or(config.min_chance);
  config.adaptive = keys.flag("enable_adaptive_verification").value_or(true);
  for (std::string& key : keys.idle()) config.idle_keys.push_back(std::move(key));
  return config;
}

std::optional<DrafterSource> find_drafter(const SpeculativeConfig& config, bool needs_weights) {
  if (!config.drafter) return std::nullopt;
  const auto& [method, model, revision] = *config.drafter;
  DrafterSource source{.method = method, .max_drafts = config.max_drafts};
  if (model) source.folder = resolve_model(*model, {.revision = revision, .needs_weights = needs_weights});
  return source;
}

Speculation plan_speculation(const SpeculativeConfig& config, const Model& model) {
  if (!config.enabled) {
    spdlog::info("Drafts are off");
    return {};
  }
  Speculation speculation{.max_drafts = std::min(config.max_drafts.value_or(kMaxDrafts), kMaxDrafts),
                          .min_match = config.min_match.value_or(model.drafter ? kMinMatchBesideDrafter : 1),
                          .min_chance = config.min_chance,
                          .adaptive = config.adaptive};
  if (model.drafter) {
    speculation.max_proposed = model.drafter->max_drafts;
    speculation.proposes_in_one_pass = std::holds_alternative<BlockDrafter>(model.drafter->body);
  }
  spdlog::info("A step drafts up to {} tokens from repeated text{}", speculation.max_drafts,
               model.drafter ? fmt::format(", or {} from the drafter", speculation.max_proposed) : "");
  if (config.max_drafts > kMaxDrafts) spdlog::warn("num_speculative_tokens has no effect beyond {}", kMaxDrafts);
  for (const std::string& key : config.idle_keys) spdlog::info("`{}` in --speculative-config has no effect", key);
  return speculation;
}

}  // namespace headrace
