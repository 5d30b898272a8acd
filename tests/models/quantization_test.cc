#include <fmt/format.h>

#include "blocks/inventory.h"
#include "models/model_folder.h"

namespace headrace {
namespace {

using enum WeightFormat;

constexpr std::string_view kDeepSeek = R"("model_type": "deepseek_v3", "vocab_size": 500, "hidden_size": 256,
  "num_hidden_layers": 1, "rms_norm_eps": 1e-6, "max_position_embeddings": 4096, "num_attention_heads": 2,
  "q_lora_rank": 128, "first_k_dense_replace": 0, "n_routed_experts": 2, "num_experts_per_tok": 1,
  "n_shared_experts": 1, "moe_intermediate_size": 64, "routed_scaling_factor": 2.5)";

constexpr std::string_view kBlockFp8 = R"({"quant_method": "fp8", "weight_block_size": [128, 128]})";

const std::string kExpert = "model.layers.0.mlp.experts.1.up_proj.";

std::string compressed(std::string_view format, std::string_view weights) {
  return fmt::format(
      R"({{"quant_method": "compressed-tensors", "format": "{}", "config_groups": {{"g": {{"weights": {{{}}}}}}}}})",
      format, weights);
}

std::string config_with(std::string_view scheme, std::string_view model = kDeepSeek) {
  return fmt::format(R"({{{}, "quantization_config": {}}})", model, scheme);
}

std::string int4_config() { return config_with(compressed("pack-quantized", R"("num_bits": 4, "type": "int")")); }

class Quantized : public ModelFolder {
 protected:
  void expect_each_fault_named(const Tensors& complete) const {
    for (const auto& [name, tensor] : complete) {
      if (!name.starts_with(kExpert)) continue;
      Tensors tensors = complete;
      const auto loading = [&] { load(tensors); };
      ++tensors[name].shape.back();
      EXPECT_THAT(loading, is_refused_with(name, "has shape"));
      tensors[name] = {"F8_E5M2", tensor.shape};
      EXPECT_THAT(loading, is_refused_with(name, "has type"));
      tensors.erase(name);
      EXPECT_THAT(loading, is_refused_with(name, "is missing"));
    }
    Tensors tensors = complete;
    tensors[kExpert + "weight_zero_point"] = {"U8", {1}};
    EXPECT_THAT([&] { load(tensors); }, is_refused_with("weight_zero_point", "has no place"));
  }
};

TEST_F(Quantized, KeepsEachFormatPackedAndNamesEachFaultyTensor) {
  for (const auto& [config, format] : {
           std::pair{config_with(kBlockFp8), kFp8Block},
           {config_with(compressed("float-quantized", R"("strategy": "channel")")), kFp8Channel},
           {int4_config(), kInt4},
           {config_with(compressed("mxfp4-pack-quantized", R"("num_bits": 4, "type": "float")")), kMxfp4},
       }) {
    configure(config);
    const Tensors tensors = tensors_of(dummy());
    const Model model = load(tensors);
    const auto& experts = std::get<Experts>(model.blocks[1]);
    EXPECT_EQ(experts.routed[1].down.format, format);
    EXPECT_TRUE(is_packed(experts.routed[1].down));
    EXPECT_EQ(experts.shared->down.format, format == kFp8Block ? kFp8Block : kBFloat16);
    expect_each_fault_named(tensors);
  }
}

TEST_F(Quantized, TakesAScaleForEachTensorAndAStaticInputScale) {
  configure(config_with(R"({"quant_method": "fp8", "activation_scheme": "static"})"));
  Tensors tensors;
  for (const auto& [name, tensor] : tensors_of(dummy())) {
    if (name.ends_with("weight_scale_inv")) {
      const std::string module = name.substr(0, name.rfind('.'));
      tensors[module + ".weight_scale"] = {"BF16", {1}, "\x40\x40"};
      tensors[module + ".input_scale"] = {"F32", {}};
    } else {
      tensors[name] = tensor;
    }
  }
  const Model model = load(tensors);
  const Weight& weight = std::get<Experts>(model.blocks[1]).routed[0].down;
  std::vector<float> scales(2);
  read_scales(weight, 0, weight.rows, reinterpret_cast<std::byte*>(scales.data()));
  EXPECT_THAT(scales, testing::ElementsAre(3, 3));
  tensors.erase(kExpert + "input_scale");
  EXPECT_THAT([&] { load(tensors); }, is_refused_with(kExpert + "input_scale", "is missing"));
}

TEST_F(Quantized, RefusesTensorsThatContradictEachOtherOrTheConfig) {
  configure(int4_config());
  Tensors tensors = tensors_of(dummy());
  const auto loading = [&] { load(tensors); };
  tensors[kExpert + "weight_shape"].content[0] = 1;
  EXPECT_THAT(loading, is_refused_with(kExpert + "weight_shape", "holds [1, 256]"));

  configure(config_with(kBlockFp8));
  tensors = tensors_of(dummy());
  tensors[kExpert + "weight"].type = "BF16";
  EXPECT_THAT(loading, is_refused_with(kExpert + "weight", "both or neither"));
  configure(config_with("null"));
  EXPECT_THAT(loading, is_refused_with("has type \"F8_E4M3\""));
}

TEST_F(Quantized, WidensAMatrixOnlyIfMovingItsRowsWouldMixBlocks) {
  constexpr std::string_view kLlama4 = R"("model_type": "llama4_text", "vocab_size": 500, "hidden_size": 256,
    "num_hidden_layers": 1, "rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "num_attention_heads": 2,
    "use_qk_norm": false, "moe_layers": [], "intermediate_size_mlp": 128)";
  for (const int head_size : {128, 256}) {
    configure(config_with(kBlockFp8, kLlama4), fmt::format(R"({{"head_dim": {}}})", head_size));
    EXPECT_EQ(std::get<GroupedAttention>(load(tensors_of(dummy())).blocks[0]).query.format,
              head_size == 128 ? kFp8Block : kBFloat16);
  }
}

