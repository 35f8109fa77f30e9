// Helpers for all kernels: partial vectors, FMA chains, lane sums and exp.
#pragma once

#include SAMEBIT_SIMD_HEADER

#include <cstring>

#include "kernel_set.h"

#define SAMEBIT_NO_UNROLL _Pragma("GCC unroll 1")
// Portable vectors are not in registers, so unrolling them would only slow the build.
#ifdef SAMEBIT_LANES
#define SAMEBIT_UNROLL SAMEBIT_NO_UNROLL
#else
#define SAMEBIT_UNROLL _Pragma("GCC unroll 32")
#endif
#define SAMEBIT_UNROLL_TWICE _Pragma("GCC unroll 2")
#define SAMEBIT_INLINE __attribute__((always_inline))

namespace samebit::SAMEBIT_ISA {

constexpr float kInfinity = __builtin_inff();
constexpr int kVectorBytes = kLanes * sizeof(float);
constexpr int kCacheLine = 64;
constexpr int kTableBytes = 16;  // byte shuffles stay within pieces of this size

// Kernels use no library code that might be emitted out of line, not even std::min: the linker
// would keep one copy for the whole module, and it could be the AVX-512 one.
constexpr int min(int a, int b) { return a < b ? a : b; }
constexpr int max(int a, int b) { return a < b ? b : a; }
constexpr int clamp(int x, int low, int high) { return min(max(x, low), high); }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
constexpr int round_down(int a, int b) { return a / b * b; }

// Where part `index` starts, when `total` things are cut into `parts` of nearly equal size.
constexpr int part_start(int total, int parts, int index) {
  return static_cast<int>(int64_t{total} * index / parts);
}

inline float* row_at(const Rows& rows, int index) {
  return rows.data + size_t(rows.order ? rows.order[index] : index) * rows.width;
}

// Calls body.operator()<count>() for a `count` from 1 to Max that is known only at run time.
template <int Max, class Body>
SAMEBIT_INLINE inline void with_constant(int count, const Body& body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, body);
  }
  body.template operator()<Max>();
}

SAMEBIT_INLINE inline void prefetch(const void* start, int bytes) {
  for (int i = 0; i < bytes; i += kCacheLine)
    __builtin_prefetch(static_cast<const char*>(start) + i);
}

// Loads at most `count` floats. The other lanes hold `fill`.
SAMEBIT_INLINE inline Vec load_first(const float* p, int count, float fill = 0.0f) {
  if (count >= kLanes) [[likely]]
    return load(p);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? p[i] : fill;
  return load(lanes);
}

// Stores at most `count` floats.
SAMEBIT_INLINE inline void store_first(float* p, int count, Vec v) {
  if (count >= kLanes) [[likely]]
    return store(p, v);
  float lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < count; ++i) p[i] = lanes[i];
}

// Does each row's pending work and calls body(row), on several threads if there is enough work.
template <class Body>
void for_each_row(ThreadPool& pool, const Rows& rows, const Body& body) {
  constexpr int kFloatsPerTask = 8192;
  const int step = ceil_div(kFloatsPerTask, rows.width);
  pool.run(ceil_div(rows.count, step), 0, [&](int task, std::byte*) {
    for (int row = task * step; row < min(rows.count, (task + 1) * step); ++row) {
      if (rows.pending.run) rows.pending.run(rows.pending.context, row);
      body(row);
    }
  });
}

inline void finish(ThreadPool& pool, Rows rows) {
  if (rows.pending.run) for_each_row(pool, rows, [](int) {});
}

// A tile of dot products in registers. Each lane is one output, and takes its terms one at a time
// in ascending order, so the tile's shape cannot change a bit of any result.
template <int RowCount, int VectorCount>
struct Chains {
  Vec sums[RowCount][VectorCount];

  SAMEBIT_INLINE Chains() {
    each([&](int r, int v) SAMEBIT_INLINE { sums[r][v] = splat(0.0f); });
  }

  template <class Body>
  SAMEBIT_INLINE static void each(const Body& body) {
    SAMEBIT_UNROLL
    for (int r = 0; r < RowCount; ++r) {
      SAMEBIT_UNROLL
      for (int v = 0; v < VectorCount; ++v) body(r, v);
    }
  }

  // For i from `begin` to `end`, in the rows that takes(r, i) accepts:
  //   sums[r][v] = fma(scalar(r, i), vector(i, v), sums[r][v])
  template <class Scalar, class Vector, class Takes>
  SAMEBIT_INLINE void extend(int begin, int end, const Scalar& scalar, const Vector& vector,
                             const Takes& takes) {
    SAMEBIT_NO_UNROLL
    for (int i = begin; i < end; ++i) {
      each([&](int r, int v) SAMEBIT_INLINE {
        if (takes(r, i)) sums[r][v] = fma(splat(scalar(r, i)), vector(i, v), sums[r][v]);
      });
    }
  }

