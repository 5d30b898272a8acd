#include "models/load.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "checkpoint/checkpoint.h"
#include "core/error.h"
#include "models/common.h"
#include "models/drafters.h"
#include "models/families.h"

namespace headrace {
namespace {

struct Mtp {
  std::vector<WeightSource> (*places)(const Config& config, const WeightSource& root);
  MtpHead (*head)(const Config& config, const WeightSource& place);
};

// What the model types of one family have in common.
struct Architecture {
  std::vector<Block> (*blocks)(const Config& config, const WeightSource& layers);
  std::vector<ResidualMix> (*mixes)(const Config& config, const WeightSource& body) = nullptr;
  float norm_offset = 0;
  bool packs_only_experts = false;  // In its compressed-tensors releases.
  const Mtp* mtp = nullptr;
};

struct Family {
  std::string_view model_type;
  Architecture architecture;
  std::span<const std::string_view> spare_prefixes = {};
  bool is_wrapped = false;  // All of the text model's tensors are under "language_model".
};

constexpr Mtp kDeepSeekMtp{deepseek_mtp_places, deepseek_mtp_head};
constexpr Mtp kQwenMtp{qwen_mtp_places, qwen_mtp_head};

constexpr Architecture kDeepSeek{.blocks = deepseek_blocks, .packs_only_experts = true, .mtp = &kDeepSeekMtp};
constexpr Architecture kKimiLinear{
    .blocks = kimi_linear_blocks, .mixes = kimi_linear_mixes, .packs_only_experts = true};
constexpr Architecture kLlama4{.blocks = llama4_blocks, .packs_only_experts = true};
constexpr Architecture kQwen35{.blocks = qwen3_5_blocks, .norm_offset = 1, .mtp = &kQwenMtp};

// The vision towers.
constexpr std::array<std::string_view, 2> kKimiSpares = {"vision_tower.", "mm_projector."};
constexpr std::array<std::string_view, 2> kLlamaSpares = {"vision_model.", "multi_modal_projector."};
constexpr std::array<std::string_view, 1> kQwenSpares = {"model.visual."};

constexpr std::array kFamilies = {
    Family{"deepseek_v3", kDeepSeek},
    Family{"kimi_k2", kDeepSeek},
    Family{"kimi_k25", kDeepSeek, kKimiSpares, true},
    Family{"kimi_k3", kKimiLinear, kKimiSpares, true},
    Family{"kimi_linear", kKimiLinear},
    Family{"llama", {llama_blocks}},
    Family{"llama4", kLlama4, kLlamaSpares, true},
    Family{"llama4_text", kLlama4},
    Family{"qwen3", {qwen3_blocks}},
    Family{"qwen3_next", {.blocks = qwen3_next_blocks, .norm_offset = 1, .mtp = &kQwenMtp}, kQwenSpares},
    Family{"qwen3_5", kQwen35, kQwenSpares},
    Family{"qwen3_5_text", kQwen35, kQwenSpares},
    Family{"qwen3_5_moe", kQwen35, kQwenSpares},
    Family{"qwen3_5_moe_text", kQwen35, kQwenSpares},
};

const Family& find_family(const Config& config) {
  const auto family = std::ranges::find(kFamilies, config.get<std::string>("model_type"), &Family::model_type);
  if (family != kFamilies.end()) return *family;
  std::vector<std::string_view> types(kFamilies.size());
  std::ranges::transform(kFamilies, types.begin(), &Family::model_type);
  config.refuse("model_type", fmt::format("but Headrace supports only {:?}", fmt::join(types, ", ")));
}

Trunk read_family_trunk(const Config& outer, const Config& config, const Architecture& architecture) {
  Trunk trunk = read_trunk(outer, config);
  trunk.norm.offset = architecture.norm_offset;
  trunk.quantizes_only_experts =
      architecture.packs_only_experts && trunk.quantization && trunk.quantization->is_compressed_tensors;
  return trunk;
}

constexpr std::string_view kGenerationKeys[] = {"temperature",        "top_p", "min_p",
                                                "repetition_penalty", "top_k", "max_new_tokens"};

Config override_model_config(const Config& config, std::string_view overrides) {
  const Config own = Config().merged(overrides, "--hf-overrides");
  for (const std::string& key : own.keys()) {
    if (!config.has("text_config") || config.has(key)) continue;
    own.refuse(key, R"(but this model would not read it there: use {"text_config": {...}})");
  }
  return config.merged(overrides, "--hf-overrides");
}

Config read_generation_config(const std::filesystem::path& folder) {
  return Config::read_optional(folder / "generation_config.json");
}

// Ids outside the vocabulary are left out, since no model draws them.
std::vector<Token> read_end_tokens(std::initializer_list<Config> configs, int vocabulary_size) {
  std::vector<Token> tokens;
  for (const Config& config : configs) {
    for (const Token token : config.find<std::vector<int>>("eos_token_id").value_or(std::vector<int>())) {
      if (token >= 0 && token < vocabulary_size && !std::ranges::contains(tokens, token)) tokens.push_back(token);
    }
  }
  return tokens;
}

// The embedding and the logits.
void add_ends(Model& model, bool is_tied, const WeightSource& root, const WeightSource& body) {
  const int rows = model.vocabulary_size;
  const int hidden = model.hidden_size;
  model.embedding.table = body.embedding("embed_tokens", rows);
  NormStyle style = body.trunk().norm;
  if (is_tied) {
    root.spare("lm_head.weight");
    // With mixed signs, or each token would predict itself with certainty.
    style.dummy = Range::with_deviation(kDummyLogitDeviation / std::sqrt(hidden));
  }
  model.logits = {.norm = body.norm("norm", hidden, style),
                  .head = is_tied ? model.embedding.table : root.head("lm_head", rows)};
}

// Whether the drafter is the model's own MTP head, and not one in another folder.
bool is_own_head(const std::filesystem::path& folder, const DrafterSource& source) {
  std::error_code ignored;
  const bool is_own = source.folder.empty() || std::filesystem::equivalent(source.folder, folder, ignored);
  if (source.method && is_own != (source.method == DraftMethod::kMtp)) {
    throw SetupError(
        is_own ? "an EAGLE-3, DFlash or DSpark drafter needs a model of its own"
               : fmt::format("an MTP head is read from the served model, and not from {}", source.folder.string()));
  }
  return is_own;
}

// Takes the family's first MTP head if there is a source for it, and spares the others.
void add_mtp(Model& model, const Mtp* mtp, const Config& config, const WeightSource& root,
             const DrafterSource* source) {
  const std::vector<WeightSource> places = mtp != nullptr ? mtp->places(config, root) : std::vector<WeightSource>();
  if (source != nullptr) {
    if (places.empty()) config.refuse("model_type", "and this model has no MTP head to draft with");
    model.drafter = mtp_drafter(model, mtp->head(config, places.front()), *source);
  }
  for (const WeightSource& place : std::span(places).subspan(source != nullptr ? 1 : 0)) place.spare_all();
}

void add_separate_drafter(Model& model, const LoadOptions& options) {
  auto [drafter, files] = load_drafter(model, options);
  model.drafter = std::move(drafter);
  model.files = std::make_shared<std::pair<decltype(model.files), decltype(files)>>(model.files, files);
}

std::optional<float> find_number(const Config& config, std::string_view key, float most) {
  const std::optional<double> value = config.find<double>(key);
  if (value && (*value < 0 || *value > most)) config.refuse(key, fmt::format("but must be from 0 to {}", most));
  return value;
}

std::optional<int> find_integer(const Config& config, std::string_view key, int least) {
  return config.has(key) ? std::optional(config.integer(key, least, std::numeric_limits<int>::max())) : std::nullopt;
}

}  // namespace

Model load_model(const std::filesystem::path& folder, const LoadOptions& options) {
  const Config outer = override_model_config(read_model_config(folder), options.overrides);
  const Family& family = find_family(outer);
  const Config config = outer.has("text_config") ? outer.section("text_config") : outer;
  const Trunk trunk = read_family_trunk(outer, config, family.architecture);

  Model model;
  model.hidden_size = trunk.hidden_size;
  model.vocabulary_size = config.integer("vocab_size", 1, kMaxVocabulary);
  const bool has_kimi_key = config.has("model_max_length") && !config.has("max_position_embeddings");
  model.max_positions = config.integer(has_kimi_key ? "model_max_length" : "max_position_embeddings", 1, kMaxPositions);
  model.dtype = options.dtype;
  model.end_tokens = read_end_tokens({outer, config, read_generation_config(folder)}, model.vocabulary_size);

  const auto checkpoint = options.dummy_weights ? nullptr : std::make_shared<Checkpoint>(folder);
  const WeightSource all(checkpoint.get(), options, trunk);
  const WeightSource root = family.is_wrapped ? all / "language_model" : all;
  const bool is_nested = outer.has("text_config") || root.stores("model.language_model.embed_tokens.weight");
  const WeightSource body = root / (is_nested && !family.is_wrapped ? "model.language_model" : "model");
  model.blocks = family.architecture.blocks(config, body / "layers");
  if (family.architecture.mixes != nullptr) model.mixes = family.architecture.mixes(config, body);
  const Config& tying = config.has("tie_word_embeddings") ? config : outer;
  add_ends(model, tying.find<bool>("tie_word_embeddings").value_or(false), root, body);
  const bool uses_mtp = options.drafter && is_own_head(folder, *options.drafter);
  add_mtp(model, family.architecture.mtp, config, root, uses_mtp ? &*options.drafter : nullptr);
  if (checkpoint) {
    for (const std::string_view prefix : family.spare_prefixes) checkpoint->spare_all(prefix);
    checkpoint->check_all_used();
  }
  model.files = checkpoint;
  if (options.drafter && !uses_mtp) add_separate_drafter(model, options);
  return model;
}

GenerationDefaults load_generation_defaults(const std::optional<std::filesystem::path>& folder,
                                            std::string_view overrides) {
  constexpr float kGenerous = 1000;
  const Config own = Config().merged(overrides, "--override-generation-config");
  for (const std::string& key : own.keys()) {
    if (!std::ranges::contains(kGenerationKeys, key)) own.refuse(key, "but that setting is not supported");
  }
  const Config config =
      (folder ? read_generation_config(*folder) : Config()).merged(overrides, "--override-generation-config");
  return {
      .temperature = find_number(config, "temperature", kGenerous),
      .top_p = find_number(config, "top_p", 1),
      .min_p = find_number(config, "min_p", 1),
      .repetition_penalty =
          config.has("repetition_penalty") ? std::optional<float>(config.positive("repetition_penalty")) : std::nullopt,
      .top_k = find_integer(config, "top_k", -1),
      .max_new_tokens = find_integer(config, "max_new_tokens", 1),
  };
}

}  // namespace headrace