TEST_F(Quantized, RefusesOtherSchemesByName) {
  for (const auto& [patch, message] : std::initializer_list<std::pair<const char*, const char*>>{
           {R"({"quant_method": "awq"})", R"(quant_method is "awq")"},
           {R"({"quant_method": "fp8", "fmt": "e5m2"})", "fmt"},
           {R"({"quant_method": "fp8", "weight_block_size": [64, 64]})", "weight_block_size"},
           {R"({"format": "nvfp4-pack-quantized"})", R"(format is "nvfp4-pack-quantized")"},
           {R"({"kv_cache_scheme": {"num_bits": 8}})", "kv_cache_scheme"},
           {R"({"transform_config": {"config_groups": {}}})", "transform_config"},
           {R"({"sparsity_config": {"format": "sparse-24-bitmask"}})", "sparsity_config.format"},
           {R"({"config_groups": {"h": {}}})", "config_groups"},
           {R"({"config_groups": {"g": {"input_activations": {}}}})", "input_activations"},
           {R"({"config_groups": {"g": {"weights": {"num_bits": 8}}}})", "num_bits"},
           {R"({"config_groups": {"g": {"weights": {"group_size": 128}}}})", "group_size"},
           {R"({"config_groups": {"g": {"weights": {"symmetric": false}}}})", "symmetric"},
           {R"({"config_groups": {"g": {"weights": {"actorder": "group"}}}})", "actorder"},
       }) {
    configure(int4_config(), fmt::format(R"({{"quantization_config": {}}})", patch));
    EXPECT_THAT([&] { dummy(); }, is_refused_with("config.json: quantization_config.", message)) << patch;
  }
}

TEST_F(Quantized, RefusesDeepSeekSettingsByName) {
  expect_refusals(
      config_with(kBlockFp8),
      {
          {R"({"scoring_func": "softmax"})", "scoring_func"},
          {R"({"topk_method": "greedy"})", "topk_method"},
          {R"({"n_routed_experts": 8, "n_group": 3})", "n_group"},
          {R"({"n_routed_experts": 8, "n_group": 4, "topk_group": 1, "num_experts_per_tok": 3})",
           "num_experts_per_tok"},
          {R"({"rope_scaling": {"type": "llama3"}})", "rope_scaling.type"},
          {R"({"rope_scaling": {"type": "yarn", "mscale": 1, "mscale_all_dim": 2}})", "rope_scaling.mscale"},
      });
}

}  // namespace
}  // namespace headrace