  // The same in all rows. The shorter side of the tile is held in registers.
  template <class Scalar, class Vector>
  SAMEBIT_INLINE void extend(size_t begin, size_t end, const Scalar& scalar, const Vector& vector) {
    SAMEBIT_UNROLL_TWICE
    for (size_t i = begin; i < end; ++i) {
      Vec factors[RowCount], vectors[VectorCount];
      const auto step = [&](int r, int v) SAMEBIT_INLINE {
        if (v == 0) factors[r] = splat(scalar(r, i));
        if (r == 0) vectors[v] = vector(i, v);
        sums[r][v] = fma(factors[r], vectors[v], sums[r][v]);
      };
      if constexpr (RowCount < VectorCount) {
        Chains<VectorCount, RowCount>::each([&](int v, int r) SAMEBIT_INLINE { step(r, v); });
      } else {
        each(step);
      }
    }
  }
};

// Adds up the terms from `begin`, a multiple of 16, to `end` within one segment, and adds that to
// `lanes`. terms(i) gives kLanes of them from index i, with zeros at `end` and beyond. Term i goes
// to logical lane i % 16.
template <class Terms>
SAMEBIT_INLINE inline void add_to_lanes(float* lanes, int begin, int end, const Terms& terms) {
  Chains<1, kSumLanes / kLanes> segment;
  for (int i = begin; i < end; i += kSumLanes) {
    segment.each([&](int, int v) SAMEBIT_INLINE {
      segment.sums[0][v] = segment.sums[0][v] + terms(i + v * kLanes);
    });
  }
  segment.each([&](int, int v) SAMEBIT_INLINE {
    store(lanes + v * kLanes, load(lanes + v * kLanes) + segment.sums[0][v]);
  });
}

inline float fold_lanes(float* lanes) {
  for (int half = kSumLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

// The sum of `count` terms: a lane adds up each segment and then the segments, and the lanes fold
// in halves.
template <class Terms>
SAMEBIT_INLINE inline float lane_sum(int count, const Terms& terms) {
  float lanes[kSumLanes] = {};
  for (int i = 0; i < count; i += kSegment) add_to_lanes(lanes, i, min(count, i + kSegment), terms);
  return fold_lanes(lanes);
}

// The largest of `count` values. Adding zero turns -0 into +0.
inline float maximum(const float* x, int count) {
  Vec even = splat(-kInfinity), odd = even;
  int i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    even = max(even, load(x + i));
    odd = max(odd, load(x + i + kLanes));
  }
  for (; i < count; i += kLanes) even = max(even, load_first(x + i, count - i, -kInfinity));
  return max_lane(max(even, odd)) + 0.0f;
}

inline bool all_finite(const float* x, int count) {
  const Vec zero = splat(0.0f);
  return lane_sum(count, [&](int i) { return load_first(x + i, count - i) * zero; }) == 0.0f;
}

// e^x for x <= 0. It is zero below the cut-off, which keeps products with it clear of denormals.
SAMEBIT_INLINE inline Vec exp(Vec x) {
  constexpr float kCutOff = -64.0f;
  constexpr float kLog2E = 0x1.715476p+0f, kLn2High = 0x1.62e43p-1f, kLn2Low = -0x1.05c61p-29f;
  // Adding this rounds to an integer n, and leaves the exponent field of 2^n in the low bits.
  constexpr float kShifter = 0x1.8p23f + 127.0f;
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};

  const Vec shifted = fma(x, splat(kLog2E), splat(kShifter));
  const Vec n = shifted - splat(kShifter);
  const Vec r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  Vec series = splat(1.0f / 5040);
  SAMEBIT_UNROLL
  for (const float coefficient : kTaylor) series = fma(series, r, splat(coefficient));
  return if_less(x, splat(kCutOff), splat(0.0f), series * shift_left<23>(shifted));
}

SAMEBIT_INLINE inline Vec minus_magnitude(Vec x) {
  const Vec zero = splat(0.0f);
  return if_less(x, zero, x, zero - x);
}

// It is taken from e^-|x|, which cannot overflow.
SAMEBIT_INLINE inline Vec sigmoid(Vec x) {
  const Vec one = splat(1.0f), decay = exp(minus_magnitude(x));
  return if_less(x, splat(0.0f), decay, one) / (one + decay);
}

SAMEBIT_INLINE inline float first_lane(Vec v) {
  float lanes[kLanes];
  store(lanes, v);
  return lanes[0];
}

}  // namespace samebit::SAMEBIT_ISA
