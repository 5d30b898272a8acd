#include "backend/cuda/drafter/drafting.h"

#include <algorithm>

#include "backend/cuda/drafter/markov.h"

namespace headrace::cuda {
namespace {

template <typename T>
PerToken<T> starting_at(int token, PerToken<T> rows) {
  return {rows[token], rows.stride};
}

// What both kinds of drafter start from.
struct Drafting {
  explicit Drafting(const Program& whole)
      : program(whole),
        drafter(*whole.model.drafter),
        network(drafter.network),
        memory(whole.drafting),
        residual(whole.pass.residual),
        hidden(whole.model.hidden) {}

  const Mixer& attention(size_t layer) const { return std::get<Mixer>(network.layers[layer].body); }

  const Program& program;
  const DeviceDrafter& drafter;
  const Network& network;
  const DrafterMemory& memory;
  PerToken<float> residual;
  int hidden;
};

// The passes over the seats.
struct Round {
  const Program& program;
  ProposalShape shape;
  cudaStream_t stream;

  const Seats& seats() const { return program.drafting.seats; }
  int place(int draft) const { return draft * shape.seats; }

  // A token for each seat's draft, for so many drafts.
  TokenCount tokens(int drafts = 1) const { return {&seats().counts->places[drafts - 1], place(drafts)}; }

  Pass pass(TokenCount count, int draft = 0, int row_tokens = 1) const {
    const Rows rows{.rows = seats().rows + place(draft),
                    .pages = program.step.pages,
                    .count = shape.seats,
                    .max_row_tokens = row_tokens,
                    .tokens = count.padded};
    return {program.pass, {.tokens = count, .decoding = rows}, stream};
  }

  void draw(int first_draft, int drafts, PerToken<const float> logits) const {
    const DeviceDrafter& drafter = *program.model.drafter;
    sample({.logits = logits,
            .vocabulary = drafter.network.vocabulary,
            .head_tokens = drafter.head_tokens,
            .tasks = seats().tasks + place(first_draft),
            .count = tokens(drafts),
            .lanes = program.lanes,
            .drawn = seats().tokens + place(1)},
           stream);
  }

  void begin(const BlockShape& block = {}) const {
    take_seats(seats(), shape, block, program.step, program.lanes, stream);
  }

  void end(const ConfidenceHead& confidence = {}) const {
    leave_proposals(seats(), shape, confidence, program.drafting.slots, program.step, program.lanes, stream);
  }
};

class ChainDrafting : Drafting {
 public:
  ChainDrafting(const Program& whole, const DeviceChain& chain) : Drafting(whole), chain_(chain) {}

  void cache(const Pass& pass) const {
    enter(pass, program.step.next_tokens, nullptr);
    if (chain_.join) pass.gather({{residual, {}, hidden, network.norm_before(0), memory.joint}});
    pass.cache(attention(0), memory.joint);
  }

  void propose(const Round& round) const {
    round.begin();
    for (int draft = 0; draft < round.shape.drafts; ++draft) {
      const Pass pass = round.pass(round.tokens(), draft);
      const Norm feedback = chain_.feeds_back_normed ? network.final_norm : Norm{};
      if (draft > 0) pass.gather({{residual, {}, hidden, feedback, memory.features}});
      enter(pass, round.seats().tokens + round.place(draft), draft == 0 ? round.seats().sources : nullptr);
      run_layers(pass);
      round.draw(draft, 1, program.logits);
    }
    round.end();
  }

 private:
  // Writes the joint input and the stream. Without `sources`, each token has its own row of the features.
  void enter(const Pass& pass, const Token* tokens, const int* sources) const {
    const auto feature_to = [&](AnyRows<std::byte> to, Norm norm) {
      return Gather{memory.features, {sources, 1}, hidden, norm, to};
    };
    const Gather embedding = Gather::lookup(network.embedding, tokens, memory.joint, chain_.embedding_norm);
    const Gather feature = feature_to(memory.joint.from(hidden), chain_.feature_norm);
    if (chain_.join) {
      pass.gather({embedding, feature});
      pass.multiply(*chain_.join, memory.joint, residual);
    } else {
      const Norm start = chain_.starts_from_normed_feature ? chain_.feature_norm : Norm{};
      pass.gather({embedding, feature, feature_to(residual, start)});
    }
  }

  void run_layers(const Pass& pass) const {
    const auto stream = pass.open(residual, network.norm_before(chain_.join ? 0 : 1));
    if (chain_.join) {
      pass.run(network.layers[0], *stream, network.norm_before(1));
    } else {
      pass.run(attention(0), memory.joint, *stream, network.norm_before(1));
    }
    pass.run(network.layers[1], *stream, network.final_norm);
    pass.make_logits(network.head, *stream, program.logits);
  }

