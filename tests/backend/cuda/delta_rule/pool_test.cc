#include "backend/cuda/delta_rule/pool.h"

#include <cuda_fp16.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>

#include "backend/cuda/delta_rule/reference.h"

namespace headrace::cuda::delta_rule {
namespace {

// Every value is exact in both 16-bit types.
std::vector<float> random_inputs(size_t count, uint64_t seed, float spread) {
  std::vector<float> values = random_vector<float>(count, seed, spread);
  for (float& value : values) value = std::round(value * 64) / 64;
  return values;
}

template <typename T>
void convert(std::span<const float> values, std::byte* to) {
  const std::vector<T> converted(values.begin(), values.end());
  std::memcpy(to, converted.data(), converted.size() * sizeof(T));
}

void write_values(std::span<const float> values, Type type, std::byte* to) {
  (type == Type::kFloat32 ? convert<float> : (type == Type::kBFloat16 ? convert<bf16> : convert<__half>))(values, to);
}

template <typename T>
std::vector<double> widen(const std::byte* from, size_t count) {
  std::vector<double> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = static_cast<float>(reinterpret_cast<const T*>(from)[i]);
  return values;
}

std::vector<double> read_values(const std::byte* from, Type type, size_t count) {
  return (type == Type::kFloat32 ? widen<float> : (type == Type::kBFloat16 ? widen<bf16> : widen<__half>))(from, count);
}

enum class Gate { kUnbounded, kBounded, kPerHead, kGiven };

struct Form {
  int heads = 2;
  int key_heads = heads;
  Gate gate = Gate::kUnbounded;
  Type type = Type::kBFloat16;
  Type state_type = Type::kFloat32;
  bool rings = false;
};

// Random tokens, as slices of one array: q | k | v | decay | beta. With a given gate, nothing is left to the kernels.
class Tokens {
 public:
  Tokens(const Form& form, int count)
      : form_(form), values_(random_inputs(count * stride(), 1, 2)), device_(values_.size() * sizeof(bf16)) {
    for (size_t i = 0; form.gate == Gate::kGiven && i < values_.size(); ++i) {
      const int column = i % stride();
      if (column < value_column()) values_[i] /= 16;
      if (column >= decay_column()) values_[i] = std::abs(values_[i]) / (column < beta_column() ? -16 : 2);
    }
    std::vector<std::byte> bytes(device_.size());
    write_values(values_, form.type, bytes.data());
    device_.upload(bytes);
  }

  // Lacks the output, the pool and the batch.
  Operation operation(int first_token = 0) const {
    const auto slice = [&](int column) {
      return TokenArray<const void>{device_.data() + (first_token * stride() + column) * sizeof(bf16), stride()};
    };
    const bool given = form_.gate == Gate::kGiven;
    return {.heads = form_.heads,
            .key_heads = form_.key_heads,
            .type = form_.type,
            .query = slice(0),
            .key = slice(value_column() / 2),
            .value = slice(value_column()),
            .beta = slice(beta_column()),
            .decay = {.input = slice(decay_column()),
                      .per_channel = form_.gate != Gate::kPerHead,
                      .log_rate = given ? nullptr : device_log_rates_.data(),
                      .bias = given ? nullptr : device_bias_.data(),
                      .lower_bound = lower_bound()},
            .beta_is_logit = !given,
            .normalize = !given,
            .scale = kScale};
  }

  reference::Token token(int index, int head) const {
    const float* values = &values_[index * stride()];
    const auto vector = [&](int column) {
      reference::Vector result{};
      std::copy_n(values + column, kHeadSize, result.begin());
      return result;
    };
    const int key = head / (form_.heads / form_.key_heads) * kHeadSize;
    reference::Token token{vector(key), vector(value_column() / 2 + key), vector(value_column() + head * kHeadSize),
                           vector(decay_column() + head * kHeadSize), values[beta_column() + head]};
    if (form_.gate != Gate::kGiven) {
      token = {reference::l2(token.query), reference::l2(token.key), token.value, {}, reference::sigmoid(token.beta)};
      for (int i = 0; i < kHeadSize; ++i) {
        const int channel = form_.gate == Gate::kPerHead ? head : head * kHeadSize + i;
        token.log_decay[i] =
            reference::log_decay(values[decay_column() + channel] + bias_[channel], log_rates_[head], lower_bound());
      }
    }
    for (double& x : token.query) x *= kScale;
    return token;
  }

 private:
  static constexpr float kScale = 0.3F;

