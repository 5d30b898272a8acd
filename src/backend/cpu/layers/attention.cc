#include "backend/cpu/kernels/attention.h"

#include <fmt/format.h>

#include <cmath>
#include <optional>
#include <utility>

#include "backend/cpu/kernels/vector.h"
#include "backend/cpu/layers/layer.h"
#include "core/error.h"

namespace headrace::cpu {
namespace {

static_assert(kPageTokenMultiple % kTileTokens == 0);

// Caches a pass's keys and values, and attends to each sequence's cache.
class PagedAttention {
 public:
  PagedAttention(const AttentionShape& shape, LayerSetup& setup)
      : cache_{.shape = shape,
               .dtype = setup.model.dtype,
               .page_bytes = setup.layout.page_bytes,
               .page_tokens = setup.layout.page_tokens},
        offset_(setup.layout.kv_offsets[setup.attention_blocks++]),
        out_(setup.add_buffer(shape.heads * shape.value_size)) {}

  const AttentionShape& shape() const { return cache_.shape; }

  // Calls `prepare(token, position)` for each token before its key is cached. Returns the heads' outputs.
  template <typename Prepare>
  Rows run(const Pass& pass, Executor& executor, Rows queries, Rows keys, Rows values, const Prepare& prepare) {
    split_at_tiles(pass);
    executor.pool().run(static_cast<int>(pieces_.size()), [&](int task, int /*thread*/) {
      const Segment& piece = pieces_[task];
      for (int i = 0; i < piece.tokens; ++i) prepare(piece.first_token + i, piece.position + i);
      append(cache_of(pass, piece), piece.position, piece.tokens, keys.from(piece.first_token),
             values.from(piece.first_token));
    });

    const Rows out = executor.rows(out_);
    divide_queries(pass, executor.pool().size(), queries, out);
    // From the back, so that the queries that see the most tokens start first.
    executor.pool().run(static_cast<int>(tasks_.size()), [&](int task, int thread) {
      const auto& [segment, some] = tasks_[tasks_.size() - 1 - task];
      attend(cache_of(pass, *segment), some, executor.workspace(thread));
    });
    return out;
  }

 private:
  KvCache cache_of(const Pass& pass, const Segment& segment) const {
    KvCache cache = cache_;
    cache.base = pass.arena + offset_;
    cache.pages = segment.row->kv_pages;
    return cache;
  }

  void split_at_tiles(const Pass& pass) {
    pieces_.clear();
    for (const Segment& segment : pass.segments) {
      for (int done = 0; done < segment.tokens; done += pieces_.back().tokens) {
        const int position = segment.position + done;
        const int tokens = std::min(segment.tokens - done, kTileTokens - position % kTileTokens);
        pieces_.push_back({segment.row, segment.first_token + done, tokens, position});
      }
    }
  }

  // A task's queries share each read of the cache, so tasks are only as small as it takes to use all threads.
  void divide_queries(const Pass& pass, int threads, Rows in, Rows out) {
    constexpr int kFewest = 6;
    const int most = std::clamp(ceil_div(pass.tokens * shape().heads, threads), kFewest, Workspace::kRows);
    tasks_.clear();
    for (const Segment& segment : pass.segments) {
      const int count = segment.tokens * (shape().heads / shape().kv_heads);
      for (int kv_head = 0; kv_head < shape().kv_heads; ++kv_head) {
        for (int first = 0; first < count; first += most) {
          tasks_.emplace_back(&segment, Queries{.kv_head = kv_head,
                                                .first = first,
                                                .count = std::min(most, count - first),
                                                .position = segment.position,
                                                .in = in.from(segment.first_token),
                                                .out = out.from(segment.first_token)});
        }
      }
    }
  }

  KvCache cache_;
  int64_t offset_;
  Buffer out_;
  std::vector<Segment> pieces_;
  std::vector<std::pair<const Segment*, Queries>> tasks_;
};

class GroupedAttentionLayer final : public Layer {
 public:
  GroupedAttentionLayer(const GroupedAttention& block, LayerSetup& setup)
      : Layer(block.norm),
        query_(block.query, setup),
        key_(block.key, setup),
        value_(block.value, setup),
        gate_(Projection::if_any(block.gate, setup)),
        output_(setup.weights.add(block.output)),
        query_norm_(block.query_norm),
        key_norm_(block.key_norm),
        rotated_pairs_(static_cast<int>(block.frequencies.size())),
        rotations_(setup.rotations),
        attention_({.heads = block.heads,
                    .kv_heads = block.kv_heads,
                    .key_size = block.head_size,
                    .value_size = block.head_size,
                    .scale = block.scale},
                   setup) {
    if (std::exchange(setup.rotated_frequencies, block.frequencies) != block.frequencies) {
      new_frequencies_ = block.frequencies;
    }
  }

 private:
  void add_output(const Pass& pass, Executor& executor) override {
    const Product query = query_.of(pass.input, pass.tokens, executor);
    const Product key = key_.of(pass.input, pass.tokens, executor);
    const Product value = value_.of(pass.input, pass.tokens, executor);
    executor.multiply({query, key, value});
    const Rows rotations = executor.rows(rotations_);
    const Rows mixed = attention_.run(pass, executor, query.out, key.out, value.out, [&](int token, int position) {
      update_rotation(position, rotations[token]);
      place_heads(query.out[token], attention_.shape().heads, query_norm_, rotations[token]);
      place_heads(key.out[token], attention_.shape().kv_heads, key_norm_, rotations[token]);
    });
    if (gate_) gate_heads(pass, executor, mixed);
    executor.multiply({pass.into_residual(output_, mixed)});
  }

