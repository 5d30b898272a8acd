#include "models/drafters.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <string>

#include "core/error.h"
#include "models/common.h"
#include "models/deepseek.h"

namespace headrace {
namespace {

constexpr int kDefaultChainDrafts = 3;

int count_drafts(const decltype(Drafter::body)& body, const DrafterSource& source) {
  const auto* block = std::get_if<BlockDrafter>(&body);
  if (block == nullptr) return std::min(source.max_drafts.value_or(kDefaultChainDrafts), kMaxDrafts);
  return std::min(
      {source.max_drafts.value_or(kMaxDrafts), kMaxDrafts, block->block_size - (block->anchor_drafts ? 0 : 1)});
}

DrafterConfig read_drafter_config(const std::filesystem::path& folder) {
  const Config top = read_model_config(folder);
  return {top, top.section(top.has("dflash_config") ? "dflash_config" : "eagle_config"),
          top.has("transformer_layer_config") ? top.section("transformer_layer_config") : top};
}

// DFlash and DSpark are one kind, whose config says which heads it has.
bool drafts_blocks(const DrafterConfig& config, std::optional<DraftMethod> method) {
  const std::string speculator = config.top.choice("speculators_model_type", {"eagle3", "dflash", "dspark"}, "eagle3");
  const bool is_block = speculator != "eagle3" || config.is_named("DFlash") || config.is_named("DSpark");
  // The original EAGLE-3 drafters call themselves Llama.
  const bool is_eagle =
      config.top.has("speculators_model_type") || config.is_named("Eagle3") || config.top.has("draft_vocab_size");
  if (!is_block && !is_eagle && method != DraftMethod::kEagle3) {
    config.top.refuse("architectures", "but must name an EAGLE-3, DFlash or DSpark drafter");
  }
  if (method && is_block == (method == DraftMethod::kEagle3)) {
    config.top.refuse("architectures", is_block ? "which names a DFlash or DSpark drafter, but the method is eagle3"
                                                : "which names an EAGLE-3 drafter, but the method is dflash or dspark");
  }
  return is_block;
}

void expect_fit(const Config& config, std::string_view key, int targets, std::optional<int> fallback = {}) {
  if ((fallback ? config.find<int>(key).value_or(*fallback) : config.get<int>(key)) == targets) return;
  config.refuse(key, fmt::format("but the target's is {}", targets));
}

void expect_fit(const DrafterConfig& config, const Model& target) {
  const int layers = count_layers(target);
  expect_fit(config.layers, "hidden_size", target.hidden_size);
  expect_fit(config.layers, "vocab_size", target.vocabulary_size);
  expect_fit(config.top, "target_hidden_size", target.hidden_size, target.hidden_size);
  // Where both keys exist, num_target_layers counts the taps.
  const bool has_own_key = config.top.has("target_num_hidden_layers");
  expect_fit(config.top, has_own_key ? "target_num_hidden_layers" : "num_target_layers", layers, layers);
}

// d2t holds each row's distance from its token.
std::vector<Token> read_head_tokens(Checkpoint& checkpoint, int rows, int vocabulary_size) {
  const std::vector<int64_t> offsets = checkpoint.take_integers("d2t", rows);
  std::vector<Token> tokens(rows);
  std::vector<bool> taken(vocabulary_size);
  for (int row = 0; row < rows; ++row) {
    if (offsets[row] < -row || offsets[row] >= vocabulary_size - row || taken[row + offsets[row]]) {
      throw SetupError(fmt::format(
          R"(the drafter's tensor "d2t" moves row {} by {}, but each row needs its own of the target's {} tokens)", row,
          offsets[row], vocabulary_size));
    }
    tokens[row] = static_cast<Token>(row + offsets[row]);
    taken[tokens[row]] = true;
  }
  return tokens;
}

std::vector<Token> head_tokens(Checkpoint* checkpoint, int rows, int vocabulary_size) {
  std::vector<Token> tokens(rows);
  if (checkpoint != nullptr && (rows < vocabulary_size || checkpoint->contains("d2t"))) {
    tokens = read_head_tokens(*checkpoint, rows, vocabulary_size);
  } else {
    for (int row = 0; row < rows; ++row) tokens[row] = static_cast<Token>(int64_t{row} * vocabulary_size / rows);
  }
  return rows == vocabulary_size && std::ranges::is_sorted(tokens) ? std::vector<Token>() : tokens;
}

}  // namespace

bool DrafterConfig::is_named(std::string_view part) const {
  const auto names = top.find<std::vector<std::string>>("architectures").value_or(std::vector<std::string>());
  return std::ranges::any_of(names, [&](const std::string& name) { return name.contains(part); });
}

int count_head_rows(const DrafterConfig& config, const Model& target) {
  return config.top.integer("draft_vocab_size", 1, target.vocabulary_size, target.vocabulary_size);
}

Features tapped_features(const DrafterConfig& config, const WeightSource& root, const Model& target,
                         const TappedLayers& tapped, std::string_view fusion) {
  const int shift = tapped.names_outputs ? 1 : 0;
  const int last = count_layers(target) - shift;
  const std::vector<int>& numbers = tapped.numbers;
  if (numbers.empty() || numbers.front() < -shift || numbers.back() > last ||
      std::ranges::adjacent_find(numbers, std::greater_equal()) != numbers.end()) {
    config.holder(tapped.key)
        .refuse(tapped.key,
                fmt::format(
                    "so the drafter would read layers {}, but a target of {} layers needs ascending numbers up to {}",
                    numbers, count_layers(target), last));
  }

  constexpr std::string_view kStream = "aux_hidden_stream";
  const std::string stream =
      config.holder(kStream).choice(kStream, {"prefix", "attn_res"}, tapped.prefers_mixes ? "attn_res" : "prefix");
  Features features;
  features.taps_mixes = stream == "attn_res" && !target.mixes.empty();
  const auto count = static_cast<int>(numbers.size());
  for (int index = 0; index < count; ++index) {
    features.taps.push_back(kBlocksInLayer * (numbers[index] + shift));
    if (config.flag("fc_norm")) features.tap_norms.push_back(root.norm(fmt::format("fc_norm.{}", index)));
  }
  if (config.flag("norm_before_fc")) features.joint_norm = root.norm("input_norm", count * target.hidden_size);
  features.fuse = root.fusion(fusion, count);
  return features;
}

Features final_features(const Model& target) {
  Features features;
  features.taps = {static_cast<int>(target.blocks.size())};
  features.taps_mixes = !target.mixes.empty();
  features.tap_norms = {target.logits.norm};
  return features;
}

AttentionBlock drafter_attention(const DrafterConfig& config, const WeightSource& layer, bool has_head_norms) {
  const Config& settings = config.layers;
  if (!config.has_latent_attention()) {
    settings.expect("is_neox_style", true);
    const int head_size = layer.trunk().hidden_size / settings.integer("num_attention_heads", 1, kMaxHeads);
    return grouped_attention(settings, layer,
                             {.default_head_size = head_size, .head_norms = has_head_norms, .takes_yarn = true});
  }
  settings.expect("mla_use_nope", false);
  settings.expect("mla_use_output_gate", false);
  LatentAttention block = rotary_latent_attention(settings, layer);
  // Unlike their targets, drafters are trained with rms_norm_eps in the latents' norms too.
  block.latent_norm.epsilon = block.norm.epsilon;
  if (block.query_latent) block.query_latent->norm.epsilon = block.norm.epsilon;
  return block;
}

Drafter mtp_drafter(const Model& target, MtpHead head, const DrafterSource& source) {
  Drafter drafter{
      final_features(target), target.embedding, std::move(head.body), {std::move(head.norm), target.logits.head}, {}};
  drafter.max_drafts = count_drafts(drafter.body, source);
  return drafter;
}

SeparateDrafter load_drafter(const Model& target, const LoadOptions& options) {
  const DrafterSource& source = *options.drafter;
  const DrafterConfig config = read_drafter_config(source.folder);
  const auto read_core = drafts_blocks(config, source.method) ? dflash_core : eagle3_core;
  const Trunk trunk = read_trunk(config.top, config.layers);
  expect_fit(config, target);
  config.top.expect("logit_scale", 1);

  const auto checkpoint = options.dummy_weights ? nullptr : std::make_shared<Checkpoint>(source.folder);
  const WeightSource root = WeightSource(checkpoint.get(), options, trunk).labelled("drafter.");
  DrafterCore core = read_core(config, root, target);
  const int vocabulary = target.vocabulary_size;
  const int rows = count_head_rows(config, target);
  // What a drafter does not store, it takes from the target.
  Drafter drafter{
      .features = std::move(core.features),
      .embedding =
          root.stores("embed_tokens.weight") ? Embedding{root.embedding("embed_tokens", vocabulary)} : target.embedding,
      .body = std::move(core.body),
      .logits = {std::move(core.norm),
                 rows < vocabulary || root.stores("lm_head.weight") ? root.head("lm_head", rows) : target.logits.head},
      .head_tokens = head_tokens(checkpoint.get(), rows, vocabulary),
  };
  drafter.max_drafts = count_drafts(drafter.body, source);
  if (checkpoint) {
    for (const char* name : {"t2d", "verifier_lm_head.weight", "verifier_norm.weight"}) checkpoint->spare(name);
    checkpoint->check_all_used();
  }
  return {std::move(drafter), checkpoint};
}

}  // namespace headrace
