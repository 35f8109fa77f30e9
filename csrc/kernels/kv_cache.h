// Writing keys and values into the cache. kernel_set.h has the layout.
#pragma once

#include "kernels/vector.h"

namespace samebit::SAMEBIT_ISA {

// Finds the parts of one head's records by slot.
class HeadCache {
 public:
  HeadCache(const KVLayout& layout, int head)
      : data_(layout.data + head * layout.record_bytes),
        tile_bytes_(layout.heads * layout.record_bytes),
        head_dim_(layout.head_dim),
        value_width_(layout.value_width) {}

  float* key_scale(size_t slot) const { return scales(slot) + slot % kTileSlots; }
  float* value_scale(size_t slot) const { return key_scale(slot) + kTileSlots; }

  // A key's channels are kTileSlots apart.
  uint16_t* key(size_t slot) const { return halves(slot) + slot % kTileSlots; }

  uint16_t* value(size_t slot) const {
    return halves(slot) + head_dim_ * kTileSlots + slot % kTileSlots * value_width_;
  }

 private:
  float* scales(size_t slot) const {
    return reinterpret_cast<float*>(data_ + slot / kTileSlots * tile_bytes_);
  }
  uint16_t* halves(size_t slot) const {
    return reinterpret_cast<uint16_t*>(scales(slot) + 2 * kTileSlots);
  }

  std::byte* data_;
  size_t tile_bytes_, head_dim_, value_width_;
};

// Stores x / scale as float16, `stride` apart, and returns the scale: the power of two that brings
// the largest magnitude into [2^14, 2^15), but at least 2^-40. `x` is finite.
inline float narrow(const float* x, int count, uint16_t* out, int stride) {
  constexpr int kBias = 127, kHeadroom = 14, kLowestExponent = -40;
  Vec largest = splat(0.0f);
  for (int i = 0; i < count; i += kLanes) {
    const Vec v = load_first(x + i, count - i);
    largest = max(largest, max(v, splat(0.0f) - v));
  }
  const int field = __builtin_bit_cast(int32_t, max_lane(largest)) >> 23 & 0xFF;
  const int exponent = max(field - kBias - kHeadroom, kLowestExponent);
  const Vec inverse = splat(__builtin_bit_cast(float, (kBias - exponent) << 23));
  for (int i = 0; i < count; i += kLanes) {
    uint16_t halves[kLanes];
    store_f16(halves, load_first(x + i, count - i) * inverse);
    for (int lane = 0; lane < min(kLanes, count - i); ++lane)
      out[(i + lane) * stride] = halves[lane];
  }
  return __builtin_bit_cast(float, (kBias + exponent) << 23);
}

inline void write_cache(ThreadPool& pool, const AttentionArgs& args) {
  const int head_dim = args.cache.head_dim;
  for_each_row(pool, args.keys, [&](int row) {
    const float *keys = row_at(args.keys, row), *values = row_at(args.values, row);
    if (!all_finite(keys, args.keys.width) || !all_finite(values, args.values.width)) {
      args.row_finite[row] = false;  // its slot keeps what it held, and its sequence fails
      return;
    }
    const int slot = args.row_slots[row];
    for (int head = 0; head < args.cache.heads; ++head) {
      const HeadCache cache(args.cache, head);
      *cache.key_scale(slot) =
          narrow(keys + head * head_dim, head_dim, cache.key(slot), kTileSlots);
      *cache.value_scale(slot) = narrow(values + head * head_dim, head_dim, cache.value(slot), 1);
    }
  });
}

}  // namespace samebit::SAMEBIT_ISA
