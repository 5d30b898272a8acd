// How drafters' configs are read and refused. tests/e2e/test_drafters.py checks what they compute.
#include <cmath>

#include "blocks/inventory.h"
#include "core/mapped_file.h"
#include "models/model_folder.h"

namespace headrace {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::Pair;

constexpr std::string_view kTarget = R"({
  "model_type": "llama", "vocab_size": 500, "hidden_size": 256, "num_hidden_layers": 13, "rms_norm_eps": 1e-5,
  "max_position_embeddings": 4096, "num_attention_heads": 4, "intermediate_size": 128})";

constexpr std::string_view kEagle = R"({
  "architectures": ["LlamaForCausalLMEagle3"], "vocab_size": 500, "hidden_size": 256, "num_hidden_layers": 1,
  "rms_norm_eps": 1e-5, "num_attention_heads": 4, "intermediate_size": 128})";

constexpr std::string_view kBlock = R"({
  "architectures": ["DFlashDraftModel"], "vocab_size": 500, "hidden_size": 256, "num_hidden_layers": 3,
  "rms_norm_eps": 1e-5, "num_attention_heads": 4, "intermediate_size": 128, "dflash_config": {"mask_token_id": 7}})";

constexpr std::string_view kLabel = "drafter.";

const BlockDrafter& blocks_of(const Drafter& drafter) { return std::get<BlockDrafter>(drafter.body); }

std::vector<int> tapped_inputs(const Drafter& drafter) {
  std::vector<int> layers = drafter.features.taps;
  for (int& layer : layers) layer /= 2;
  return layers;
}

// Whether each layer is causal, and its window.
std::vector<std::pair<bool, int>> masks_of(const Drafter& drafter) {
  std::vector<std::pair<bool, int>> masks;
  for (const BlockDrafter::Layer& layer : blocks_of(drafter).layers) masks.emplace_back(layer.causal, layer.window);
  return masks;
}

Tensors own_tensors(const Drafter& drafter) {
  Tensors tensors;
  for (const Weight* weight : weights_of(drafter)) {
    if (!weight->name.starts_with(kLabel)) continue;
    Weight stored = *weight;
    stored.name.erase(0, kLabel.size());
    add_tensors(tensors, stored);
  }
  return tensors;
}

TensorType offsets(const std::vector<int32_t>& values) {
  return {"I32", {std::ssize(values)}, {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(int32_t)}};
}

class Drafters : public ModelFolder {
 protected:
  void SetUp() override { configure(kTarget); }

  Drafter read(std::string_view base, std::string_view patch = "{}", DrafterSource source = {}) const {
    write_config(own, base, patch);
    source.folder = own.path();
    return *load_model(folder.path(), {.dummy_weights = true, .drafter = source}).drafter;
  }

  Model load_with(const Tensors& tensors) const {
    write_tensors(folder, tensors_of(dummy()));
    write_tensors(own, tensors);
    return load_model(folder.path(), {.drafter = DrafterSource{.folder = own.path()}});
  }

  TestFolder own;
};

TEST_F(Drafters, NumbersTapsAsEachProducerDoes) {
  EXPECT_THAT(tapped_inputs(read(kEagle)), ElementsAre(2, 6, 10));
  for (const char* patch : {R"({"eagle_aux_hidden_state_layer_ids": [2, 5, 13]})",
                            R"({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 4, 12]}})",
                            R"({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 5, 13]}})",
                            R"({"target_layer_ids": [1, 4, 12]})"}) {
    EXPECT_THAT(tapped_inputs(read(kEagle, patch)), ElementsAre(2, 5, 13)) << patch;
  }
  EXPECT_THAT(tapped_inputs(read(kBlock)), ElementsAre(2, 7, 11));  // The outputs of 1, 5.5 and 10.
  for (const char* patch : {R"({"dflash_config": {"target_layer_ids": [-1, 12]}})", R"({"target_layer_ids": [-1, 12]})",
                            R"({"aux_hidden_state_layer_ids": [0, 13]})"}) {
    EXPECT_THAT(tapped_inputs(read(kBlock, patch)), ElementsAre(0, 13)) << patch;
  }
}

