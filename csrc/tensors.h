// The memory that ops write: activations, the KV cache and recurrent states.
#pragma once

#include <functional>
#include <span>

#include "device.h"
#include "pages.h"

namespace samebit {

// Memory for one activation tensor of up to `capacity` rows.
class Buffer {
 public:
  Buffer(int capacity, int width);

  float* data() const { return reinterpret_cast<float*>(pages_.data()); }
  Rows rows(int count) const { return {data(), count, width}; }
  float* row(size_t index) const { return data() + index * width; }

  const int capacity;
  const int width;

 private:
  Pages pages_;
};

// A tensor-parallel collective: fills `out` from `in`, row for row, by exchanging data with other
// ranks.
using Collective = std::function<void(Rows in, Rows out)>;

// One layer's keys and values. It takes RAM only as its slots are written.
class KVLayer {
 public:
  KVLayer(CacheType type, int slots, int heads, int head_dim);

  static size_t bytes_per_slot(CacheType type, int heads, int head_dim);

  // These copy consecutive slots out, and back in to any block. Each slot takes bytes_per_slot.
  void save(int first_slot, std::span<std::byte> out) const;
  void restore(int first_slot, std::span<const std::byte> saved);

  // Releases the RAM of slots [begin, end), except for stripes that they share with other slots.
  void discard(int begin, int end);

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

// One recurrent layer's states, one in each slot. It takes RAM only as its slots are written.
class StateLayer {
 public:
  StateLayer(const Device& device, int slots, int heads, int key_dim, int value_dim, int taps);

  static size_t bytes_per_slot(int heads, int key_dim, int value_dim, int taps);

  // The saved form has each memory by rows, so it is the same for every kernel set.
  void save(int slot, std::span<std::byte> out) const;
  void restore(int slot, std::span<const std::byte> saved);
  void discard(int begin, int end);

  const StateLayout& layout() const { return layout_; }

  const int slots;

 private:
  // Calls copy(address in the layer, offset in the saved form, bytes) for each piece.
  template <class Copy>
  void each_piece(int slot, size_t saved_bytes, const Copy& copy) const;

  const int strip_;
  Pages pages_;
  StateLayout layout_;
  size_t slot_bytes_;
};

}  // namespace samebit
