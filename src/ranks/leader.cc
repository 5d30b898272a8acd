#include "ranks/leader.h"

#include <algorithm>
#include <deque>
#include <exception>
#include <utility>

#include "core/constraint.h"
#include "core/error.h"
#include "ranks/commands.h"
#include "ranks/member.h"

namespace headrace::ranks {
namespace {

// A call of the leader's own back end may wait for all ranks. Commands are therefore gathered, and run here only once
// every other rank has its own.
class Leader {
 public:
  Leader(World& world, Lifeline& lifeline, std::unique_ptr<Backend> own, const RankLayout& layout)
      : world_(world),
        lifeline_(lifeline),
        layout_(layout),
        own_(std::move(own), {layout, kLeader}),
        outboxes_(layout.data),
        results_(layout.data) {}

  Leader(const Leader&) = delete;
  Leader& operator=(const Leader&) = delete;

  ~Leader() { tell_all(Stop{}); }

  const Capacity& capacity() const { return own_.capacity(); }

  void queue(int group, const Command& command) { outboxes_[group].write(command); }

  void launch(int group, const Launch& launch) {
    queue(group, launch);
    if (++launched_groups_ < layout_.data) return;
    launched_groups_ = 0;
    ++steps_in_flight_;
    send();
  }

  void constrain(int group, const Constrain& constrain) {
    queue(group, constrain);
    if (launched_groups_ == 0) send();
  }

  StepResult collect(int group) {
    if (results_[group].empty()) collect_from_all();
    StepResult result = std::move(results_[group].front());
    results_[group].pop_front();
    return result;
  }

  void read_page(int group, Page page, std::span<std::byte> bytes) {
    settle();
    const int parts = count_parts(bytes);
    const size_t count = bytes.size() / parts;
    Messages messages(layout_.ranks());
    std::fill_n(&messages[rank_of(group, 0)], parts, encode(Command(ReadPage{page, count})));
    deliver(messages);
    for (int member = 0; member < parts; ++member) {
      const std::shared_ptr<const Bytes> part = answer_of(rank_of(group, member));
      invariant(part->size() == count, "a member sends as much of a page as was asked for");
      std::ranges::copy(*part, bytes.subspan(member * count).begin());
    }
  }

  void write_page(int group, Page page, std::span<const std::byte> bytes) {
    settle();
    const int parts = count_parts(bytes);
    const size_t count = bytes.size() / parts;
    Messages messages(layout_.ranks());
    for (int member = 0; member < layout_.tensor; ++member) {
      messages[rank_of(group, member)] = member < parts
                                             ? encode(Command(WritePage{page, bytes.subspan(member * count, count)}))
                                             : messages[rank_of(group, 0)];
    }
    deliver(messages);
  }

  // All ranks measure at once, so that those which share a device find their share.
  HardwareLimits measure_limits() {
    tell_all(Measure{});
    return decode<HardwareLimits>(*answer_of(kLeader));
  }

 private:
  using Messages = std::vector<std::shared_ptr<const Bytes>>;  // One or null for each rank.

  int rank_of(int group, int member) const { return group * layout_.tensor + member; }

  int count_parts(std::span<const std::byte> bytes) const {
    const int64_t page_bytes = capacity().layout.page_bytes;
    if (std::ssize(bytes) <= page_bytes) return 1;
    invariant(std::ssize(bytes) == layout_.tensor * page_bytes, "there is a whole page for each member");
    return layout_.tensor;
  }

  // A member that waited for its queue by itself could wait for steps that the other groups do not run yet.
  void settle() {
    invariant(launched_groups_ == 0, "all groups have launched the step");
    while (steps_in_flight_ > 0) collect_from_all();
    send();
  }

  void collect_from_all() {
    invariant(launched_groups_ == 0 && steps_in_flight_ > 0, "all groups have launched the step");
    --steps_in_flight_;
    tell_all(Collect{});
    for (int group = 0; group < layout_.data; ++group) {
      results_[group].push_back(decode<StepResult>(*answer_of(rank_of(group, 0))));
    }
  }

  void tell_all(const Command& command) {
    for (Writer& outbox : outboxes_) outbox.write(command);
    send();
  }

  void send() {
    Messages messages;
    for (Writer& outbox : outboxes_) {
      messages.insert(messages.end(), layout_.tensor, outbox.empty() ? nullptr : outbox.take());
    }
    deliver(messages);
  }

  void deliver(const Messages& messages) {
    lifeline_.guard([&] {
      for (int rank = kLeader + 1; rank < layout_.ranks(); ++rank) {
        if (messages[rank]) world_.post(rank, Channel::kWork, messages[rank]);
      }
      world_.flush(Channel::kWork);
      if (messages[kLeader]) own_answer_ = own_.obey(*messages[kLeader]);
    });
  }

  std::shared_ptr<const Bytes> answer_of(int rank) {
    if (rank == kLeader) return std::move(own_answer_);
    return lifeline_.guard([&] { return std::make_shared<const Bytes>(world_.receive(rank, Channel::kWork)); });
  }

  World& world_;
  Lifeline& lifeline_;
  RankLayout layout_;
  Member own_;
  std::shared_ptr<const Bytes> own_answer_;
  std::vector<Writer> outboxes_;                 // For each group.
  std::vector<std::deque<StepResult>> results_;  // Likewise: what has arrived, and is not yet asked for.
  int launched_groups_ = 0;
  int steps_in_flight_ = 0;
};

class GroupBackend final : public Backend {
 public:
  GroupBackend(std::shared_ptr<Leader> leader, int group, int vocabulary_size)
      : leader_(std::move(leader)), group_(group), mask_words_(mask_words(vocabulary_size)) {}

  const Capacity& capacity() const override { return leader_->capacity(); }

  void bind(Lane lane, const Sampling& sampling, std::span<const Token> prompt,
            std::span<const Token> output) override {
    leader_->queue(group_, Bind{lane, sampling, prompt, output});
  }

  void launch(Step step, const StepSize& agreed) override {
    size_t masks = 0;
    for (const Row& row : step) masks += row.constrained ? 1 + row.drafts : 0;
    masks_.resize(masks * mask_words_);
    leader_->launch(group_, {step, agreed});
  }

  void constrain(const std::function<void(std::span<uint32_t>)>& fill) override {
    fill(masks_);
    leader_->constrain(group_, {masks_});
  }

  void copy_pages(std::span<const PageCopy> copies) override { leader_->queue(group_, CopyPages{copies}); }
  void read_page(Page page, std::span<std::byte> bytes) override { leader_->read_page(group_, page, bytes); }
  void write_page(Page page, std::span<const std::byte> bytes) override { leader_->write_page(group_, page, bytes); }
  StepResult collect() override { return leader_->collect(group_); }
  HardwareLimits measure_limits() override { return leader_->measure_limits(); }

 private:
  std::shared_ptr<Leader> leader_;
  int group_;
  size_t mask_words_;
  std::vector<uint32_t> masks_;  // Room for those of the last step.
};

}  // namespace

std::vector<std::unique_ptr<Backend>> lead(World& world, Lifeline& lifeline, std::unique_ptr<Backend> own,
                                           const Model& shard) {
  const auto leader = std::make_shared<Leader>(world, lifeline, std::move(own), shard.place.layout);
  std::vector<std::unique_ptr<Backend>> groups(shard.place.layout.data);
  for (int group = 0; group < std::ssize(groups); ++group) {
    groups[group] = std::make_unique<GroupBackend>(leader, group, shard.vocabulary_size);
  }
  return groups;
}

}  // namespace headrace::ranks
