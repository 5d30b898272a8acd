#include "checkpoint/checkpoint.h"

#include <fmt/format.h>

#include "checkpoint/test_folder.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kHeader = R"({"__metadata__": {"format": "pt"},
  "a": {"dtype": "BF16", "shape": [2, 1], "data_offsets": [0, 4]},
  "b": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]},
  "count": {"dtype": "I8", "shape": [1], "data_offsets": [8, 9]}})";
constexpr std::string_view kData = "aaaabbbbc";

class CheckpointTest : public testing::Test {
 protected:
  void write_index(std::string_view map) const {
    folder.write("model.safetensors.index.json", fmt::format(R"({{"weight_map": {}}})", map));
  }
  auto opening() const {
    return [this] { const Checkpoint checkpoint(folder.path()); };
  }

  TestFolder folder;
};

TEST_F(CheckpointTest, AccountsForEveryTensor) {
  folder.write_safetensors("model.safetensors", kHeader, kData);
  Checkpoint checkpoint(folder.path());
  EXPECT_THAT([&] { checkpoint.check_all_used(); }, is_refused_with(R"(model.safetensors: tensor "a")", "2 more"));

  EXPECT_EQ(checkpoint.take("a", {2, 1}).dtype, DType::kBFloat16);
  EXPECT_EQ(*checkpoint.take("b", {1}).data, std::byte{'b'});
  EXPECT_THAT([&] { checkpoint.check_all_used(); }, is_refused_with(R"("count" has no place)"));

  checkpoint.spare("count");
  checkpoint.spare("absent");
  EXPECT_NO_THROW(checkpoint.check_all_used());
}

TEST_F(CheckpointTest, NamesATensorThatIsNotAsExpected) {
  folder.write_safetensors("model.safetensors", kHeader, kData);
  Checkpoint checkpoint(folder.path());
  EXPECT_THAT([&] { checkpoint.take("a", {1, 2}); }, is_refused_with(R"("a" has shape [2, 1])", "[1, 2]"));
  EXPECT_THAT([&] { checkpoint.take("count", {1}); }, is_refused_with(R"("count" has type "I8")"));
  EXPECT_THAT([&] { checkpoint.take("z", {3}); }, is_refused_with(R"("z" is missing)", "[3]"));
}

TEST_F(CheckpointTest, RefusesAFileCutAtAnyByte) {
  const fs::path path = folder.write_safetensors("model.safetensors", kHeader, kData);
  for (auto size = fs::file_size(path); size-- > 0;) {
    fs::resize_file(path, size);
    EXPECT_THAT(opening(), is_refused_with("model.safetensors", "cut short")) << size;
  }
}

TEST_F(CheckpointTest, RefusesHeadersThatDoNotAddUp) {
  for (const std::string_view entry : {
           R"(7)",
           R"({"shape": [1], "data_offsets": [0, 4]})",
           R"({"dtype": 4, "shape": [1], "data_offsets": [0, 4]})",
           R"({"dtype": "F32", "shape": [2], "data_offsets": [0, 4]})",
           R"({"dtype": "F32", "shape": [-1, -1], "data_offsets": [0, 4]})",
           R"({"dtype": "F32", "shape": [1.0], "data_offsets": [0, 4]})",
           R"({"dtype": "F32", "shape": [4611686018427387905], "data_offsets": [0, 4]})",  // 4 bytes, modulo 2^64.
           R"({"dtype": "F32", "shape": [1], "data_offsets": [0]})",
           R"({"dtype": "F32", "shape": [1], "data_offsets": [4, 0]})",
           R"({"dtype": "F32", "shape": [1], "data_offsets": [-4, 0]})",
           R"({"dtype": "F32", "shape": [1], "data_offsets": [18446744073709551612, 0]})",
           R"({"dtype": "F32", "shape": [1], "data_offsets": [6, 10]})",
       }) {
    folder.write_safetensors("model.safetensors", fmt::format(R"({{"a": {}}})", entry), kData);
    EXPECT_THAT(opening(), is_refused_with(R"(model.safetensors: tensor "a")")) << entry;
  }
}

TEST_F(CheckpointTest, RefusesFilesOfAnotherKind) {
  folder.write("model.safetensors", "<!DOCTYPE html><title>Sign in</title>");
  EXPECT_THAT(opening(), is_refused_with("model.safetensors: this is not a safetensors file"));
  folder.write("model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_THAT(opening(), is_refused_with("model.safetensors", "git lfs pull"));
  folder.write_safetensors("model.safetensors", "{]", "");
  EXPECT_THAT(opening(), is_refused_with("model.safetensors: the header is not a JSON object"));
}

TEST_F(CheckpointTest, ReadsTheShardsThatTheIndexNamesThroughLinks) {
  const TestFolder blobs;
  fs::create_symlink(blobs.write_safetensors("blob", kHeader, kData), folder.path() / "model-1-of-2.safetensors");
  folder.write_safetensors("any name", R"({"z": {"dtype": "F16", "shape": [], "data_offsets": [0, 2]}})", "zz");
  folder.write("stale.safetensors", "");
  write_index(R"({"a": "model-1-of-2.safetensors", "b": "model-1-of-2.safetensors", "z": "any name"})");
  Checkpoint checkpoint(folder.path());
  EXPECT_EQ(*checkpoint.take("a", {2, 1}).data, std::byte{'a'});
  EXPECT_EQ(checkpoint.take("z", {}).dtype, DType::kFloat16);
}

TEST_F(CheckpointTest, RefusesABadIndex) {
  folder.write_safetensors("one", kHeader, kData);
  folder.write_safetensors("two", kHeader, kData);
  write_index(R"({"a": "one", "b": "two"})");
  EXPECT_THAT(opening(), is_refused_with(R"(two: tensor "a" is also stored in)", "one"));
  write_index(R"({"a": "one", "b": "three"})");
  EXPECT_THAT(opening(), is_refused_with("three", "No such file"));
  write_index(R"({"a": 1})");
  EXPECT_THAT(opening(), is_refused_with("index.json", R"("a")"));
  write_index("[]");
  EXPECT_THAT(opening(), is_refused_with("index.json: weight_map"));
}

TEST_F(CheckpointTest, RefusesShardNamesThatLeaveTheFolder) {
  const TestFolder other;
  const fs::path outside = other.write_safetensors("shard", kHeader, kData);
  const fs::path relative = fs::relative(outside, folder.path());
  for (const fs::path& name : {outside, relative, "inner/.." / relative, fs::path()}) {
    write_index(fmt::format(R"({{"a": "{}"}})", name.string()));
    EXPECT_THAT(opening(), is_refused_with("is not inside the model's folder")) << name;
  }
}

TEST_F(CheckpointTest, SaysWhatAFolderHoldsInstead) {
  EXPECT_THAT(opening(), is_refused_with("has no weights in model.safetensors"));
  const fs::path pickle = folder.write("pytorch_model-00001-of-00002.bin", "");
  EXPECT_THAT(opening(), is_refused_with(".bin", "save the model as safetensors"));
  fs::remove(pickle);
  const fs::path gguf = folder.write("model-Q4_K_M.gguf", "");
  EXPECT_THAT([&] { read_model_config(folder.path()); }, is_refused_with("has no config.json", "GGUF"));
  EXPECT_THAT([&] { read_model_config(gguf); }, is_refused_with("model-Q4_K_M.gguf", "Not a directory"));
}

}  // namespace
}  // namespace headrace
