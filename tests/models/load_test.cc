#include "models/load.h"

#include <cmath>
#include <numeric>
#include <set>

#include "blocks/cost.h"
#include "blocks/inventory.h"
#include "models/model_folder.h"

namespace headrace {
namespace {

using testing::ElementsAre;

constexpr std::string_view kKimiLinear = R"({
  "model_type": "kimi_linear", "vocab_size": 500, "hidden_size": 256, "num_hidden_layers": 2, "rms_norm_eps": 1e-5,
  "model_max_length": 4096, "eos_token_id": 2, "num_attention_heads": 2, "intermediate_size": 128,
  "linear_attn_config": {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 2},
  "num_experts": 4, "num_experts_per_token": 2, "num_shared_experts": 1, "moe_intermediate_size": 64,
  "routed_scaling_factor": 2.5})";

constexpr std::string_view kLlama = R"({
  "model_type": "llama", "vocab_size": 500, "hidden_size": 256, "num_hidden_layers": 1, "rms_norm_eps": 1e-5,
  "max_position_embeddings": 4096, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 128})";

constexpr std::string_view kQwen3Next = R"({
  "model_type": "qwen3_next", "vocab_size": 500, "hidden_size": 256, "num_hidden_layers": 4, "rms_norm_eps": 1e-6,
  "max_position_embeddings": 4096, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 128,
  "linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_experts": 4, "num_experts_per_tok": 2,
  "moe_intermediate_size": 64})";

double deviation(const Weight& weight) {
  std::vector<float> values(weight.size());
  read_floats(weight, 0, weight.size(), values.data());
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / std::ssize(values));
}

using LoadTest = ModelFolder;

TEST_F(LoadTest, NamesAnyTensorThatIsDroppedRenamedOrReshaped) {
  for (const std::string_view base : {kKimiLinear, kLlama}) {
    configure(base);
    const Tensors complete = tensors_of(dummy());
    EXPECT_EQ(weights_of(load(complete)).size(), complete.size());
    for (const auto& [name, tensor] : complete) {
      Tensors tensors = complete;
      const auto loading = [&] { load(tensors); };
      ++tensors[name].shape.back();
      EXPECT_THAT(loading, is_refused_with(name, "has shape"));
      tensors.erase(name);
      EXPECT_THAT(loading, is_refused_with(name, "is missing"));
      tensors["renamed"] = tensor;
      EXPECT_THAT(loading, is_refused_with(name, "is missing"));
    }
  }
}

TEST_F(LoadTest, NamesAnAddedTensorUnlessItIsKnownToBeSpare) {
  configure(kLlama, R"({"tie_word_embeddings": true})");
  Tensors tensors = tensors_of(dummy());
  EXPECT_EQ(load(tensors).logits.head.name, "model.embed_tokens.weight");
  tensors["lm_head.weight"] = {"BF16", {500, 256}};
  tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = {"F32", {32}};
  EXPECT_EQ(load(tensors).logits.head.name, "model.embed_tokens.weight");
  tensors["model.layers.0.self_attn.q_proj.bias"] = {"BF16", {256}};
  EXPECT_THAT([&] { load(tensors); }, is_refused_with("q_proj.bias", "has no place"));
}

TEST_F(LoadTest, RefusesKimiSettingsByName) {
  expect_refusals(
      kKimiLinear,
      {
          {R"({"model_type": "kimi_vl"})", R"(model_type is "kimi_vl", but Headrace supports only "deepseek_v3", )"},
          {R"({"hidden_act": "gelu"})", "hidden_act"},
          {R"({"hidden_act": "situ"})", "activation_situ_beta is missing"},
          {R"({"kv_lora_rank": 256})", "kv_lora_rank"},
          {R"({"mla_use_nope": false})", "mla_use_nope"},
          {R"({"attn_res_block_size": 0})", "attn_res_block_size"},
          {R"({"routed_expert_hidden_size": 128})", "latent_moe_use_norm"},
          {R"({"num_expert_group": 3})", "num_expert_group"},
          {R"({"num_experts_per_token": 5})", "num_experts_per_token"},
          {R"({"moe_router_activation_func": "softmax"})", "moe_router_activation_func"},
          {R"({"layer_types": ["linear_attention"]})", "layer_types"},
          {R"({"linear_attn_config": {"gate_lower_bound": 5.0}})", "linear_attn_config.gate_lower_bound"},
          {R"({"linear_attn_config": {"head_dim": 64}})", "linear_attn_config.head_dim"},
          {R"({"linear_attn_config": {"kda_layers": [0]}})", "linear_attn_config.kda_layers"},
          {R"({"linear_attn_config": {"kda_layers": [1, 2]}})", "linear_attn_config.kda_layers"},
      });
}