  const DeviceChain& chain_;
};

class BlockDrafting : Drafting {
 public:
  BlockDrafting(const Program& whole, const DeviceBlock& block) : Drafting(whole), block_(block) {}

  void cache(const Pass& pass) const {
    pass.gather({{memory.features, {}, hidden, block_.context_norm, memory.features}});
    for (size_t layer = 0; layer < network.layers.size(); layer += 2) pass.cache(attention(layer), memory.features);
  }

  void propose(const Round& round) const {
    round.begin(block_.shape);
    run_layers(round);
    const int drafts = round.shape.drafts;
    round.pass(round.tokens(drafts))
        .gather({{residual, {round.seats().sources, 1}, hidden, network.final_norm, memory.slots}});
    const int tile_drafts = program.step.tile_tasks / round.shape.seats;
    for (int first = 0; first < drafts; first += tile_drafts) draw(round, first, std::min(tile_drafts, drafts - first));
    round.end(block_.confidence);
  }

 private:
  void run_layers(const Round& round) const {
    const int size = block_.shape.size;
    const Pass pass = round.pass({&round.seats().counts->block_tokens, round.shape.seats * size}, 0, size);
    pass.gather({Gather::lookup(network.embedding, round.seats().block_tokens, residual)});
    const auto stream = pass.open(residual, network.norm_before(0));
    for (size_t i = 0; i < network.layers.size(); ++i) pass.run(network.layers[i], *stream, network.norm_before(i + 1));
  }

  // The head is read once for all these drafts. With a Markov head, each then needs the one before it.
  void draw(const Round& round, int first, int drafts) const {
    round.pass(round.tokens(drafts))
        .make_logits(network.head, starting_at(round.place(first), memory.slots), program.logits);
    if (!block_.markov) return round.draw(first, drafts, program.logits);
    for (int draft = first; draft < first + drafts; ++draft) {
      const PerToken<float> logits = starting_at(round.place(draft - first), program.logits);
      add_markov(round, draft, logits);
      round.draw(draft, 1, logits);
    }
  }

  void add_markov(const Round& round, int draft, PerToken<float> logits) const {
    const DeviceBlock::Markov& markov = *block_.markov;
    const PerToken<bf16> slots = starting_at(round.place(draft), memory.slots);
    const PerToken<bf16> embedded = slots.from(hidden);
    const Pass pass = round.pass(round.tokens());
    pass.gather({Gather::lookup(markov.embed, round.seats().tokens + round.place(draft), embedded)});
    if (markov.gate) {
      pass.multiply(*markov.gate, slots, memory.markov_results);
      apply_gate(embedded, memory.markov_results, markov.gate_bias, markov.embed.cols, memory.gated, round.tokens(),
                 round.stream);
    }
    pass.multiply(markov.project, markov.gate ? memory.gated : embedded, memory.markov_results);
    add_logits(logits, memory.markov_results, markov.project.rows, round.tokens(), round.stream);
  }

  const DeviceBlock& block_;
};

ChainDrafting kind_of(const Program& program, const DeviceChain& body) { return {program, body}; }
BlockDrafting kind_of(const Program& program, const DeviceBlock& body) { return {program, body}; }

}  // namespace

void queue_taps(const Program& program, const Pass& pass, size_t site, bool is_mix, PerToken<const float> values) {
  const DeviceFeatures& features = program.model.drafter->features;
  const int hidden = program.model.hidden;
  if (is_mix != (features.taps_mixes && !program.model.mixes.empty())) return;
  for (int i = 0; const auto& tap : features.taps) {
    const PerToken<bf16> part = program.drafting.tapped.from(i++ * hidden);
    if (tap.site == site) pass.gather({{values, {}, hidden, tap.norm, part}});
  }
}

void queue_context(const Program& program, const Pass& pass) {
  const DeviceDrafter& drafter = *program.model.drafter;
  const DeviceFeatures& features = drafter.features;
  const PerToken<bf16> tapped = program.drafting.tapped;
  const int width = static_cast<int>(features.taps.size()) * program.model.hidden;
  if (features.joint_norm) pass.gather({{tapped, {}, width, *features.joint_norm, tapped}});
  if (features.fuse) pass.multiply(*features.fuse, tapped, program.drafting.features);
  std::visit([&](const auto& body) { kind_of(program, body).cache(pass); }, drafter.body);
}

void queue_proposals(const Program& program, ProposalShape shape, cudaStream_t stream) {
  std::visit([&](const auto& body) { kind_of(program, body).propose({program, shape, stream}); },
             program.model.drafter->body);
}

}  // namespace headrace::cuda