TEST_F(Drafters, ReadsCausalityAndWindowsInEachSpelling) {
  const auto masks = [&](const std::string& keys) {
    return masks_of(read(kBlock, R"({"sliding_window": 9, )" + keys + "}"));
  };
  const std::string mixed = R"("layer_types": ["sliding_attention", "full_attention", "full_attention"])";
  EXPECT_THAT(masks(R"("use_cache": true)"), Each(Pair(false, 0)));
  EXPECT_THAT(masks(R"("dflash_config": {"causal": true})"), Each(Pair(true, 0)));
  EXPECT_THAT(masks(R"("dflash_config": {"causal": true}, "is_causal": false)"), Each(Pair(false, 0)));
  EXPECT_THAT(masks(R"("dflash_config": {"use_swa": true, "swa_window_size": 5})"), Each(Pair(false, 5)));
  EXPECT_THAT(masks(mixed), ElementsAre(Pair(true, 9), Pair(false, 0), Pair(false, 0)));
  EXPECT_THAT(masks(mixed + R"(, "sliding_window_non_causal": true, "full_attention_causal": true)"),
              ElementsAre(Pair(false, 9), Pair(true, 0), Pair(true, 0)));
}

TEST_F(Drafters, MakesNoMoreDraftsThanWantedOrPossible) {
  EXPECT_EQ(read(kEagle).max_drafts, 3);
  EXPECT_EQ(read(kEagle, "{}", {.max_drafts = 99}).max_drafts, kMaxDrafts);
  EXPECT_EQ(read(kBlock).max_drafts, kMaxDrafts);
  EXPECT_EQ(read(kBlock, "{}", {.max_drafts = 2}).max_drafts, 2);
  EXPECT_EQ(read(kBlock, R"({"block_size": 4})").max_drafts, 3);
  EXPECT_EQ(read(kBlock, R"({"block_size": 4, "architectures": ["Qwen3DSparkModel"]})").max_drafts, 4);
}

TEST_F(Drafters, RefusesAMisfitWithBothValues) {
  const auto expect_refusal = [&](std::string_view base, const char* patch, const auto&... parts) {
    EXPECT_THAT([&] { read(base, patch); }, is_refused_with(own.path().string(), parts...)) << patch;
  };
  for (const std::string_view base : {kEagle, kBlock}) {
    expect_refusal(base, R"({"hidden_size": 512})", "hidden_size is 512, but the target's is 256");
    expect_refusal(base, R"({"target_hidden_size": 512})", "target_hidden_size is 512, but the target's is 256");
    expect_refusal(base, R"({"vocab_size": 501})", "vocab_size is 501, but the target's is 500");
    expect_refusal(base, R"({"draft_vocab_size": 501})", "draft_vocab_size is 501", "500");
    expect_refusal(base, R"({"num_target_layers": 40})", "num_target_layers is 40, but the target's is 13");
    expect_refusal(base, R"({"target_layer_ids": [1, 13]})", "[1, 13]", "13 layers");
    expect_refusal(base, R"({"target_layer_ids": [4, 4]})", "[4, 4]", "ascending");
    expect_refusal(base, R"({"target_layer_ids": []})", "[]");
    expect_refusal(base, R"({"architectures": ["LlamaForCausalLM"]})", "architectures");
  }
  expect_refusal(kEagle, R"({"num_hidden_layers": 2})", "num_hidden_layers is 2");
  expect_refusal(kEagle, R"({"speculators_model_type": "peagle"})", "peagle");
  expect_refusal(kBlock, R"({"dflash_config": {"mask_token_id": 500}})", "mask_token_id is 500", "499");
  expect_refusal(kBlock, R"({"dflash_config": {"projector_type": "domino"}})", "domino");
  expect_refusal(kBlock, R"({"block_size": 17})", "block_size is 17", "16");
  expect_refusal(kBlock, R"({"markov_rank": 64, "markov_head_type": "rnn"})", "rnn");
  expect_refusal(kBlock, R"({"enable_confidence_head": true, "confidence_head_with_markov": true})", "markov_rank");
}

TEST_F(Drafters, RefusesAMethodThatItsSourceDoesNotHave) {
  using enum DraftMethod;
  const auto own_head = [&](DraftMethod method) {
    load_model(folder.path(), {.dummy_weights = true, .drafter = DrafterSource{.method = method}});
  };
  EXPECT_THAT([&] { own_head(kMtp); }, is_refused_with("llama", "no MTP head"));
  EXPECT_THAT([&] { own_head(kDspark); }, is_refused_with("a model of its own"));
  EXPECT_THAT([&] { read(kEagle, "{}", {.method = kMtp}); }, is_refused_with("MTP", own.path().string()));
  EXPECT_THAT([&] { read(kEagle, "{}", {.method = kDflash}); }, is_refused_with("names an EAGLE-3"));
  EXPECT_THAT([&] { read(kBlock, "{}", {.method = kEagle3}); }, is_refused_with("names a DFlash"));
}