TEST_F(LoadTest, RefusesDenseSettingsByName) {
  expect_refusals(kLlama,
                  {
                      {R"({"attention_bias": true})", "attention_bias"},
                      {R"({"mlp_bias": true})", "mlp_bias"},
                      {R"({"sliding_window": 4096})", "sliding_window"},
                      {R"({"model_type": "qwen3", "use_sliding_window": true})", "use_sliding_window"},
                      {R"({"model_type": "qwen3", "layer_types": ["sliding_attention"]})", "layer_types"},
                      {R"({"rope_scaling": {"type": "yarn", "factor": 4}})", R"(rope_scaling.type is "yarn")"},
                      {R"({"rope_parameters": {"rope_type": "linear"}})", R"(rope_parameters.rope_type is "linear")"},
                      {R"({"rope_scaling": {"rope_type": "llama3"}})", "original_max_position_embeddings is missing"},
                      {R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
                      {R"({"num_key_value_heads": 3})", "num_key_value_heads"},
                      {R"({"head_dim": 63})", "head_dim"},
                      {R"({"hidden_size": null})", "hidden_size is missing"},
                      {R"({"num_hidden_layers": 2000000000})", "num_hidden_layers"},
                  });
}

TEST_F(LoadTest, RefusesQwenHybridSettingsByName) {
  expect_refusals(kQwen3Next, {
                                  {R"({"linear_key_head_dim": 64})", "linear_key_head_dim"},
                                  {R"({"linear_num_key_heads": 3})", "linear_num_key_heads"},
                                  {R"({"attn_output_gate": false})", "attn_output_gate"},
                                  {R"({"output_gate_type": "sigmoid"})", "output_gate_type"},
                                  {R"({"partial_rotary_factor": 0.3})", "partial_rotary_factor"},
                                  {R"({"partial_rotary_factor": 2})", "partial_rotary_factor"},
                                  {R"({"model_type": "qwen3_5_moe", "norm_topk_prob": false})", "norm_topk_prob"},
                                  {R"({"model_type": "qwen3_5", "text_config": {"quantization_config": {}}})",
                                   "text_config.quantization_config"},
                              });
}

TEST_F(LoadTest, FollowsQwensLayerSettings) {
  configure(kQwen3Next, R"({"decoder_sparse_step": 2, "mlp_only_layers": [1], "partial_rotary_factor": 0.5})");
  const Model model = dummy();
  EXPECT_EQ(count_expert_blocks(model), 1);
  EXPECT_TRUE(std::holds_alternative<Experts>(model.blocks[7]));
  EXPECT_EQ(std::get<GroupedAttention>(model.blocks[6]).frequencies.size(), 64);
}

TEST_F(LoadTest, FollowsTheExpertSettings) {
  configure(kKimiLinear, R"({"first_k_dense_replace": 0, "moe_renormalize": false, "num_shared_experts": 0})");
  const Model model = dummy();
  EXPECT_EQ(count_expert_blocks(model), 2);
  const auto& experts = std::get<Experts>(model.blocks[1]);
  EXPECT_FALSE(experts.renormalize);
  EXPECT_FALSE(experts.shared);
}

TEST_F(LoadTest, EqualLlama3FactorsMakeAStep) {
  configure(kLlama, R"({"head_dim": 4, "rope_theta": 100, "rope_scaling": {"rope_type": "llama3", "factor": 8,
      "low_freq_factor": 1, "high_freq_factor": 1, "original_max_position_embeddings": 32}})");
  EXPECT_THAT(std::get<GroupedAttention>(dummy().blocks[0]).frequencies, ElementsAre(1, 0.1F / 8));
}

TEST_F(LoadTest, QuantisesAllButTheSensitiveMatrices) {
  configure(kKimiLinear);
  const Model model = dummy(/*quantize=*/true);
  std::set<std::string> exact;
  for (const Weight* weight : weights_of(model)) {
    if (weight->format == WeightFormat::kBFloat16) exact.insert(weight->name);
    EXPECT_EQ(weight->format == WeightFormat::kFloat32, weight->rows == 1 || weight->name.ends_with("conv1d.weight"))
        << weight->name;
  }
  EXPECT_THAT(exact,
              ElementsAre("lm_head.weight", "model.embed_tokens.weight", "model.layers.0.self_attn.f_b_proj.weight",
                          "model.layers.0.self_attn.g_b_proj.weight", "model.layers.1.block_sparse_moe.gate.weight",
                          "model.layers.1.self_attn.kv_b_proj.weight"));
}

TEST_F(LoadTest, DummyWeightsAreDistinctAndLetTheEmbeddingDominate) {
  configure(kKimiLinear);
  const Model model = dummy();
  std::set<uint64_t> seeds;
  for (const Weight* weight : weights_of(model)) {
    EXPECT_TRUE(seeds.insert(std::get<RandomValues>(weight->values).seed).second) << weight->name;
  }
  const auto& rule = std::get<DeltaRule>(model.blocks[0]);
  EXPECT_NEAR(deviation(model.embedding.table), 1, 0.01);
  EXPECT_NEAR(deviation(rule.query) * std::sqrt(rule.query.cols), 1, 0.01);
  EXPECT_LT(deviation(rule.output) * std::sqrt(rule.output.cols), 0.15);
}

TEST_F(LoadTest, ReadsTheGenerationConfig) {
  configure(kKimiLinear);
  EXPECT_FALSE(load_generation_defaults(folder.path()).temperature);

  folder.write("generation_config.json", R"({"eos_token_id": [7, 2, 500], "temperature": 0.6, "top_k": 20})");
  EXPECT_THAT(dummy().end_tokens, ElementsAre(2, 7));
  const GenerationDefaults defaults = load_generation_defaults(folder.path());
  EXPECT_EQ(defaults.temperature, 0.6F);
  EXPECT_EQ(defaults.top_k, 20);
  EXPECT_FALSE(defaults.top_p);

  folder.write("generation_config.json", R"({"top_p": 95})");
  EXPECT_THAT([&] { load_generation_defaults(folder.path()); }, is_refused_with("generation_config.json: top_p is 95"));
}

}  // namespace
}  // namespace headrace
