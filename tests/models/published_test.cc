// The published configs, against the totals of the real files.
#include <algorithm>
#include <cmath>

#include "blocks/cache_layout.h"
#include "blocks/cost.h"
#include "blocks/inventory.h"
#include "core/mapped_file.h"
#include "delta_rule/page.h"
#include "models/model_folder.h"

namespace headrace {
namespace {

using testing::ElementsAre;

int64_t count_parameters(const Model& model) {
  int64_t parameters = 0;
  for (const Weight* weight : weights_of(model)) parameters += weight->size();
  return parameters;
}

int64_t sum(const Tensors& tensors, int64_t (TensorType::*measure)() const) {
  int64_t total = 0;
  for (const auto& [name, tensor] : tensors) total += (tensor.*measure)();
  return total;
}

class Published : public ModelFolder {
 protected:
  void SetUp() override {
    if (shared_ == nullptr) GTEST_SKIP() << "HEADRACE_SHARED_DIR is not set";
  }

  void use_config(const std::string& name, std::string_view patch = "{}") const {
    configure(MappedFile(std::filesystem::path(shared_) / "configs" / (name + ".json")).text(), patch);
  }

  // Loads the tensors, which must stay as compact as they are on disk, and as compact as dummy weights are.
  Model load_compactly(const Tensors& tensors) const {
    Model model = load(tensors);
    const int64_t resident = resident_bytes_of(model);
    EXPECT_NEAR(static_cast<double>(resident) / static_cast<double>(sum(tensors, &TensorType::bytes)), 1, 0.03);
    EXPECT_EQ(resident, resident_bytes_of(dummy()));
    return model;
  }

