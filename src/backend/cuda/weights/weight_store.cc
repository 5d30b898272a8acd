#include "backend/cuda/weights/weight_store.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <thread>

#include "backend/cuda/device.h"
#include "backend/cuda/runtime/handles.h"
#include "backend/cuda/weights/convert.h"
#include "core/error.h"

namespace headrace::cuda {
namespace {

constexpr int kColumnMultiple = 64;
constexpr int kSlabValues = 4 << 20;
constexpr unsigned kMaxUploaders = 8;  // One thread copies out of the page cache at a fraction of the bus's speed.

}  // namespace

// One thread's way to the device.
class WeightStore::Uploader {
 public:
  explicit Uploader(size_t staging_bytes)
      : host_(allocate_pinned(staging_bytes)), device_(allocate_device(staging_bytes)) {}

  void upload(const Slab& slab) {
    if (is_packed(*slab.weight)) return copy_packed(slab);
    const Weight& weight = *slab.weight;
    Conversion conversion{.rows = slab.rows,
                          .cols = weight.cols,
                          .format = weight.format,
                          .data = slab.data,
                          .scales = reinterpret_cast<float*>(slab.scales)};
    if (const auto* random = std::get_if<RandomValues>(&weight.values)) {
      conversion.random = *random;
      conversion.random_slice = weight.in_whole();
      conversion.random_slice.first_row += slab.first_row;
      return convert(conversion, stream_.get());
    }

    finish();
    if (const auto* stored = std::get_if<StoredValues>(&weight.values)) {
      conversion.stored_dtype = stored->dtype;
      read_stored(weight, slab.first_row, slab.rows, host_.get());
    } else {
      conversion.stored_dtype = DType::kFloat32;
      read_floats(weight, int64_t{slab.first_row} * weight.cols, slab.size(), reinterpret_cast<float*>(host_.get()));
    }
    send(device_.get(), host_.get(), slab.size() * size_of(conversion.stored_dtype));
    conversion.stored = device_.get();
    convert(conversion, stream_.get());
  }

  void finish() { check(cudaStreamSynchronize(stream_.get())); }

 private:
  void copy_packed(const Slab& slab) {
    const Weight& weight = *slab.weight;
    const int64_t codes = code_bytes(weight.format, slab.size());
    finish();
    read_codes(weight, slab.first_row, slab.rows, host_.get());
    read_scales(weight, slab.first_row, slab.rows, host_.get() + codes);
    send(slab.data, host_.get(), codes);
    send(slab.scales, host_.get() + codes, scale_bytes(weight.format, slab.rows, weight.cols));
  }

  void send(void* to, const void* from, size_t bytes) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream_.get()));
  }

  PinnedMemory host_;
  DeviceMemory device_;
  OwnedStream stream_ = make_stream();
};

Matrix WeightStore::matrix(const Parts& parts, int groups) {
  const Weight& first = *parts.front();
  if (first.format == WeightFormat::kFloat32) {
    throw SetupError("the GPU computes in bfloat16; use --dtype bfloat16, or --device cpu for float32");
  }
  const int multiple = is_4bit(first.format) ? 2 * kColumnMultiple : kColumnMultiple;
  if (first.cols % multiple != 0) {
    throw SetupError(fmt::format("{} has {} columns, and the GPU kernels need a multiple of {}; use --device cpu",
                                 first.name, first.cols, multiple));
  }

  int64_t rows = 0;
  for (const Weight* part : parts) {
    invariant(part->cols == first.cols && part->format == first.format, "stacked weights are alike");
    rows += padded_rows(*part);
  }
  auto* data = carver_.take<std::byte>(code_bytes(first.format, rows * first.cols));
  auto* scales = carver_.take<std::byte>(scale_bytes(first.format, rows, first.cols));

  if (!carver_.measuring()) {
    int64_t row = 0;
    for (const Weight* part : parts) {
      add_slabs(*part, data + code_bytes(first.format, row * first.cols),
                scales + scale_bytes(first.format, row, first.cols));
      row += padded_rows(*part);
    }
  }
  return {.format = first.format,
          .data = data,
          .scales = is_fp8(first.format) ? reinterpret_cast<const float*>(scales) : nullptr,
          .group_scales = is_4bit(first.format) ? scales : nullptr,
          .groups = groups,
          .rows = static_cast<int>(rows / groups),
          .cols = first.cols};
}

void WeightStore::add_slabs(const Weight& weight, std::byte* data, std::byte* scales) {
  const int slab_rows = round_up(ceil_div(kSlabValues, weight.cols), kScaleBlock);
  for (int row = 0; row < weight.rows; row += slab_rows) {
    slabs_.push_back({&weight, row, std::min(slab_rows, weight.rows - row),
                      data + code_bytes(weight.format, int64_t{row} * weight.cols),
                      scales + scale_bytes(weight.format, row, weight.cols)});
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

const std::byte* WeightStore::copy_bytes(std::span<const std::byte> bytes) {
  copies_.push_back({{bytes.begin(), bytes.end()}, carver_.take<std::byte>(std::ssize(bytes))});
  return copies_.back().data;
}

void WeightStore::load(const std::function<void(int64_t, int64_t)>& on_progress) const {
  check(cudaMemset(memory_, 0, bytes()));  // The padding.
  for (const auto& [bytes, data] : copies_) check(cudaMemcpy(data, bytes.data(), bytes.size(), cudaMemcpyHostToDevice));

  int64_t total = 0;
  int64_t largest = 0;
  for (const Slab& slab : slabs_) {
    total += slab.size();
    largest = std::max(largest, slab.size());
  }

  std::atomic<size_t> next = 0;
  std::atomic<int64_t> done = 0;
  const auto upload_slabs = [&, gpu = current_gpu()] {
    use_gpu(gpu);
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