  int value_column() const { return 2 * form_.key_heads * kHeadSize; }
  int decay_column() const { return value_column() + form_.heads * kHeadSize; }
  int beta_column() const { return decay_column() + form_.heads * kHeadSize; }
  int stride() const { return round_up(beta_column() + form_.heads, 8); }
  float lower_bound() const { return form_.gate == Gate::kBounded ? -5 : 0; }

  Form form_;
  std::vector<float> values_;
  DeviceArray<std::byte> device_;
  std::vector<float> log_rates_ = random_vector<float>(form_.heads, 2, 1);
  std::vector<float> bias_ = random_vector<float>(form_.heads * kHeadSize, 3, 4, -3);
  DeviceArray<float> device_log_rates_{log_rates_};
  DeviceArray<float> device_bias_{bias_};
};

// A strided pool whose slots each hold their heads, with gaps, and then their rings. Slot s stands at position_of(s).
class Slots {
 public:
  using Bytes = std::vector<std::byte>;

  Slots(const Form& form, int count)
      : form_(form), count_(count), initial_(count * slot_bytes(), std::byte{0xFF}), device_(initial_.size()) {
    for (int slot = 0; slot < count; ++slot) {
      for (int head = 0; head < form.heads; ++head) {
        const int seed = slot * form.heads + head;
        write_values(random_vector<float>(kStateValues, 100 + seed, 0.2F), form.state_type,
                     &initial_[state_offset(slot, head)]);
        const Ring ring = reference::random_ring(position_of(slot), slot * 4 % (kRingTokens + 1), seed);
        std::memcpy(&initial_[ring_offset(slot, head)], &ring, sizeof(ring));
      }
    }
    device_.upload(initial_);
  }

  static int position_of(int64_t slot) { return 50 + 3 * static_cast<int>(slot % 100); }

  Pool pool() const {
    return {device_.data(), form_.state_type,
            count_,         slot_bytes() / bytes_of(form_.state_type),
            kHeadStride,    form_.rings ? device_.data() + ring_offset(0, 0) : nullptr,
            slot_bytes()};
  }

  const Bytes& initial() const { return initial_; }
  Bytes download() const { return device_.download(); }

  std::vector<double> state(const Bytes& bytes, int slot, int head, int position) const {
    std::vector<double> state = read_values(&bytes[state_offset(slot, head)], form_.state_type, kStateValues);
    const auto& ring = reinterpret_cast<const Ring&>(bytes[ring_offset(slot, head)]);
    EXPECT_TRUE(!form_.rings || reference::replay(state, ring, position));
    return state;
  }

  // Undoes, in a copy of the pool, all that a write to the slot may change.
  void restore(Bytes& bytes, int slot, int head) const {
    const auto copy = [&](size_t offset, size_t size) { std::copy_n(&initial_[offset], size, &bytes[offset]); };
    copy(state_offset(slot, head), kStateValues * bytes_of(form_.state_type));
    if (form_.rings) copy(ring_offset(slot, head), sizeof(Ring));
  }

 private:
  static constexpr int kHeadStride = kStateValues + 8;

  int64_t states_bytes(int heads) const { return int64_t{heads} * kHeadStride * bytes_of(form_.state_type); }
  int64_t slot_bytes() const { return states_bytes(form_.heads) + form_.heads * sizeof(Ring) + 16; }
  size_t state_offset(int slot, int head) const { return slot * slot_bytes() + states_bytes(head); }
  size_t ring_offset(int slot, int head) const { return state_offset(slot, form_.heads) + head * sizeof(Ring); }

  Form form_;
  int count_;
  Bytes initial_;
  DeviceArray<std::byte> device_;
};

struct RowCase {
  int tokens;
  int64_t read, write;
  bool has_state = true;
};

constexpr int kSlots = 16;

// One call, compared with the reference in its outputs, in the states that it writes, and in all other bytes.
struct Call {
  Form form;
  std::vector<RowCase> rows;
  bool chunked = false;
  bool read_only = false;
  std::map<int64_t, int64_t> kept;  // Slots for the state that stands after so many of the packed tokens.

  void check() const {
    std::vector<int32_t> starts{0};
    for (const RowCase& row : rows) starts.push_back(starts.back() + row.tokens);
    const Tokens tokens(form, starts.back());
    const Slots slots(form, kSlots);
    const std::vector<std::byte> out = run(tokens, slots, starts);
    Slots::Bytes after = slots.download();
    for (size_t row = 0; row < rows.size(); ++row) {
      SCOPED_TRACE(testing::Message() << "row " << row);
      for (int head = 0; head < form.heads; ++head) check_head(rows[row], starts[row], head, tokens, slots, out, after);
    }
    EXPECT_TRUE(after == slots.initial());
  }

