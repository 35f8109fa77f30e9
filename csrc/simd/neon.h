// Vector primitives for AArch64 NEON. portable.h says what each one means.
#pragma once

#include <arm_neon.h>

#include <cstdint>

namespace samebit::SAMEBIT_ISA {

// Two registers a vector: 32 registers then hold the same tiles as AVX2's 16.
struct Vec {
  float32x4_t lo, hi;
};
constexpr int kLanes = 8;
constexpr int kAccumulators = 12;

inline Vec splat(float x) { return {vdupq_n_f32(x), vdupq_n_f32(x)}; }
inline Vec load(const float* p) { return {vld1q_f32(p), vld1q_f32(p + 4)}; }

inline void store(float* p, Vec v) {
  vst1q_f32(p, v.lo);
  vst1q_f32(p + 4, v.hi);
}

inline Vec operator+(Vec a, Vec b) { return {a.lo + b.lo, a.hi + b.hi}; }
inline Vec operator-(Vec a, Vec b) { return {a.lo - b.lo, a.hi - b.hi}; }
inline Vec operator*(Vec a, Vec b) { return {a.lo * b.lo, a.hi * b.hi}; }
inline Vec operator/(Vec a, Vec b) { return {a.lo / b.lo, a.hi / b.hi}; }
inline Vec max(Vec a, Vec b) { return {vmaxq_f32(a.lo, b.lo), vmaxq_f32(a.hi, b.hi)}; }

inline Vec fma(Vec a, Vec b, Vec c) {
  return {vfmaq_f32(c.lo, a.lo, b.lo), vfmaq_f32(c.hi, a.hi, b.hi)};
}

inline Vec if_less(Vec a, Vec b, Vec yes, Vec no) {
  return {vbslq_f32(vcltq_f32(a.lo, b.lo), yes.lo, no.lo),
          vbslq_f32(vcltq_f32(a.hi, b.hi), yes.hi, no.hi)};
}

template <int Bits>
inline Vec shift_left(Vec v) {
  return {vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(v.lo), Bits)),
          vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(v.hi), Bits))};
}

inline Vec load_f16(const uint16_t* p) {
  const float16x8_t halves = vreinterpretq_f16_u16(vld1q_u16(p));
  return {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}

inline Vec load_e4m3(const uint8_t* p) {
  const int16x8_t wide = vshll_n_s8(vreinterpret_s8_u8(vld1_u8(p)), 7);
  const float16x8_t halves = vreinterpretq_f16_s16(vandq_s16(wide, vdupq_n_s16(~0x4000)));
  return {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}

inline void store_f16(uint16_t* p, Vec v) {
  vst1q_u16(p, vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(v.lo), v.hi)));
}

inline void load_bf16_pairs(const uint16_t* p, Vec& even, Vec& odd) {
  const uint16x8_t zero = vdupq_n_u16(0), lo = vld1q_u16(p), hi = vld1q_u16(p + 8);
  even = {vreinterpretq_f32_u16(vtrn1q_u16(zero, lo)), vreinterpretq_f32_u16(vtrn1q_u16(zero, hi))};
  odd = {vreinterpretq_f32_u16(vtrn2q_u16(zero, lo)), vreinterpretq_f32_u16(vtrn2q_u16(zero, hi))};
}

}  // namespace samebit::SAMEBIT_ISA
