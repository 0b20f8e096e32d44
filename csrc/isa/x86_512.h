// The operations that the AVX-512 variants share. They need its F, BW, DQ and VL parts.
// isa/scalar.h documents each.
#pragma once

#include <immintrin.h>

#ifdef __AVX512F__  // not under emulation
#define MICROSCALE_REGISTER_CONSTRAINT "+v"
#endif
#define MICROSCALE_REGISTER_BYTES 64
#include "isa/register.h"

namespace microscale::MICROSCALE_ISA {

inline constexpr bool kFusedMultiplyAdd = true;
inline constexpr bool kFastLookup = true;
inline constexpr bool kLookupWraps = true;
inline constexpr int kFloatTileRows = 12;
inline constexpr int kIntegerTileRows = 8;

// The conversions use zero-masking intrinsics with a full mask, which compile to the same code. GCC
// 12's unmasked intrinsics trigger its own warning about uninitialized values.
inline constexpr uint16_t kAllLanes = 0xFFFF;

inline Reg<float> multiply_add(Reg<float> a, Reg<float> b, Reg<float> c) {
  return Reg<float>(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(c)));
}

inline Reg<uint8_t> lookup(Reg<uint8_t> table, Reg<uint8_t> index) {
  return Reg<uint8_t>(_mm512_shuffle_epi8(__m512i(table), __m512i(index)));
}

template <int kHalf>
inline __m256i half_of(__m512i v) {
  return _mm512_maskz_extracti64x4_epi64(0xF, v, kHalf);
}

inline int32_t reduce_max(Reg<int32_t> v) {
  const __m256i eight = _mm256_max_epi32(half_of<0>(__m512i(v)), half_of<1>(__m512i(v)));
  __m128i m = _mm_max_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1));
  m = _mm_max_epi32(m, _mm_shuffle_epi32(m, 0x4E));
  return _mm_cvtsi128_si32(_mm_max_epi32(m, _mm_shuffle_epi32(m, 0xB1)));
}

inline Reg<uint32_t> load_bytes(const uint8_t* from) {
  return Reg<uint32_t>(_mm512_maskz_cvtepu8_epi32(kAllLanes, read<__m128i>(from)));
}
inline Reg<uint32_t> load_words(const uint16_t* from) {
  return Reg<uint32_t>(_mm512_maskz_cvtepu16_epi32(kAllLanes, read<__m256i>(from)));
}

inline void store_bytes(const Reg<uint32_t>* parts, uint8_t* to) {
  write(to, _mm512_maskz_cvtepi32_epi8(kAllLanes, __m512i(parts[0])));
}
inline void store_words(Reg<uint32_t> v, uint16_t* to) {
  write(to, _mm512_maskz_cvtepi32_epi16(kAllLanes, __m512i(v)));
}

inline Reg<float> load_float16(const uint16_t* from) {
  return Reg<float>(_mm512_maskz_cvtph_ps(kAllLanes, read<__m256i>(from)));
}

inline void store_float16(Reg<float> v, uint16_t* to) {
  write(to, _mm512_maskz_cvtps_ph(kAllLanes, __m512(v), _MM_FROUND_TO_NEAREST_INT));
}

inline Reg<uint8_t> with_sign(Reg<uint8_t> v, Reg<uint8_t> signs) {
  return Reg<int8_t>(signs) < 0 ? -v : v;
}

// isa/pair_dot.h documents these three.
inline Reg<uint8_t> absolute(Reg<uint8_t> v) { return Reg<uint8_t>(_mm512_abs_epi8(__m512i(v))); }
inline Reg<uint16_t> multiply_pairs(Reg<uint8_t> unsigned_bytes, Reg<uint8_t> signed_bytes) {
  return Reg<uint16_t>(_mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes)));
}
inline Reg<int32_t> add_pairs(Reg<uint16_t> v) {
  return Reg<int32_t>(_mm512_madd_epi16(__m512i(v), _mm512_set1_epi16(1)));
}

}  // namespace microscale::MICROSCALE_ISA