 private:
  static bool exists(int64_t slot) { return slot >= 0 && slot < kSlots; }

  template <typename T, typename Field>
  DeviceArray<T> column(const Field& field) const {
    std::vector<T> values(rows.size());
    std::ranges::transform(rows, values.begin(), [&](const RowCase& row) { return std::invoke(field, row); });
    return DeviceArray<T>(values);
  }

  std::vector<std::byte> run(const Tokens& tokens, const Slots& slots, const std::vector<int32_t>& starts) const {
    const DeviceArray<std::byte> out(starts.back() * form.heads * kHeadSize * sizeof(bf16));
    const DeviceArray<int32_t> device_starts(starts);
    const auto read = column<int64_t>(&RowCase::read);
    const auto write = column<int64_t>(&RowCase::write);
    const auto has_state = column<uint8_t>(&RowCase::has_state);
    const auto positions = column<int32_t>([](const RowCase& row) { return Slots::position_of(row.read); });
    Operation operation = tokens.operation();
    operation.out = {out.data(), form.heads * kHeadSize};
    operation.pool = slots.pool();
    operation.batch = {.rows = static_cast<int>(rows.size()),
                       .tokens = starts.back(),
                       .starts = {device_starts.data()},
                       .read = {read.data(), true},
                       .write = {write.data(), true},
                       .positions = {positions.data()},
                       .has_state = has_state.data(),
                       .read_only = read_only};
    chunked ? run_prefill(operation) : run_decode(operation, starts);
    return out.download();
  }

  void run_prefill(const Operation& operation) const {
    const int count = kept.size();
    std::vector<int64_t> lists(2 * count + 1);
    for (int i = 0; const auto& [end, slot] : kept) lists[i] = end, lists[count + i++] = slot;
    const DeviceArray<int64_t> device(lists);
    const DeviceArray<std::byte> workspace(
        prefill_workspace_bytes(form.heads, operation.batch.rows, operation.batch.tokens, count));
    prefill(operation, {count, {device.data(), true}, {device.data() + count, true}}, workspace.data(), nullptr);
    cuda::check(cudaDeviceSynchronize());
  }

  void run_decode(const Operation& operation, const std::vector<int32_t>& starts) const {
    const int most = std::ranges::max(rows, {}, &RowCase::tokens).tokens;
    std::vector<int32_t> table(rows.size() * most, -1);
    for (const auto& [end, slot] : kept) {
      const auto row = std::ranges::lower_bound(starts, end) - starts.begin() - 1;
      table[row * most + end - 1 - starts[row]] = slot;
    }
    const DeviceArray<int32_t> device(table);
    decode(operation, {.tokens = kept.empty() ? 0 : most, .slots = {device.data()}}, nullptr);
    cuda::check(cudaDeviceSynchronize());
  }

  void check_head(const RowCase& row, int first, int head, const Tokens& tokens, const Slots& slots,
                  const std::vector<std::byte>& out, Slots::Bytes& after) const {
    std::vector<double> actual;
    for (int t = 0; t < row.tokens; ++t) {
      const size_t offset = ((first + t) * form.heads + head) * kHeadSize * sizeof(bf16);
      std::ranges::copy(read_values(&out[offset], form.type, kHeadSize), std::back_inserter(actual));
    }
    if (!exists(row.read)) {
      EXPECT_TRUE(std::ranges::all_of(actual, [](double x) { return std::isnan(x); }));
      return;
    }

    // Rounding to BF16 costs up to 2e-3, and in prefill about ten operands are rounded on the way.
    const double rounding = chunked ? 8e-3 : 2.5e-3;
    const int position = Slots::position_of(row.read);
    std::vector<double> state =
        row.has_state ? slots.state(slots.initial(), row.read, head, position) : std::vector<double>(kStateValues);
    const auto expect_in = [&](int64_t slot, int taken) {
      if (!exists(slot)) return;
      EXPECT_LT(relative_error(slots.state(after, slot, head, position + taken), state),
                chunked || form.state_type == Type::kBFloat16 ? rounding : 2e-5)
          << "slot " << slot;
      slots.restore(after, slot, head);
    };
    std::vector<double> expected;
    for (int t = 1; t <= row.tokens; ++t) {
      std::ranges::copy(reference::step(state, tokens.token(first + t - 1, head)), std::back_inserter(expected));
      if (kept.contains(first + t)) expect_in(kept.at(first + t), t);
    }
    if (!read_only) expect_in(row.write, row.tokens);
    if (row.tokens > 0) {
      EXPECT_LT(relative_error(actual, expected), rounding);
    }
  }
};

const Form kForms[] = {
    {.heads = 2},
    {.heads = 2, .rings = true},
    {.heads = 4, .key_heads = 2, .gate = Gate::kPerHead, .type = Type::kFloat16, .state_type = Type::kBFloat16},
    {.heads = 3, .key_heads = 1, .gate = Gate::kBounded, .state_type = Type::kBFloat16, .rings = true},
    {.heads = 1, .gate = Gate::kGiven, .type = Type::kFloat16},
    // Too many for one wave of slices.
    {.heads = 34, .key_heads = 17, .gate = Gate::kPerHead, .rings = true},
    {.heads = 12, .gate = Gate::kBounded, .type = Type::kFloat16, .state_type = Type::kBFloat16},
};

// In place, from zero, twice from one slot, without a write, skipped twice, and a flush.
std::vector<RowCase> every_kind_of_row(int scale) {
  return {{4 * scale, 3, 3}, {1, 0, 0, false}, {8 * scale, 1, 6},        {3, 1, 2}, {2 * scale, 4, kSlots},
          {5, -1, 5},        {11, 7, 7},       {2, int64_t{1} << 32, 5}, {0, 8, 8}, {2, 11, 11}};
}

class PoolTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "No GPU";
  }
};

