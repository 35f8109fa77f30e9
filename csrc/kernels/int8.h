// Rounding to 8-bit integers in groups: weights as they load, and activations before each product.
#pragma once

#include "kernels/fp8.h"
#include "kernels/weights.h"

namespace samebit::SAMEBIT_ISA {

// A panel is [input / 4][output][4 inputs] bytes: what one lane of a dot instruction takes.
// Each byte is its weight plus kWeightOffset, because x86 needs one factor to be unsigned.
struct Int8 {
  static constexpr size_t offset(size_t input) { return input * kPanelWidth; }
  static constexpr size_t place(size_t input, int output) {
    return offset(input / 4 * 4) + output * 4 + input % 4;
  }
};

struct ActivationGroup {
  int8_t numbers[kActivationGroup];
  float scale;
  int32_t start;  // a dot product's initial value, which cancels the weights' offset
};

// The scale that takes `peak` to 127, but at least 2^-64.
inline float int8_scale(float peak) {
  const float fitted = peak / 127.0f;
  return fitted < 0x1p-64f ? 0x1p-64f : fitted;
}

// Rounds to nearest even: adding 1.5 * 2^23 makes a float32's last place one.
SAMEBIT_INLINE inline int8_t nearest_int8(float x) {
  return static_cast<int8_t>(__builtin_bit_cast(uint32_t, x + 0x1.8p23f));
}

// `row` is finite.
inline void pack_int8(const PackedMatrix& matrix, int output, const float* row) {
  const int panel = output / kPanelWidth, lane = output % kPanelWidth;
  for (int input = 0; input < matrix.inputs; input += kWeightGroup) {
    const int count = min(kWeightGroup, matrix.inputs - input);
    const float scale = int8_scale(largest_magnitude(row + input, count));
    scales_at(matrix, panel, input)[lane] = scale;
    uint8_t numbers[kWeightGroup] = {};
    for (int i = 0; i < count; ++i)
      numbers[i] = static_cast<uint8_t>(nearest_int8(row[input + i] / scale) + kWeightOffset);
    for (int i = 0; i < count; i += 4)
      std::memcpy(lines_at<Int8>(matrix, panel, input) + Int8::place(i, lane), numbers + i, 4);
  }
}

inline float int8_weight(const PackedMatrix& matrix, int output, int input) {
  const int panel = output / kPanelWidth, lane = output % kPanelWidth;
  const int stored = static_cast<int>(lines_at<Int8>(matrix, panel, 0)[Int8::place(input, lane)]);
  return static_cast<int8_t>(stored - kWeightOffset) * scales_at(matrix, panel, input)[lane];
}

// A group's scale also limits the sum of each adjacent pair to 127, so the rounded pair adds up to
// at most 128. AVX2 adds a pair's products in 16 bits, and 128 * 255 does not saturate them. A
// non-finite group gets a non-finite scale, and so non-finite products.
SAMEBIT_INLINE inline float group_peak(const float* x) {
  const Vec zero = splat(0.0f);
  Vec largest = zero, probe = zero;
  SAMEBIT_UNROLL
  for (int i = 0; i < kActivationGroup; i += kLanes) {
    const Vec v = load(x + i), pairs = v + swap_neighbours(v);
    largest = max(largest, max(max(v, zero - v), max(pairs, zero - pairs)));
    probe = probe + pairs * zero;
  }
  return max_lane(if_less(probe, splat(1.0f), largest, splat(kInfinity)));
}

// Some groups of a row, quantized. Each stage takes all of them, which hides its latency.
struct RoundedGroups {
  static constexpr int kMost = 16;

  RoundedGroups(const float* __restrict x, int count) {
    float inverses[kMost];
    for (int g = 0; g < count; ++g) scales[g] = group_peak(x + g * kActivationGroup);
    for (int g = 0; g < kMost; ++g) scales[g] = int8_scale(scales[g]);
    for (int g = 0; g < kMost; ++g) inverses[g] = 1.0f / scales[g];
    for (int g = 0; g < count; ++g, x += kActivationGroup) {
      for (int i = 0; i < kActivationGroup; ++i) numbers[g][i] = nearest_int8(x[i] * inverses[g]);
    }
  }

  alignas(kCacheLine) int8_t numbers[kMost][kActivationGroup];
  float scales[kMost] = {};
};

// Calls take(first input, numbers, scale) for each group of a row. The last is padded with zeros.
template <class Take>
SAMEBIT_INLINE inline void round_activations(const float* row, int width, const Take& take) {
  for (int input = 0; input < width;) {
    const int whole = min(RoundedGroups::kMost, (width - input) / kActivationGroup);
    float padded[kActivationGroup] = {};
    if (!whole) std::memcpy(padded, row + input, (width - input) * sizeof(float));
    const RoundedGroups rounded(whole ? row + input : padded, max(1, whole));
    for (int g = 0; g < max(1, whole); ++g, input += kActivationGroup)
      take(input, rounded.numbers[g], rounded.scales[g]);
  }
}

template <int Count>
SAMEBIT_INLINE inline int sum_of(const int8_t* numbers) {
  int16_t sum = 0;
  for (int i = 0; i < Count; ++i) sum += numbers[i];
  return sum;
}

}  // namespace samebit::SAMEBIT_ISA
