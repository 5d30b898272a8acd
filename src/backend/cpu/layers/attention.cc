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

// Caches a pass's keys and values, and attends to each sequence's cache. A chunk is cached like a sequence of its own.
class PagedAttention {
 public:
  PagedAttention(const AttentionShape& shape, bool is_chunked, Sight sight, LayerSetup& setup)
      : sight_(sight),
        chunks_(is_chunked ? setup.layout.chunks : std::nullopt),
        cache_{.shape = shape,
               .dtype = setup.model.dtype,
               .page_bytes = setup.layout.page_bytes,
               .page_tokens = chunks_ ? chunks_->page_tokens : setup.layout.page_tokens},
        offset_(setup.layout.kv_offsets[setup.attention_blocks++]),
        out_(setup.add_buffer(shape.heads * shape.value_size)) {}

  const AttentionShape& shape() const { return cache_.shape; }

  // Calls `prepare(token, position)` for each token before its key is cached.
  template <typename Prepare>
  void store(const Pass& pass, Executor& executor, Rows keys, Rows values, const Prepare& prepare) {
    split_at_tiles(pass);
    executor.pool().run(static_cast<int>(pieces_.size()), [&](int task, int /*thread*/) {
      const Segment& piece = pieces_[task];
      for (int i = 0; i < piece.tokens; ++i) prepare(piece.first_token + i, piece.position + i);
      append(cache_of(pass, piece), cached_before(piece.position), piece.tokens, keys.from(piece.first_token),
             values.from(piece.first_token));
    });
  }

  // Returns the heads' outputs, for a pass that has been stored.
  Rows mix(const Pass& pass, Executor& executor, Rows queries) {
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
  int cached_before(int position) const { return chunks_ ? chunks_->offset_of(position) : position; }

  KvCache cache_of(const Pass& pass, const Segment& segment) const {
    KvCache cache = cache_;
    cache.base = pass.arena + offset_;
    cache.pages = chunks_ ? segment.row->chunk_pages : segment.row->kv_pages;
    return cache;
  }

  void split_at_tiles(const Pass& pass) {
    pieces_.clear();
    for (const Segment& segment : pass.segments) {
      for (int done = 0; done < segment.tokens; done += pieces_.back().tokens) {
        const int position = segment.position + done;
        const int tokens = std::min(segment.tokens - done, kTileTokens - cached_before(position) % kTileTokens);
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
                                                .position = cached_before(segment.position),
                                                .tokens = segment.tokens,
                                                .sight = sight_,
                                                .in = in.from(segment.first_token),
                                                .out = out.from(segment.first_token)});
        }
      }
    }
  }

  Sight sight_;
  std::optional<ChunkLayout> chunks_;
  KvCache cache_;
  int64_t offset_;
  Buffer out_;
  std::vector<Segment> pieces_;
  std::vector<std::pair<const Segment*, Queries>> tasks_;
};

// Rotary positions. Without frequencies it does nothing.
class Rotary {
 public:
  Rotary(const std::vector<float>& frequencies, LayerSetup& setup)
      : pairs_(static_cast<int>(frequencies.size())), rotations_(setup.rotations) {
    if (pairs_ > 0 && std::exchange(setup.rotated_frequencies, frequencies) != frequencies) {
      new_frequencies_ = frequencies;
    }
  }

  // Returns a function that rotates a head of the pass's `token`.
  auto at(int token, int position, const Executor& executor) const {
    float* rotation = executor.rows(rotations_)[token];
    for (size_t i = 0; i < new_frequencies_.size(); ++i) {
      const float angle = static_cast<float>(position) * new_frequencies_[i];
      rotation[i] = std::cos(angle);
      rotation[pairs_ + i] = std::sin(angle);
    }
    return [this, rotation](float* head) { rotate(head, rotation, pairs_); };
  }

 private:
  int pairs_;
  Buffer rotations_;
  std::vector<float> new_frequencies_;  // Empty if an earlier layer leaves the right rotations.
};