TEST_F(Drafters, NamesAnyTensorThatIsDroppedReshapedOrAdded) {
  constexpr const char* kHeads = R"({"markov_rank": 64, "markov_head_type": "gated", "enable_confidence_head": true})";
  for (const auto& [base, patch] : {std::pair{kEagle, R"({"fc_norm": true})"}, {kBlock, kHeads}}) {
    const Tensors complete = own_tensors(read(base, patch));
    Tensors tensors = complete;
    const auto loading = [&] { load_with(tensors); };
    tensors["t2d"] = {"BOOL", {500}};
    EXPECT_EQ(own_tensors(*load_with(tensors).drafter).size(), complete.size());
    tensors["mask_hidden"] = {"BF16", {256}};
    EXPECT_THAT(loading, is_refused_with("mask_hidden", "has no place"));
    for (const auto& [name, tensor] : complete) {
      tensors = complete;
      ++tensors[name].shape.back();
      EXPECT_THAT(loading, is_refused_with(name, "has shape"));
      tensors.erase(name);
      EXPECT_THAT(loading, is_refused_with(name, "is missing"));
    }
  }
}

TEST_F(Drafters, InfersWhatAConfidenceHeadReadsFromItsWidth) {
  Tensors tensors = own_tensors(read(kBlock, R"({"markov_rank": 64, "use_confidence_head": true})"));
  EXPECT_FALSE(blocks_of(*load_with(tensors).drafter).confidence->reads_markov);
  tensors["confidence_head.proj.weight"].shape = {1, 256 + 64};
  EXPECT_TRUE(blocks_of(*load_with(tensors).drafter).confidence->reads_markov);
}

TEST_F(Drafters, GivesEachRowOfAReducedHeadItsOwnToken) {
  Tensors tensors = own_tensors(read(kEagle, R"({"draft_vocab_size": 3})"));
  const auto loading = [&] { load_with(tensors); };
  EXPECT_THAT(loading, is_refused_with("d2t", "is missing"));
  tensors["d2t"] = offsets({0, 9, 497});
  EXPECT_THAT(load_with(tensors).drafter->head_tokens, ElementsAre(0, 10, 499));
  for (const std::vector<int32_t>& wrong : {std::vector{0, 9, 498}, {-1, 0, 0}, {1, 0, 0}}) {
    tensors["d2t"] = offsets(wrong);
    EXPECT_THAT(loading, is_refused_with("d2t", "500 tokens"));
  }
}

TEST_F(Drafters, FollowsTheTargetsQuantizationFlag) {
  write_config(own, kBlock, R"({"markov_rank": 64})");
  const Model model = load_model(
      folder.path(), {.quantize_fp8 = true, .dummy_weights = true, .drafter = DrafterSource{.folder = own.path()}});
  EXPECT_EQ(model.drafter->features.fuse->format, WeightFormat::kFp8Block);
  EXPECT_EQ(blocks_of(*model.drafter).layers[0].mlp.mlp.down.format, WeightFormat::kFp8Block);
  EXPECT_EQ(blocks_of(*model.drafter).markov->project.format, WeightFormat::kBFloat16);
}

class PublishedDrafters : public Drafters {
 protected:
  void SetUp() override {
    if (shared_ == nullptr) GTEST_SKIP() << "HEADRACE_SHARED_DIR is not set";
  }

  std::string published(const std::string& name) const {
    return std::string(MappedFile(std::filesystem::path(shared_) / "configs" / (name + ".json")).text());
  }

  Drafter read_for(const std::string& target, const std::string& name, std::string_view patch = "{}") const {
    configure(published(target));
    return read(published("drafters/" + name), patch);
  }

 private:
  const char* shared_ = std::getenv("HEADRACE_SHARED_DIR");
};

int64_t count_own_parameters(const Drafter& drafter) {
  int64_t parameters = 0;
  for (const auto& [name, tensor] : own_tensors(drafter)) parameters += tensor.elements();
  return parameters;
}

template <typename Attention>
float scale_of(const Drafter& drafter) {
  return std::get<Attention>(*attention_blocks(drafter).front()).scale;
}

