// Vector primitives for AVX-512. portable.h says what each one means.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace samebit::SAMEBIT_ISA {

using Vec = __m512;
constexpr int kLanes = 16;
constexpr int kAccumulators = 24;

// The zero-masking forms compile to the plain instructions, and unlike the plain forms they do not
// trip GCC 12's uninitialised-value warning inside its own header.
constexpr __mmask16 kAll = 0xFFFF;

inline Vec splat(float x) { return _mm512_set1_ps(x); }
inline Vec load(const float* p) { return _mm512_loadu_ps(p); }
inline void store(float* p, Vec v) { _mm512_storeu_ps(p, v); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(kAll, a, b); }

inline Vec if_less(Vec a, Vec b, Vec yes, Vec no) {
  return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), no, yes);
}

template <int Bits>
inline Vec shift_left(Vec v) {
  return _mm512_castsi512_ps(_mm512_maskz_slli_epi32(kAll, _mm512_castps_si512(v), Bits));
}

inline Vec load_f16(const uint16_t* p) {
  return _mm512_maskz_cvtph_ps(kAll, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(p)));
}

inline Vec load_e4m3(const uint8_t* p) {
  const __m256i wide = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)));
  return _mm512_maskz_cvtph_ps(
      kAll, _mm256_and_si256(_mm256_slli_epi16(wide, 7), _mm256_set1_epi16(~0x4000)));
}

inline void store_f16(uint16_t* p, Vec v) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p),
                      _mm512_maskz_cvtps_ph(kAll, v, _MM_FROUND_TO_NEAREST_INT));
}

inline void load_bf16_pairs(const uint16_t* p, Vec& even, Vec& odd) {
  const __m512i pairs = _mm512_loadu_si512(p);
  even = shift_left<16>(_mm512_castsi512_ps(pairs));
  odd = _mm512_castsi512_ps(_mm512_and_si512(pairs, _mm512_set1_epi32(~0xFFFF)));
}

}  // namespace samebit::SAMEBIT_ISA