// Takes the heads' results through their gate, if there is one, and into the residual stream.
class GatedOutput {
 public:
  GatedOutput(const std::optional<Weight>& gate, const Weight& output, LayerSetup& setup)
      : gate_(Projection::if_any(gate, setup)), output_(setup.weights.add(output)) {}

  void add(const Pass& pass, Executor& executor, Rows mixed) const {
    if (gate_) {
      const Product gate = gate_->of(pass.input, pass.tokens, executor);
      executor.multiply({gate});
      const size_t width = output_->inputs;
      executor.for_tokens(pass.tokens, [&](int token) { apply_sigmoid_gate({mixed[token], width}, gate.out[token]); });
    }
    pass.add_over_group(executor, output_, mixed);
  }

 private:
  std::optional<Projection> gate_;
  const Matrix* output_;
};

class GroupedAttentionLayer final : public AttentionLayer {
 public:
  GroupedAttentionLayer(const GroupedAttention& block, LayerSetup& setup, Sight sight)
      : AttentionLayer(block.norm),
        query_(block.query, setup),
        key_(block.key, setup),
        value_(block.value, setup),
        output_(block.gate, block.output, setup),
        query_norm_(block.query_norm),
        key_norm_(block.key_norm),
        rotary_(block.frequencies, setup),
        temperature_(block.temperature),
        attention_({.heads = block.heads,
                    .kv_heads = block.kv_heads,
                    .key_size = block.head_size,
                    .value_size = block.head_size,
                    .scale = block.scale},
                   block.chunk > 0, sight, setup) {}

 private:
  void add_output(const Pass& pass, Executor& executor) override {
    const Product query = query_.of(pass.input, pass.tokens, executor);
    const Product key = key_.of(pass.input, pass.tokens, executor);
    const Product value = value_.of(pass.input, pass.tokens, executor);
    executor.multiply({query, key, value});
    attention_.store(pass, executor, key.out, value.out, [&](int token, int position) {
      const auto turn = rotary_.at(token, position, executor);
      place_heads(query.out[token], attention_.shape().heads, query_norm_, turn);
      place_heads(key.out[token], attention_.shape().kv_heads, key_norm_, turn);
      if (!temperature_) return;
      const int intervals = (position + 1) / temperature_->interval;
      rescale({query.out[token], static_cast<size_t>(query.matrix->outputs)},
              1 + temperature_->gain * std::log1p(static_cast<float>(intervals)));
    });
    output_.add(pass, executor, attention_.mix(pass, executor, query.out));
  }

  void cache(const Pass& pass, Executor& executor) override {
    const Product key = key_.of(pass.input, pass.tokens, executor);
    const Product value = value_.of(pass.input, pass.tokens, executor);
    executor.multiply({key, value});
    attention_.store(pass, executor, key.out, value.out, [&](int token, int position) {
      place_heads(key.out[token], attention_.shape().kv_heads, key_norm_, rotary_.at(token, position, executor));
    });
  }

  template <typename Rotation>
  void place_heads(float* row, int heads, const std::optional<Norm>& norm, const Rotation& turn) const {
    const int size = attention_.shape().key_size;
    for (float* head = row; head < row + heads * size; head += size) {
      if (norm) norm->apply(head, head);
      turn(head);
    }
  }

  Projection query_, key_, value_;
  GatedOutput output_;
  std::optional<Norm> query_norm_, key_norm_;
  Rotary rotary_;
  std::optional<GroupedAttention::Temperature> temperature_;
  PagedAttention attention_;
};

// Attends in the latent space: the key half of `expand` is folded into the queries, and the value half applied last.
class LatentAttentionLayer final : public AttentionLayer {
  static constexpr int kLatent = LatentAttention::kLatentSize;
  static constexpr int kShared = LatentAttention::kSharedKeySize;
  static constexpr int kHead = LatentAttention::kHeadSize;
  static constexpr int kKey = LatentAttention::cached_values();