 private:
  const char* shared_ = std::getenv("HEADRACE_SHARED_DIR");
};

TEST_F(Published, KimiK3HasItsTotals) {
  constexpr int64_t kVisionParameters = 447'358'976;
  use_config("Kimi-K3");
  Tensors tensors = tensors_of(dummy());
  for (auto& [name, tensor] : tensors) {
    if (name.ends_with("A_log")) tensor.shape = {128};
    for (const char* suffix : {"A_log", "dt_bias", "conv1d.weight", "o_norm.weight", "correction_bias"}) {
      if (name.ends_with(suffix)) tensor.type = "F32";
    }
  }
  EXPECT_EQ(sum(tensors, &TensorType::bytes) + 2 * kVisionParameters, 1'560'860'324'864);
  const Model model = load_compactly(tensors);
  EXPECT_EQ(count_parameters(model) + int64_t{69} * (128 - 96), 2'779'484'478'208);
  EXPECT_EQ(model.mixes.size(), model.blocks.size() + 1);
  EXPECT_EQ(std::ranges::count(model.mixes, true, &ResidualMix::saves), 8);
}

TEST_F(Published, KimiK25HasItsTotals) {
  constexpr int64_t kVisionParameters = 471'143'920;
  use_config("Kimi-K2.5");
  const Tensors tensors = tensors_of(dummy());
  EXPECT_EQ(sum(tensors, &TensorType::elements) + kVisionParameters, 170'738'182'128);
  const Model model = load_compactly(tensors);
  EXPECT_EQ(count_parameters(model), 1'026'408'232'448);
  EXPECT_NEAR(std::get<LatentAttention>(model.blocks[0]).scale, 0.144680, 1e-6);
}

TEST_F(Published, KimiK2HasItsTotals) {
  use_config("Kimi-K2-Instruct");
  const Model shapes = dummy();
  Tensors tensors = tensors_of(shapes);
  for (size_t layer = 0; layer < 61; ++layer) {
    Weight expand = std::get<LatentAttention>(shapes.blocks[2 * layer]).expand;
    expand.format = WeightFormat::kFp8Block;
    add_tensors(tensors, expand);
    tensors["model.layers." + std::to_string(layer) + ".self_attn.rotary_emb.inv_freq"] = {"BF16", {56}};
  }
  EXPECT_EQ(tensors.size(), 139'644);
  EXPECT_EQ(sum(tensors, &TensorType::elements), 1'026'470'731'056);
  const Model model = load_compactly(tensors);
  EXPECT_EQ(count_parameters(model), 1'026'408'232'448);

  const auto& attention = std::get<LatentAttention>(model.blocks[0]);
  EXPECT_NEAR(attention.scale, 0.130861, 1e-6);
  EXPECT_FLOAT_EQ(attention.frequencies[19], std::pow(50'000.0F, -19.0F / 32));
  EXPECT_FLOAT_EQ(attention.frequencies[20], std::pow(50'000.0F, -20.0F / 32) / 32);
}

TEST_F(Published, MaverickHasItsTotals) {
  use_config("Llama-4-Maverick-17B-128E-Instruct-FP8");
  const Model model = load_compactly(tensors_of(dummy()));
  EXPECT_EQ(count_parameters(model), 400'711'848'960);
  EXPECT_EQ(count_expert_blocks(model), 24);
  for (size_t layer = 0; layer < 48; ++layer) {
    const auto& attention = std::get<GroupedAttention>(model.blocks[2 * layer]);
    const bool is_global = layer % 4 == 3;
    EXPECT_EQ(attention.chunk, is_global ? 0 : 8192);
    EXPECT_EQ(attention.frequencies.empty(), is_global);
    EXPECT_EQ(attention.temperature.has_value(), is_global);
  }
}

TEST_F(Published, QwenTextModelsHaveTheirTotals) {
  for (const auto& [name, parameters] : {std::pair<const char*, int64_t>{"Qwen3-Next-80B-A3B-Instruct", 79'674'391'296},
                                         {"Qwen3.5-35B-A3B", 34'660'610'688},
                                         {"Qwen3.5-0.8B", 752'393'024}}) {
    use_config(name);
    EXPECT_EQ(count_parameters(dummy()), parameters) << name;
  }
}

TEST_F(Published, QwensFp8ReleasesLeaveTheGatesUnquantised) {
  for (const char* name : {"Qwen3-Next-80B-A3B-Instruct", "Qwen3.5-35B-A3B"}) {
    use_config(name, R"({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})");
    const Model model = dummy();
    const auto& rule = std::get<DeltaRule>(model.blocks[0]);
    EXPECT_EQ(rule.value.format, WeightFormat::kFp8Block);
    EXPECT_EQ(rule.beta.format, WeightFormat::kBFloat16);
  }
}

TEST_F(Published, KimiLinearHasItsTotals) {
  use_config("Kimi-Linear-48B-A3B-Instruct");
  const Model model = load_compactly(tensors_of(dummy()));
  EXPECT_EQ(weights_of(model).size(), 20'493);
  EXPECT_EQ(count_parameters(model), 49'122'681'728);
  EXPECT_EQ(model.max_positions, 1'048'576);
  EXPECT_EQ(lay_out_cache(model).page_tokens, 320);

  std::vector<int> attention_layers;
  for (int layer = 0; layer < 27; ++layer) {
    if (std::holds_alternative<LatentAttention>(model.blocks[2 * layer])) attention_layers.push_back(layer);
  }
  EXPECT_THAT(attention_layers, ElementsAre(3, 7, 11, 15, 19, 23, 26));
}

// Rolling back takes the ring and the longer window, whatever the number of drafts. Without them a sequence would keep
// the matrices and the inputs that the next convolution reads.
TEST_F(Published, RollingBackTakesUnderAThirdOfAState) {
  using namespace delta_rule;
  for (const auto& [name, share] : {std::pair{"Kimi-Linear-48B-A3B-Instruct", 0.274}, {"Qwen3.5-35B-A3B", 0.246}}) {
    use_config(name);
    const Model model = dummy();
    double bare = 0;
    for (const Block& block : model.blocks) {
      const auto* rule = std::get_if<DeltaRule>(&block);
      if (rule == nullptr) continue;
      const PageLayout page{rule->heads, rule->key_heads};
      bare += static_cast<double>(page.rings_offset() +
                                  int64_t{kFilterTaps - 1} * page.window_channels() * size_of(model.dtype));
    }
    const CacheLayout layout = lay_out_cache(model);
    EXPECT_NEAR(static_cast<double>(layout.state_pages * layout.page_bytes) / bare - 1, share, 0.001) << name;
  }
}

// The expected figures were derived apart from this code, for an H100 that reads 3.22 TB/s and multiplies at
// 781 TFLOP/s in BF16 and 1,353 in FP8.
TEST_F(Published, KimiLinearCostsWhatItsShapeImplies) {
  use_config("Kimi-Linear-48B-A3B-Instruct");
  const Model model = dummy(/*quantize=*/true);
  const auto tokens_per_second = [&](int streams, int context) {
    return streams * 3.22e12 / decode_bytes(model, streams, context, expected_distinct_experts(model, streams));
  };
  EXPECT_NEAR(expected_distinct_experts(model, 64), 222, 0.5);
  EXPECT_NEAR(tokens_per_second(1, 1024), 898, 18);
  EXPECT_NEAR(tokens_per_second(1, 131'072), 694, 14);
  EXPECT_NEAR(tokens_per_second(64, 1024), 4210, 84);
  const PrefillFlops flops = prefill_flops(model, 8192);
  EXPECT_NEAR(flops.bf16 / 781e12 + flops.fp8 / 1353e12, 0.040, 0.002);
}

}  // namespace
}  // namespace headrace
