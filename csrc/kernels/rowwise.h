// The row-wise ops: norms, activations, residuals and RoPE.
#pragma once

#include "kernels/vector.h"

namespace samebit::SAMEBIT_ISA {

inline void rms_norm(const float* x, int width, const float* weight, float epsilon, float* out) {
  const float squares = lane_sum(width, [&](int i) {
    const Vec v = load_first(x + i, width - i);
    return v * v;
  });
  const Vec inverse = splat(1.0f / __builtin_sqrtf(squares / static_cast<float>(width) + epsilon));
  for (int i = 0; i < width; i += kLanes) {
    store_first(out + i, width - i,
                load_first(x + i, width - i) * inverse * load_first(weight + i, width - i));
  }
}

inline void layer_norm(const float* x, int width, const float* weight, float epsilon, float* out) {
  const float sum = lane_sum(width, [&](int i) { return load_first(x + i, width - i); });
  const Vec mean = splat(sum / static_cast<float>(width));
  for (int i = 0; i < width; i += kLanes)
    store_first(out + i, width - i, load_first(x + i, width - i) - mean);
  rms_norm(out, width, weight, epsilon, out);
}

template <class Combine>
void elementwise(const float* a, const float* b, int width, float* out, const Combine& combine) {
  int i = 0;
  SAMEBIT_UNROLL_TWICE
  for (; i + kLanes <= width; i += kLanes) store(out + i, combine(load(a + i), load(b + i)));
  if (const int left = width - i)
    store_first(out + i, left, combine(load_first(a + i, left), load_first(b + i, left)));
}

inline void add_scaled(const float* a, const float* b, int width, float scale, float* out) {
  elementwise(a, b, width, out,
              [=](Vec left, Vec right) SAMEBIT_INLINE { return fma(splat(scale), right, left); });
}

inline void add(const float* a, const float* b, int width, float* out) {
  elementwise(a, b, width, out, [](Vec left, Vec right) SAMEBIT_INLINE { return left + right; });
}

inline void multiply_rows(const float* a, const float* b, int width, float* out) {
  elementwise(a, b, width, out, [](Vec left, Vec right) SAMEBIT_INLINE { return left * right; });
}

inline void scale(const float* x, int width, float factor, float* out) {
  elementwise(x, x, width, out, [=](Vec v, Vec) SAMEBIT_INLINE { return v * splat(factor); });
}

inline void sigmoid_gate(const float* gate, const float* x, int width, float* out) {
  elementwise(gate, x, width, out, [](Vec g, Vec v) SAMEBIT_INLINE { return sigmoid(g) * v; });
}

inline void swiglu(const float* gate, const float* up, int width, float* out) {
  elementwise(gate, up, width, out, [](Vec g, Vec u) SAMEBIT_INLINE { return g * sigmoid(g) * u; });
}

// GELU in its tanh form, which is g * sigmoid(2 * sqrt(2 / pi) * (g + 0.044715 * g^3)).
SAMEBIT_INLINE inline Vec tanh_form_gelu(Vec g) {
  return g * sigmoid(g * fma(g * g, splat(0x1.2444f2p-4f), splat(0x1.988454p+0f)));
}

inline void gelu_tanh(const float* x, int width, float* out) {
  elementwise(x, x, width, out, [](Vec v, Vec) SAMEBIT_INLINE { return tanh_form_gelu(v); });
}

inline void geglu(const float* gate, const float* up, int width, float* out) {
  elementwise(gate, up, width, out,
              [](Vec g, Vec u) SAMEBIT_INLINE { return tanh_form_gelu(g) * u; });
}

inline void clamped_swiglu(const float* gate, const float* up, int width, float* out) {
  elementwise(gate, up, width, out, [](Vec g, Vec u) SAMEBIT_INLINE {
    const Vec high = splat(7.0f), low = splat(-7.0f);
    g = if_less(high, g, high, g);
    u = if_less(u, low, low, if_less(high, u, high, u));
    return g * sigmoid(g * splat(1.702f)) * (u + splat(1.0f));
  });
}

// An infinity becomes a NaN, so that the cap does not hide it.
inline void soft_cap(const float* x, int width, float cap, float* out) {
  elementwise(x, x, width, out, [=](Vec v, Vec) SAMEBIT_INLINE {
    const Vec zero = splat(0.0f), one = splat(1.0f);
    const Vec decay = exp(minus_magnitude(v) * splat(2.0f / cap));
    const Vec size = (one - decay) / (one + decay) * splat(cap);
    return fma(v, zero, if_less(v, zero, zero - size, size));
  });
}

inline void tanh(const float* x, int width, float* out) { soft_cap(x, width, 1.0f, out); }

// GELU in its erf form, which is max(x, 0) - |x| * Phi(-|x|). The polynomial is log Phi(-|x|). It
// has a pass of its own, because one chain of both would be too long to overlap with the next.
inline void gelu(const float* x, int width, float* out) {
  const auto tail = [](Vec v) SAMEBIT_INLINE {
    return if_less(minus_magnitude(v), splat(-6.0f), splat(-6.0f), minus_magnitude(v));
  };
  for (int i = 0; i < width; i += kSegment) {
    float logs[kSegment];
    const int count = min(kSegment, width - i);
    elementwise(x + i, x + i, count, logs, [&](Vec v, Vec) SAMEBIT_INLINE {
      constexpr float kLog[] = {0x1.06b53ep-11f, 0x1.67e21ep-8f, 0x1.2dd5acp-5f,
                                -0x1.45c50ap-2f, 0x1.988706p-1f, -0x1.62e43p-1f};
      Vec series = splat(0x1.456a5ap-16f);
      SAMEBIT_UNROLL
      for (const float coefficient : kLog) series = fma(series, tail(v), splat(coefficient));
      return series;
    });
    prefetch(x + i + count, kSegment * sizeof(float));
    elementwise(x + i, logs, count, out + i, [&](Vec v, Vec log) SAMEBIT_INLINE {
      return fma(tail(v), exp(log), if_less(v, splat(0.0f), splat(0.0f), v));
    });
  }
}

// The names are the `kind` of `Ops.norm`, `Ops.activate` and `Ops.elementwise`.
constexpr Named<NormKernel> kNorms[] = {{"rms_norm", rms_norm}, {"layer_norm", layer_norm}, {}};
constexpr Named<ActivationKernel> kActivations[] = {
    {"gelu", gelu}, {"gelu_tanh", gelu_tanh}, {"tanh", tanh}, {}};
constexpr Named<ElementwiseKernel> kElementwise[] = {{"add", add},
                                                     {"multiply", multiply_rows},
                                                     {"sigmoid_gate", sigmoid_gate},
                                                     {"swiglu", swiglu},
                                                     {"geglu", geglu},
                                                     {"clamped_swiglu", clamped_swiglu},
                                                     {}};

// Rotates channel i together with channel i + width / 2.
inline void rope(const float* x, int width, const float* rotation, float* out) {
  const int half = width / 2;
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const Vec cos = load_first(rotation + i, left), sin = load_first(rotation + half + i, left);
    const Vec a = load_first(x + i, left), b = load_first(x + i + half, left);
    store_first(out + i, left, a * cos - b * sin);
    store_first(out + i + half, left, b * cos + a * sin);
  }
}

}  // namespace samebit::SAMEBIT_ISA
