#include "backend/cuda/weights/weight_store.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <thread>

#include "backend/cuda/runtime/handles.h"
#include "backend/cuda/weights/convert.h"
#include "core/error.h"

namespace headrace::cuda {
namespace {

constexpr int kColumnMultiple = 64;
constexpr int kSlabValues = 4 << 20;
constexpr unsigned kMaxUploaders = 8;  // One thread copies out of the page cache at a fraction of the bus's speed.

int64_t count_scales(int64_t rows, int cols) { return rows / kScaleBlock * ceil_div(cols, kScaleBlock); }

}  // namespace

// One thread's way to the device.
class WeightStore::Uploader {
 public:
  explicit Uploader(size_t staging_bytes)
      : host_(allocate_pinned(staging_bytes)), device_(allocate_device(staging_bytes)) {}

  void upload(const Slab& slab) {
    const Weight& weight = *slab.weight;
    const int64_t first = int64_t{slab.first_row} * weight.cols;
    Conversion conversion{
        .rows = slab.rows, .cols = weight.cols, .format = weight.format, .data = slab.data, .scales = slab.scales};
    if (const auto* stored = std::get_if<StoredValues>(&weight.values)) {
      const size_t bytes = slab.size() * size_of(stored->dtype);
      finish();
      std::byte* next = host_.get();
      stored->for_each_piece(first, slab.size(), [&](auto piece) { next = std::ranges::copy(piece, next).out; });
      check(cudaMemcpyAsync(device_.get(), host_.get(), bytes, cudaMemcpyHostToDevice, stream_.get()));
      conversion.stored = device_.get();
      conversion.stored_dtype = stored->dtype;
    } else {
      conversion.random = std::get<RandomValues>(weight.values);
      conversion.first_random = first;
    }
    convert(conversion, stream_.get());
  }

  void finish() { check(cudaStreamSynchronize(stream_.get())); }

 private:
  PinnedMemory host_;
  DeviceMemory device_;
  OwnedStream stream_ = make_stream();
};

Matrix WeightStore::matrix(const Parts& parts, int groups) {
  const Weight& first = *parts.front();
  if (first.format == WeightFormat::kFloat32) {
    throw SetupError("the GPU computes in bfloat16; use --dtype bfloat16, or --device cpu for float32");
  }
  if (first.cols % kColumnMultiple != 0) {
    throw SetupError(fmt::format("{} has {} columns, and the GPU kernels need a multiple of {}; use --device cpu",
                                 first.name, first.cols, kColumnMultiple));
  }

  int64_t rows = 0;
  for (const Weight* part : parts) {
    invariant(part->cols == first.cols && part->format == first.format, "stacked weights are alike");
    rows += padded_rows(*part);
  }
  const int64_t row_bytes = int64_t{first.cols} * size_of(first.format);
  auto* data = carver_.take<std::byte>(rows * row_bytes);
  auto* scales = carver_.take<float>(count_scales(rows, first.cols));

  if (!carver_.measuring()) {
    int64_t row = 0;
    for (const Weight* part : parts) {
      add_slabs(*part, data + row * row_bytes, scales + count_scales(row, first.cols));
      row += padded_rows(*part);
    }
  }
  return {first.format, data, scales, groups, static_cast<int>(rows / groups), first.cols};
}

void WeightStore::add_slabs(const Weight& weight, std::byte* data, float* scales) {
  const int slab_rows = round_up(ceil_div(kSlabValues, weight.cols), kScaleBlock);
  for (int row = 0; row < weight.rows; row += slab_rows) {
    slabs_.push_back({&weight, row, std::min(slab_rows, weight.rows - row),
                      data + int64_t{row} * weight.cols * size_of(weight.format),
                      scales + count_scales(row, weight.cols)});
  }
}

const float* WeightStore::floats(const Parts& parts) {
  std::vector<float> values;
  for (const Weight* part : parts) {
    const size_t start = values.size();
    values.resize(start + part->size());
    read_floats(*part, 0, part->size(), values.data() + start);
  }
  return floats(values);
}

const float* WeightStore::floats(std::span<const float> values) {
  floats_.push_back({{values.begin(), values.end()}, carver_.take<float>(std::ssize(values))});
  return floats_.back().data;
}

void WeightStore::load(const std::function<void(int64_t, int64_t)>& on_progress) const {
  check(cudaMemset(memory_, 0, bytes()));  // The padding.
  for (const auto& [values, data] : floats_) {
    check(cudaMemcpy(data, values.data(), values.size() * sizeof(float), cudaMemcpyHostToDevice));
  }

  int64_t total = 0;
  int64_t largest = 0;
  for (const Slab& slab : slabs_) {
    total += slab.size();
    largest = std::max(largest, slab.size());
  }

  std::atomic<size_t> next = 0;
  std::atomic<int64_t> done = 0;
  const auto upload_slabs = [&] {
    Uploader uploader(largest * sizeof(float));
    for (size_t i = next++; i < slabs_.size(); i = next++) {
      uploader.upload(slabs_[i]);
      done += slabs_[i].size();
    }
    uploader.finish();
  };
  std::vector<std::future<void>> threads(std::clamp(std::thread::hardware_concurrency(), 1U, kMaxUploaders));
  for (auto& thread : threads) thread = std::async(std::launch::async, upload_slabs);
  for (auto& thread : threads) {
    while (thread.wait_for(std::chrono::milliseconds(100)) == std::future_status::timeout) {
      if (on_progress) on_progress(done, total);
    }
    thread.get();
  }
  if (on_progress) on_progress(total, total);
}

}  // namespace headrace::cuda