 public:
  LatentAttentionLayer(const LatentAttention& block, LayerSetup& setup, Sight sight)
      : AttentionLayer(block.norm),
        heads_(block.heads),
        query_(block.query_latent ? block.query_latent->down : block.query, setup),
        compress_(block.compress, setup),
        latent_norm_(block.latent_norm),
        rotary_(block.frequencies, setup),
        output_(block.gate, block.output, setup),
        folded_(setup.add_buffer(heads_ * kKey)),
        mixed_(setup.add_buffer(heads_ * kHead)),
        attention_({.heads = heads_,
                    .kv_heads = 1,
                    .key_size = kKey,
                    .value_size = kLatent,
                    .values_in_keys = true,
                    .scale = block.scale},
                   /*is_chunked=*/false, sight, setup) {
    if (block.query_latent) query_up_.emplace(QueryUp{Norm(block.query_latent->norm), Projection(block.query, setup)});
    for (int head = 0; head < heads_; ++head) {
      fold_keys_.push_back(setup.weights.add(block.expand, {2 * head * kHead, kHead, /*transposed=*/true}));
      expand_values_.push_back(setup.weights.add(block.expand, {(2 * head + 1) * kHead, kHead}));
    }
  }

 private:
  // The second half of a low-rank query.
  struct QueryUp {
    Norm norm;
    Projection projection;

    Rows of(Rows latent, int tokens, Executor& executor) const {
      executor.for_tokens(tokens, [&](int token) { norm.apply(latent[token], latent[token]); });
      const Product product = projection.of(latent, tokens, executor);
      executor.multiply({product});
      return product.out;
    }
  };

  void add_output(const Pass& pass, Executor& executor) override {
    const Product query = query_.of(pass.input, pass.tokens, executor);
    const Product key = compress_.of(pass.input, pass.tokens, executor);
    executor.multiply({query, key});
    const Rows queries = query_up_ ? query_up_->of(query.out, pass.tokens, executor) : query.out;

    const Rows folded = executor.rows(folded_);
    multiply_heads(executor, fold_keys_, pass.tokens, queries, kHead + kShared, folded, kKey);
    attention_.store(pass, executor, key.out, key.out, [&](int token, int position) {
      const auto turn = rotary_.at(token, position, executor);
      place_key(key.out[token], turn);
      for (int head = 0; head < heads_; ++head) {
        float* shared = folded[token] + head * kKey + kLatent;
        std::copy_n(queries[token] + head * (kHead + kShared) + kHead, kShared, shared);
        turn(shared);
      }
    });

    const Rows latents = attention_.mix(pass, executor, folded);
    const Rows mixed = executor.rows(mixed_);
    multiply_heads(executor, expand_values_, pass.tokens, latents, kLatent, mixed, kHead);
    output_.add(pass, executor, mixed);
  }

  void cache(const Pass& pass, Executor& executor) override {
    const Product key = compress_.of(pass.input, pass.tokens, executor);
    executor.multiply({key});
    attention_.store(pass, executor, key.out, key.out, [&](int token, int position) {
      place_key(key.out[token], rotary_.at(token, position, executor));
    });
  }

  template <typename Rotation>
  void place_key(float* key, const Rotation& turn) const {
    latent_norm_.apply(key, key);
    turn(key + kLatent);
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
  std::optional<QueryUp> query_up_;
  Norm latent_norm_;
  Rotary rotary_;
  GatedOutput output_;
  Buffer folded_, mixed_;
  PagedAttention attention_;
  std::vector<const Matrix*> fold_keys_, expand_values_;
  std::vector<Product> products_;
};

}  // namespace

std::unique_ptr<AttentionLayer> make_layer(const GroupedAttention& block, LayerSetup& setup, Sight sight) {
  if (block.head_size % 2 != 0 || block.head_size > Workspace::kMaxHeadSize) {
    throw SetupError(fmt::format("the CPU kernels take attention heads of an even size up to {}, not {}",
                                 Workspace::kMaxHeadSize, block.head_size));
  }
  return std::make_unique<GroupedAttentionLayer>(block, setup, sight);
}

std::unique_ptr<AttentionLayer> make_layer(const LatentAttention& block, LayerSetup& setup, Sight sight) {
  return std::make_unique<LatentAttentionLayer>(block, setup, sight);
}

}  // namespace headrace::cpu