TEST_F(PublishedDrafters, Eagle3FitsItsTargets) {
  const Drafter qwen = read_for("Qwen3-Next-80B-A3B-Instruct", "specforge-qwen3-next-80b-a3b-eagle3");
  EXPECT_THAT(tapped_inputs(qwen), ElementsAre(2, 24, 45));
  EXPECT_EQ(qwen.logits.head.rows, 32'000);
  EXPECT_EQ(qwen.head_tokens.size(), 32'000);

  const Drafter grouped = read_for("Kimi-K2.5", "torchspec-kimi-k2.5-eagle3");
  EXPECT_THAT(tapped_inputs(grouped), ElementsAre(2, 30, 58));
  EXPECT_FLOAT_EQ(scale_of<GroupedAttention>(grouped), 1 / std::sqrt(128.0F));

  const Drafter latent = read_for("Kimi-K2.5", "torchspec-kimi-k2.5-eagle3-mla");
  EXPECT_THAT(tapped_inputs(latent), ElementsAre(2, 30, 58));
  EXPECT_NEAR(scale_of<LatentAttention>(latent), 0.144680, 1e-6);
}

TEST_F(PublishedDrafters, DflashFitsItsTargets) {
  const Drafter qwen = read_for("Qwen3.5-35B-A3B", "specforge-qwen3.5-35b-a3b-dflash");
  EXPECT_THAT(tapped_inputs(qwen), ElementsAre(2, 11, 20, 29, 38));
  EXPECT_EQ(blocks_of(qwen).block_size, 16);
  EXPECT_FALSE(blocks_of(qwen).anchor_drafts);

  // Only a part of this config is known.
  const Drafter kimi =
      read_for("Kimi-K2.5", "z-lab-kimi-k2.5-dflash-partial",
               R"({"intermediate_size": 128, "rms_norm_eps": 1e-5, "rope_scaling": {"attention_factor": 1.5}})");
  EXPECT_FLOAT_EQ(scale_of<GroupedAttention>(kimi), 2.25F / std::sqrt(128.0F));
}

TEST_F(PublishedDrafters, DsparkFitsKimiK3) {
  const Drafter grouped = read_for("Kimi-K3", "specforge-kimi-k3-dspark");
  EXPECT_THAT(tapped_inputs(grouped), ElementsAre(8, 24, 52, 68, 84));
  EXPECT_TRUE(grouped.features.taps_mixes);
  EXPECT_NEAR(count_own_parameters(grouped), 2.25e9, 0.005e9);

  const Drafter latent = read_for("Kimi-K3", "inferact-kimi-k3-dspark");
  EXPECT_FALSE(latent.features.taps_mixes);
  EXPECT_EQ(own_tensors(latent).size(), 68 - 1);  // The files also have a copy of the embedding.
  EXPECT_THAT(masks_of(latent), Each(Pair(false, 0)));

  const Drafter preview = read_for("Kimi-K3", "inferact-kimi-k3.1-pro-dspark-preview");
  EXPECT_THAT(masks_of(preview), Each(Pair(true, 0)));
  EXPECT_FLOAT_EQ(scale_of<LatentAttention>(preview), 1 / std::sqrt(192.0F));
  for (const Drafter* drafter : {&grouped, &latent, &preview}) {
    EXPECT_TRUE(blocks_of(*drafter).anchor_drafts);
    EXPECT_EQ(drafter->max_drafts, 7);
  }
}

// Headrace has no Nemotron, so a Llama of its size stands in.
TEST_F(PublishedDrafters, NemotronsIsRefusedForItsWeightsAndNotForBeingCausal) {
  configure(kTarget, R"({"hidden_size": 2688, "vocab_size": 131072, "num_hidden_layers": 52})");
  const std::string config = published("drafters/nvidia-nemotron-3.5-lightning-dspark");
  EXPECT_THAT([&] { read(config); }, is_refused_with("W4A16_NVFP4"));
  EXPECT_THAT([&] { read(config, R"({"quantization_config": null})"); }, is_refused_with("attention_sink_bias"));
  const Drafter drafter =
      read(config, R"({"quantization_config": null, "dflash_config": {"attention_sink_bias": false}})");
  EXPECT_THAT(masks_of(drafter), Each(Pair(true, 1024)));
  EXPECT_THAT(tapped_inputs(drafter), ElementsAre(2, 6, 20, 30, 42, 52));
  EXPECT_FALSE(blocks_of(drafter).anchor_drafts);
}

TEST_F(PublishedDrafters, QwensHaveMtpHeads) {
  for (const auto& [name, has_experts] :
       {std::pair{"Qwen3-Next-80B-A3B-Instruct", true}, {"Qwen3.5-35B-A3B", true}, {"Qwen3.5-0.8B", false}}) {
    configure(published(name));
    const Model model = load_model(folder.path(), {.dummy_weights = true, .drafter = DrafterSource{}});
    EXPECT_EQ(std::holds_alternative<Experts>(std::get<ChainDrafter>(model.drafter->body).mlp), has_experts) << name;
    EXPECT_EQ(model.drafter->logits.head.name, model.logits.head.name);
  }
}

}  // namespace
}  // namespace headrace
