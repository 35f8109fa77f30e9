#include "tensors.h"

#include <cstring>

#include "require.h"

namespace samebit {
namespace {

size_t round_up(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

size_t element_bytes(CacheType type) { return type == CacheType::kFp8 ? 1 : 2; }

int value_width(int head_dim) { return static_cast<int>(round_up(head_dim, kSumLanes)); }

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
  pages_.reserve(round_up(slots, kTileSlots) * bytes_per_slot(type, heads, head_dim));
  layout_ = {pages_.data(),
             type,
             heads,
             head_dim,
             value_width(head_dim),
             kTileSlots * bytes_per_slot(type, 1, head_dim)};
}

template <class Copy>
void KVLayer::each_piece(int first_slot, size_t saved_bytes, const Copy& copy) const {
  const size_t slot_bytes = bytes_per_slot(layout_.type, layout_.heads, layout_.head_dim);
  const size_t count = saved_bytes / slot_bytes, element = element_bytes(layout_.type);
  require(saved_bytes % slot_bytes == 0 && count > 0 && first_slot >= 0 &&
              first_slot % count == 0 && first_slot + count <= size_t(slots),
          "the slots are not a block of the cache");
  if (count % kTileSlots == 0) return copy(layout_.data + first_slot * slot_bytes, 0, saved_bytes);
  size_t offset = 0;
  const auto next = [&](std::byte* address, size_t bytes) {
    copy(address, offset, bytes);
    offset += bytes;
  };
  for (size_t slot = first_slot; slot < first_slot + count; ++slot) {
    for (int head = 0; head < layout_.heads; ++head) {
      const size_t lane = slot % kTileSlots, value_bytes = layout_.value_width * element;
      std::byte* at =
          layout_.data + (slot / kTileSlots * layout_.heads + head) * layout_.record_bytes;
      for (int i = 0; i < 2; ++i, at += kTileSlots * sizeof(float))
        next(at + lane * sizeof(float), sizeof(float));
      for (int i = 0; i < layout_.head_dim; ++i, at += kTileSlots * element)
        next(at + lane * element, element);
      next(at + lane * value_bytes, value_bytes);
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

}  // namespace samebit