class PoolFormTest : public PoolTest, public testing::WithParamInterface<int> {
 protected:
  const Form form_ = kForms[GetParam()];
};

INSTANTIATE_TEST_SUITE_P(, PoolFormTest, testing::Range(0, int{std::size(kForms)}));

TEST_P(PoolFormTest, Decodes) { Call{form_, every_kind_of_row(1)}.check(); }

TEST_P(PoolFormTest, PrefillsWithSnapshots) {
  // Within a chunk, at its end, one token on, at a row's end, in a row of one token, nowhere, and in a later row.
  const std::map<int64_t, int64_t> snapshots{{5, 9}, {21, 10}, {22, 12}, {36, 13}, {37, 14}, {40, -1}, {70, 15}};
  Call{.form = form_, .rows = every_kind_of_row(9), .chunked = true, .kept = snapshots}.check();
}

TEST_F(PoolTest, ScattersTheStateAfterEachToken) {
  for (const int heads : {2, 12}) {
    Call{.form = {.heads = heads}, .rows = every_kind_of_row(1), .kept = {{1, 9}, {2, 10}, {4, 12}, {11, 13}, {16, 14}}}
        .check();
  }
}

TEST_F(PoolTest, WritesNothingWhenReadOnly) {
  for (const bool chunked : {false, true}) {
    Call{.form = {.rings = true}, .rows = every_kind_of_row(1), .chunked = chunked, .read_only = true}.check();
  }
}

TEST_F(PoolTest, RingEqualsStepByStepDecodingAfterTenThousandRollbacks) {
  constexpr int kSteps = 10'000;
  constexpr int kDistinctTokens = 200;
  for (const int heads : {2, 70, 200}) {  // Slices on idle and on busy multiprocessors, and streams.
    const Form form{.heads = heads, .rings = true};
    const Tokens tokens(form, kDistinctTokens + kRingTokens);
    const Slots deferred(form, 1);
    const Slots plain({.heads = heads}, 1);
    const DeviceArray<bf16> out(kRingTokens * heads * kHeadSize);
    const auto offered = [](int step) { return 1 + static_cast<int>(random_bits(1, step) % kRingTokens); };
    std::vector<int32_t> positions{Slots::position_of(0)};
    for (int step = 0; step < kSteps; ++step) {
      positions.push_back(positions.back() + random_bits(2, step) % (offered(step) + 1));
    }
    const DeviceArray<int32_t> device_positions(positions);
    const auto run = [&](const Slots& slots, int step, int first, int count) {
      Operation operation = tokens.operation(step % kDistinctTokens + first);
      operation.out = {out.data(), heads * kHeadSize};
      operation.pool = slots.pool();
      operation.batch = {.rows = 1, .tokens = count, .positions = {device_positions.data() + step}};
      decode(operation, {}, nullptr);
    };
    for (int step = 0; step < kSteps; ++step) {
      run(deferred, step, 0, offered(step));
      for (int t = 0; t < positions[step + 1] - positions[step]; ++t) run(plain, step, t, 1);
    }
    run(deferred, kSteps, 0, 0);
    const Slots::Bytes bytes = deferred.download();
    const Slots::Bytes expected = plain.download();
    for (int head = 0; head < heads; ++head) {
      EXPECT_TRUE(deferred.state(bytes, 0, head, positions.back()) == plain.state(expected, 0, head, 0))
          << "head " << head;
    }
  }
}

}  // namespace
}  // namespace headrace::cuda::delta_rule
