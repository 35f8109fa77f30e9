// The three kinds of memory that ops work on: weights, activations and the KV cache.
#pragma once

#include <optional>
#include <span>

#include "device.h"
#include "pages.h"

namespace samebit {

// [outputs][inputs] weights, packed for one kernel set. Threads may fill different rows at once.
class Matrix {
 public:
  // An FP8 matrix has a scale for each output and each `group` inputs, or by default all of them.
  Matrix(const Device& device, WeightType type, int outputs, int inputs, std::optional<int> group);

  int outputs() const { return packed_.outputs; }
  int inputs() const { return packed_.inputs; }

  // Each copies whole row-major rows in: of weights, or of their groups' scales.
  void fill(int first_output, std::span<const std::byte> rows);
  void fill_scales(int first_output, std::span<const float> rows);
  // Rounds finite rows to FP8, with one scale each.
  void fill_quantized(int first_output, std::span<const float> rows);

  // Refuses a kernel set other than the one it was packed for.
  const PackedMatrix& packed_for(const KernelSet& kernels) const;

 private:
  // How many rows of `row_size` there are in `size`, which must lie within the matrix.
  int count_rows(int first_output, size_t size, size_t row_size) const;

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
  KVLayer(CacheType type, int slots, int heads, int head_dim);

  static size_t bytes_per_slot(CacheType type, int heads, int head_dim);

  // Copy consecutive slots out and back in, perhaps to other slots, at bytes_per_slot each.
  void save(int first_slot, std::span<std::byte> out) const;
  void restore(int first_slot, std::span<const std::byte> saved);

  const KVLayout& layout() const { return layout_; }
  size_t size() const { return pages_.size(); }

  const int slots;

 private:
  // Calls copy(address in the cache, offset in the saved form, bytes) for each piece.
  template <class Copy>
  void each_piece(int first_slot, size_t saved_bytes, const Copy& copy) const;

  Pages pages_;
  KVLayout layout_;
};

}  // namespace samebit
