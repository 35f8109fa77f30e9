// The ops in which each row stands alone: norms, activations, residuals and RoPE.
#pragma once

#include "kernels/vector.h"

namespace samebit::SAMEBIT_ISA {

inline void rms_norm(ThreadPool& pool, Rows x, const float* weight, float epsilon, float* out) {
  const int width = x.width;
  for_each_row(pool, x, [&](int row) {
    const float* in = row_at(x, row);
    const float squares = lane_sum(width, [&](int i) {
      const Vec v = load_first(in + i, width - i);
      return v * v;
    });
    const Vec inverse =
        splat(1.0f / __builtin_sqrtf(squares / static_cast<float>(width) + epsilon));
    for (int i = 0; i < width; i += kLanes) {
      store_first(out + size_t(row) * width + i, width - i,
                  load_first(in + i, width - i) * inverse * load_first(weight + i, width - i));
    }
  });
}

template <class Combine>
void elementwise(ThreadPool& pool, Rows a, const float* b, float* out, const Combine& combine) {
  for_each_row(pool, a, [&](int row) {
    for (int i = 0; i < a.width; i += kLanes) {
      const size_t at = size_t(row) * a.width + i;
      const int left = a.width - i;
      store_first(out + at, left, combine(load_first(a.data + at, left), load_first(b + at, left)));
    }
  });
}

inline void add(ThreadPool& pool, Rows a, const float* b, float scale, float* out) {
  elementwise(pool, a, b, out,
              [=](Vec left, Vec right) SAMEBIT_INLINE { return fma(splat(scale), right, left); });
}

// gate * sigmoid(gate) * up, with the sigmoid taken from e^-|gate|, which cannot overflow.
inline void swiglu(ThreadPool& pool, Rows gate, const float* up, float* out) {
  elementwise(pool, gate, up, out, [](Vec g, Vec u) SAMEBIT_INLINE {
    const Vec zero = splat(0.0f), one = splat(1.0f);
    const Vec decay = exp(if_less(g, zero, g, zero - g));
    return g * (if_less(g, zero, decay, one) / (one + decay)) * u;
  });
}

// Turns channel i of each head with channel i + head_dim / 2.
inline void rope(ThreadPool& pool, Rows x, Rows rotations, float* out) {
  const int half = rotations.width / 2;
  for_each_row(pool, x, [&](int row) {
    const float* rotation = row_at(rotations, row);
    for (int head = 0; head < x.width; head += 2 * half) {
      for (int i = 0; i < half; i += kLanes) {
        const size_t at = size_t(row) * x.width + head + i;
        const int left = half - i;
        const Vec cos = load_first(rotation + i, left), sin = load_first(rotation + half + i, left);
        const Vec a = load_first(x.data + at, left), b = load_first(x.data + at + half, left);
        store_first(out + at, left, a * cos - b * sin);
        store_first(out + at + half, left, b * cos + a * sin);
      }
    }
  });
}

}  // namespace samebit::SAMEBIT_ISA
