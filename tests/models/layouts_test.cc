// The published configs at every degree of parallelism.
#include <fmt/format.h>

#include <algorithm>
#include <tuple>

#include "backend/backend.h"
#include "blocks/inventory.h"
#include "blocks/shard.h"
#include "core/mapped_file.h"
#include "models/model_folder.h"

namespace headrace {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

struct Release {
  std::string name;
  int most_members;          // The largest power of two that divides its heads, up to 32.
  std::string drafter = {};  // Its config, or "mtp".
  std::string overrides = "{}";
};

const std::vector<Release> kReleases = {
    {"Kimi-Linear-48B-A3B-Instruct", 32},
    {"Kimi-K3", 32, "inferact-kimi-k3-dspark"},
    {"Kimi-K3", 32, "specforge-kimi-k3-dspark"},
    {"Kimi-K2-Instruct", 32},
    {"Kimi-K2.5", 32, "torchspec-kimi-k2.5-eagle3"},
    {"Kimi-K2.5", 32, "torchspec-kimi-k2.5-eagle3-mla"},
    {"Llama-4-Maverick-17B-128E-Instruct-FP8", 8},
    {"Qwen3-Next-80B-A3B-Instruct", 16, "mtp"},
    {"Qwen3-Next-80B-A3B-Instruct", 16, "specforge-qwen3-next-80b-a3b-eagle3"},
    {"Qwen3.5-35B-A3B", 16, "specforge-qwen3.5-35b-a3b-dflash"},
    {"Qwen3.5-35B-A3B", 16, "mtp",
     R"({"text_config": {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}})"}};

class Layouts : public ModelFolder {
 protected:
  void SetUp() override {
    if (shared_ == nullptr) GTEST_SKIP() << "HEADRACE_SHARED_DIR is not set";
  }

  // Four layers have every kind of block.
  Model first_layers(const Release& release) const {
    constexpr size_t kBlocks = 8;
    configure(config(release.name));
    LoadOptions options{.dummy_weights = true, .overrides = release.overrides};
    const TestFolder drafter_folder;
    if (!release.drafter.empty()) options.drafter.emplace();
    if (options.drafter && release.drafter != "mtp") {
      write_config(drafter_folder, config("drafters/" + release.drafter));
      options.drafter->folder = drafter_folder.path();
    }
    Model model = load_model(folder.path(), options);
    model.blocks.resize(kBlocks);
    model.mixes.resize(std::min(model.mixes.size(), kBlocks + 1));
    return model;
  }

 private:
  std::string config(const std::string& name) const {
    return std::string(MappedFile(std::filesystem::path(shared_) / "configs" / (name + ".json")).text());
  }

  const char* shared_ = std::getenv("HEADRACE_SHARED_DIR");
};

// Each of its blocks of scales is one of the whole weight's, or lies within one.
bool keeps_scale_blocks(const Weight* weight) {
  const auto fits = [](int first, int size) {
    return first % kScaleBlock == 0 || first % kScaleBlock + size <= kScaleBlock;
  };
  const WeightSlice slice = weight->in_whole();
  return weight->format != WeightFormat::kFp8Block ||
         (fits(slice.first_row, weight->rows) && fits(slice.first_col, weight->cols));
}

auto shapes_of(const Model& model) {
  std::vector<std::tuple<int, int, WeightFormat>> shapes;
  for (const Weight* weight : weights_of(model)) shapes.emplace_back(weight->rows, weight->cols, weight->format);
  return shapes;
}

void expect_to_suit_the_kernels(const Model& model, const RankLayout& layout) {
  SCOPED_TRACE(fmt::format("tp {} x dp {}, experts split: {}", layout.tensor, layout.data, layout.split_experts));
  const Model last = shard(model, {layout, layout.ranks() - 1});
  EXPECT_TRUE(shapes_of(last) == shapes_of(shard(model, {layout, 0})));
  EXPECT_TRUE(std::ranges::all_of(weights_of(last), keeps_scale_blocks));
  if constexpr (HEADRACE_CUDA != 0) {
    const MemoryNeeds needs = measure_backend(Device::kCuda, last, {.max_drafts = kMaxDrafts});
    EXPECT_GE(needs.weight_bytes, resident_bytes_of(last));
  }
}

TEST_F(Layouts, SuitTheScaleBlocksAndTheKernelsOrAreRefused) {
  for (const Release& release : kReleases) {
    SCOPED_TRACE(release.name + " " + release.drafter);
    const Model model = first_layers(release);
    for (int tensor = 1; tensor <= release.most_members; tensor *= 2) {
      for (const bool split_experts : {false, true}) {
        for (const int data : {1, 4}) expect_to_suit_the_kernels(model, {tensor, data, split_experts});
      }
    }
    EXPECT_THAT([&] { shard(model, {{.tensor = 7}}); }, is_refused_with("heads do not divide among 7 ranks"));
  }
}

TEST_F(Layouts, RefusalsNameLayoutsThatWork) {
  const auto refusal = [](const Model& model, RankLayout layout) {
    return [&model, layout] { shard(model, {layout}); };
  };
  const Model maverick = first_layers({"Llama-4-Maverick-17B-128E-Instruct-FP8"});
  EXPECT_THAT(refusal(maverick, {16}), is_refused_with("The model cannot run with -tp 16: 40 attention heads do not "
                                                       "divide among 16 ranks. Use -tp 8 -dp 2, or -tp 4 -dp 4, or"));
  EXPECT_THAT(refusal(maverick, {5}), is_refused_with("8 key heads can be neither divided among 5 ranks nor repeated. "
                                                      "Use -tp 1 -dp 5, or -tp 4, or -tp 8."));
  EXPECT_THAT(refusal(maverick, {8, 32, true}),
              is_refused_with("128 experts are too few for 256 ranks. Use -tp 8 -dp 32, or"));
  EXPECT_THAT(refusal(first_layers({"Qwen3.5-0.8B"}), {2, 1, true}),
              is_refused_with("it has no experts to split. Use -tp 2, or"));
}

TEST_F(Layouts, CachesAreDescribedAlikeInEveryShard) {
  using enum BlockCache::Kind;
  const Model model = first_layers({"Qwen3.5-35B-A3B", 16, "mtp"});
  for (const RankLayout& layout : {RankLayout{}, {.tensor = 8}}) {
    EXPECT_THAT(block_caches(shard(model, {layout})),
                ElementsAre(FieldsAre(kState, 0, 32, 16, 128, false), FieldsAre(kState, 1, 32, 16, 128, false),
                            FieldsAre(kState, 2, 32, 16, 128, false), FieldsAre(kGrouped, 0, 2, 2, 256, false),
                            FieldsAre(kGrouped, 1, 2, 2, 256, false)));
  }
  EXPECT_THAT(held_heads(32, 8, 5), FieldsAre(20, 4));
  EXPECT_THAT(held_heads(2, 8, 5), FieldsAre(1, 1));
}

}  // namespace
}  // namespace headrace
