// The sampler's passes over a whole vocabulary.
#pragma once

#include "kernels/vector.h"

namespace samebit::SAMEBIT_ISA {

inline float sum_exp(const float* x, int count, float peak) {
  return lane_sum(count, [&](int i) SAMEBIT_INLINE {
    return exp(load_first(x + i, count - i, -kInfinity) - splat(peak));
  });
}

inline void temper(const float* logits, int count, float peak, float temperature, float* scores,
                   float* weights) {
  for (int i = 0; i < count; i += kLanes) {
    const Vec score = (load_first(logits + i, count - i, peak) - splat(peak)) / splat(temperature);
    store_first(scores + i, count - i, score);
    store_first(weights + i, count - i, exp(score));
  }
}

// The first 64 bits of Philox4x32-10, with the seed as key and (token id, position, choice, 0) as
// counter. Integers are exact, so the compiler may vectorise this as it likes.
inline void random_bits(NoiseKey key, const uint32_t* token_ids, int count, uint64_t* out) {
  constexpr uint64_t kMultiplier0 = 0xD2511F53, kMultiplier1 = 0xCD9E8D57;
  constexpr uint32_t kKeyStep0 = 0x9E3779B9, kKeyStep1 = 0xBB67AE85;
  for (int i = 0; i < count; ++i) {
    uint32_t c0 = token_ids[i], c1 = key.position, c2 = key.choice, c3 = 0;
    auto k0 = static_cast<uint32_t>(key.seed), k1 = static_cast<uint32_t>(key.seed >> 32);
    SAMEBIT_UNROLL
    for (int round = 0; round < 10; ++round, k0 += kKeyStep0, k1 += kKeyStep1) {
      const uint64_t product0 = kMultiplier0 * c0, product1 = kMultiplier1 * c2;
      c0 = static_cast<uint32_t>(product1 >> 32) ^ c1 ^ k0;
      c2 = static_cast<uint32_t>(product0 >> 32) ^ c3 ^ k1;
      c1 = static_cast<uint32_t>(product1);
      c3 = static_cast<uint32_t>(product0);
    }
    out[i] = uint64_t{c0} << 32 | c1;
  }
}

}  // namespace samebit::SAMEBIT_ISA
