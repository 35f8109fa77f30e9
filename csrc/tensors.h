// The three kinds of memory that ops work on: weights, activations and the KV cache.
#pragma once

#include <span>

#include "device.h"
#include "pages.h"

namespace samebit {

// [outputs][inputs] weights, packed for one kernel set.
class Matrix {
 public:
  Matrix(const Device& device, WeightType type, int outputs, int inputs);

  int outputs() const { return packed_.outputs; }
  int inputs() const { return packed_.inputs; }

  // Copies whole row-major rows in. Threads may fill different rows at the same time.
  void fill(int first_output, std::span<const std::byte> rows);

  // Refuses a kernel set other than the one it was packed for.
  const PackedMatrix& packed_for(const KernelSet& kernels) const;

 private:
  const KernelSet& kernels_;
  Pages pages_;
  PackedMatrix packed_;
};

// Room for one activation of up to `capacity` rows.
class Buffer {
 public:
  Buffer(int capacity, int width);

  float* data() const { return reinterpret_cast<float*>(pages_.data()); }
  Rows rows(int count) const { return {data(), count, width}; }

  const int capacity;
  const int width;

 private:
  Pages pages_;
};

// One layer's keys and values. It takes RAM only as its slots are written.
class KVLayer {
 public:
  KVLayer(int slots, int heads, int head_dim);

  static size_t bytes_per_slot(int heads, int head_dim);

  const KVLayout& layout() const { return layout_; }
  size_t size() const { return pages_.size(); }

  const int slots;

 private:
  Pages pages_;
  KVLayout layout_;
};

}  // namespace samebit
