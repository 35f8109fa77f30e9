#include "tensors.h"

#include <cstring>

#include "require.h"
#include "rounding.h"

namespace samebit {
namespace {

size_t element_bytes(CacheType type) { return type == CacheType::kFp8 ? 1 : 2; }

int value_width(int head_dim) { return static_cast<int>(round_up(head_dim, kSumLanes)); }

StateLayout state_layout(int heads, int key_dim, int value_dim, int taps) {
  require(heads > 0 && key_dim > 0 && value_dim > 0 && taps > 0, "a state needs a positive shape");
  require(key_dim <= kLargestStateDim && value_dim <= kLargestStateDim && taps <= kMostTaps,
          "a recurrent head is too large");
  const size_t history = round_up((taps - 1) * (2 * key_dim + value_dim), kSumLanes);
  const size_t memory = key_dim * round_up(value_dim, kWidestStrip);
  return {nullptr, heads, key_dim, value_dim, taps, history, history + memory};
}

}  // namespace

Buffer::Buffer(int capacity, int width) : capacity(capacity), width(width) {
  require(capacity > 0 && width > 0, "a buffer needs a positive shape");
  pages_.reserve(size_t(capacity) * width * sizeof(float));
}

size_t KVLayer::bytes_per_slot(CacheType type, int heads, int head_dim) {
  return heads * (2 * sizeof(float) + (head_dim + value_width(head_dim)) * element_bytes(type));
}

KVLayer::KVLayer(CacheType type, int slots, int heads, int head_dim) : slots(slots) {
  require(slots > 0 && heads > 0 && head_dim > 0, "a cache needs a positive shape");
  require(head_dim <= kLargestHeadDim, "head_dim is too large");
  pages_.reserve(round_up(slots, kStripeSlots) * bytes_per_slot(type, heads, head_dim));
  layout_ = {pages_.data(),
             type,
             heads,
             head_dim,
             value_width(head_dim),
             kTileSlots * (sizeof(float) + head_dim * element_bytes(type)),
             kTileSlots * (sizeof(float) + value_width(head_dim) * element_bytes(type))};
}

template <class Copy>
void KVLayer::each_piece(int first_slot, size_t saved_bytes, const Copy& copy) const {
  const size_t slot_bytes = bytes_per_slot(layout_.type, layout_.heads, layout_.head_dim);
  const size_t count = saved_bytes / slot_bytes, element = element_bytes(layout_.type);
  require(saved_bytes % slot_bytes == 0 && count > 0 && first_slot >= 0 &&
              first_slot % count == 0 && first_slot + count <= size_t(slots),
          "the slots are not a block of the cache");
  size_t offset = 0;
  const auto next = [&](std::byte* address, size_t bytes) {
    copy(address, offset, bytes);
    offset += bytes;
  };
  const bool whole_tiles = count % kTileSlots == 0;
  const size_t scales = kTileSlots * sizeof(float), value_bytes = layout_.value_width * element;
  for (size_t slot = first_slot; slot < first_slot + count; slot += whole_tiles ? kTileSlots : 1) {
    for (int head = 0; head < layout_.heads; ++head) {
      std::byte *keys = layout_.key_tile(head, slot), *values = layout_.value_tile(head, slot);
      if (whole_tiles) {
        next(keys, layout_.key_tile_bytes);
        next(values, layout_.value_tile_bytes);
        continue;
      }
      const size_t lane = slot % kTileSlots;
      for (std::byte* tile : {keys, values}) next(tile + lane * sizeof(float), sizeof(float));
      for (int i = 0; i < layout_.head_dim; ++i)
        next(keys + scales + (i * kTileSlots + lane) * element, element);
      next(values + scales + lane * value_bytes, value_bytes);
    }
  }
}

void KVLayer::save(int first_slot, std::span<std::byte> out) const {
  each_piece(first_slot, out.size(), [&](std::byte* address, size_t offset, size_t bytes) {
    std::memcpy(&out[offset], address, bytes);
  });
}

void KVLayer::restore(int first_slot, std::span<const std::byte> saved) {
  each_piece(first_slot, saved.size(), [&](std::byte* address, size_t offset, size_t bytes) {
    std::memcpy(address, &saved[offset], bytes);
  });
}

void KVLayer::discard(int begin, int end) {
  require(0 <= begin && begin <= end && end <= slots, "the slots lie outside the cache");
  std::byte* first = layout_.stripe(0, round_up(begin, kStripeSlots));
  std::byte* last = layout_.stripe(0, end == slots ? round_up(end, kStripeSlots) : end);
  if (first < last) Pages::discard(first, last - first);
}

size_t StateLayer::bytes_per_slot(int heads, int key_dim, int value_dim, int taps) {
  return heads * state_layout(heads, key_dim, value_dim, taps).head_floats * sizeof(float);
}

StateLayer::StateLayer(const Device& device, int slots, int heads, int key_dim, int value_dim,
                       int taps)
    : slots(slots),
      strip_(kStripPanels * device.kernels.panel_width),
      layout_(state_layout(heads, key_dim, value_dim, taps)),
      slot_bytes_(bytes_per_slot(heads, key_dim, value_dim, taps)) {
  require(slots > 0, "a state layer needs a slot");
  layout_.data = reinterpret_cast<float*>(pages_.reserve(slots * slot_bytes_));
}

template <class Copy>
void StateLayer::each_piece(int slot, size_t saved_bytes, const Copy& copy) const {
  require(slot >= 0 && slot < slots && saved_bytes == slot_bytes_,
          "that is not a slot of the layer");
  size_t offset = 0;
  const auto next = [&](float* address, size_t floats) {
    copy(address, offset, floats * sizeof(float));
    offset += floats * sizeof(float);
  };
  const size_t rows = layout_.key_dim, columns = round_up(layout_.value_dim, kWidestStrip);
  for (int head = 0; head < layout_.heads; ++head) {
    float* history = layout_.data + (size_t(slot) * layout_.heads + head) * layout_.head_floats;
    next(history, layout_.history_floats);
    for (size_t row = 0; row < rows; ++row) {
      for (size_t column = 0; column < columns; column += strip_)
        next(history + layout_.history_floats + column * rows + row * strip_, strip_);
    }
  }
}

void StateLayer::save(int slot, std::span<std::byte> out) const {
  each_piece(slot, out.size(), [&](float* address, size_t offset, size_t bytes) {
    std::memcpy(&out[offset], address, bytes);
  });
}

void StateLayer::restore(int slot, std::span<const std::byte> saved) {
  each_piece(slot, saved.size(), [&](float* address, size_t offset, size_t bytes) {
    std::memcpy(address, &saved[offset], bytes);
  });
}

void StateLayer::discard(int begin, int end) {
  require(0 <= begin && begin <= end && end <= slots, "the slots lie outside the layer");
  if (begin < end) Pages::discard(pages_.data() + begin * slot_bytes_, (end - begin) * slot_bytes_);
}

}  // namespace samebit