  void gate_heads(const Pass& pass, Executor& executor, Rows mixed) const {
    const Product gate = gate_->of(pass.input, pass.tokens, executor);
    executor.multiply({gate});
    const size_t width = output_->inputs;
    executor.for_tokens(pass.tokens, [&](int token) { apply_sigmoid_gate({mixed[token], width}, gate.out[token]); });
  }

  void update_rotation(int position, float* rotation) const {
    const size_t half = new_frequencies_.size();
    for (size_t i = 0; i < half; ++i) {
      const float angle = static_cast<float>(position) * new_frequencies_[i];
      rotation[i] = std::cos(angle);
      rotation[half + i] = std::sin(angle);
    }
  }

  void place_heads(float* row, int heads, const std::optional<Norm>& norm, const float* rotation) const {
    const int size = attention_.shape().key_size;
    for (float* head = row; head < row + heads * size; head += size) {
      if (norm) norm->apply(head, head);
      rotate(head, rotation, rotated_pairs_);
    }
  }

  Projection query_, key_, value_;
  std::optional<Projection> gate_;
  const Matrix* output_;
  std::optional<Norm> query_norm_, key_norm_;
  int rotated_pairs_;
  Buffer rotations_;
  std::vector<float> new_frequencies_;  // Empty if an earlier layer leaves the right rotations.
  PagedAttention attention_;
};

// Attends in the latent space: the key half of `expand` is folded into the queries, and the value half applied last.
class LatentAttentionLayer final : public Layer {
  static constexpr int kLatent = LatentAttention::kLatentSize;
  static constexpr int kShared = LatentAttention::kSharedKeySize;
  static constexpr int kHead = LatentAttention::kHeadSize;
  static constexpr int kKey = LatentAttention::cached_values();

 public:
  LatentAttentionLayer(const LatentAttention& block, LayerSetup& setup)
      : Layer(block.norm),
        heads_(block.heads),
        query_(block.query, setup),
        compress_(block.compress, setup),
        latent_norm_(block.latent_norm),
        folded_(setup.add_buffer(heads_ * kKey)),
        mixed_(setup.add_buffer(heads_ * kHead)),
        attention_({.heads = heads_,
                    .kv_heads = 1,
                    .key_size = kKey,
                    .value_size = kLatent,
                    .values_in_keys = true,
                    .scale = block.scale},
                   setup) {
    for (int head = 0; head < heads_; ++head) {
      fold_keys_.push_back(setup.weights.add(block.expand, {2 * head * kHead, kHead, /*transposed=*/true}));
      expand_values_.push_back(setup.weights.add(block.expand, {(2 * head + 1) * kHead, kHead}));
    }
    output_ = setup.weights.add(block.output);
  }

 private:
  void add_output(const Pass& pass, Executor& executor) override {
    const Product query = query_.of(pass.input, pass.tokens, executor);
    const Product key = compress_.of(pass.input, pass.tokens, executor);
    executor.multiply({query, key});

    const Rows folded = executor.rows(folded_);
    multiply_heads(executor, fold_keys_, pass.tokens, query.out, kHead + kShared, folded, kKey);
    const Rows latents = attention_.run(pass, executor, folded, key.out, key.out, [&](int token, int /*position*/) {
      latent_norm_.apply(key.out[token], key.out[token]);
      for (int head = 0; head < heads_; ++head) {
        std::copy_n(query.out[token] + head * (kHead + kShared) + kHead, kShared,
                    folded[token] + head * kKey + kLatent);
      }
    });

    const Rows mixed = executor.rows(mixed_);
    multiply_heads(executor, expand_values_, pass.tokens, latents, kLatent, mixed, kHead);
    executor.multiply({pass.into_residual(output_, mixed)});
  }

  void multiply_heads(Executor& executor, const std::vector<const Matrix*>& matrices, int tokens, Rows in, int in_size,
                      Rows out, int out_size) {
    products_.clear();
    for (int head = 0; head < heads_; ++head) {
      products_.push_back({matrices[head], in.from(0, head * in_size), out.from(0, head * out_size), tokens});
    }
    executor.multiply(products_);
  }

  int heads_;
  Projection query_, compress_;
  Norm latent_norm_;
  Buffer folded_, mixed_;
  PagedAttention attention_;
  std::vector<const Matrix*> fold_keys_, expand_values_;
  const Matrix* output_ = nullptr;
  std::vector<Product> products_;
};

}  // namespace

std::unique_ptr<Layer> make_layer(const GroupedAttention& block, LayerSetup& setup) {
  if (block.head_size % 2 != 0 || block.head_size > Workspace::kMaxHeadSize) {
    throw SetupError(fmt::format("the CPU kernels take attention heads of an even size up to {}, not {}",
                                 Workspace::kMaxHeadSize, block.head_size));
  }
  return std::make_unique<GroupedAttentionLayer>(block, setup);
}

std::unique_ptr<Layer> make_layer(const LatentAttention& block, LayerSetup& setup) {
  return std::make_unique<LatentAttentionLayer>(block, setup);
}

}  // namespace headrace::cpu
