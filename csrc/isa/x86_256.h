// The operations that the variants with 256-bit x86 registers share. They need AVX2, FMA and F16C.
// isa/scalar.h documents each.
#pragma once

#include <immintrin.h>

#define MICROSCALE_REGISTER_CONSTRAINT "+x"
#define MICROSCALE_REGISTER_BYTES 32
#include "isa/register.h"

namespace microscale::MICROSCALE_ISA {

inline constexpr bool kFusedMultiplyAdd = true;
inline constexpr bool kFastLookup = true;
inline constexpr bool kLookupWraps = true;
inline constexpr int kFloatTileRows = 6;
inline constexpr int kIntegerTileRows = 4;

inline Reg<float> multiply_add(Reg<float> a, Reg<float> b, Reg<float> c) {
  return _mm256_fmadd_ps(a, b, c);
}

inline Reg<uint8_t> lookup(Reg<uint8_t> table, Reg<uint8_t> index) {
  return Reg<uint8_t>(_mm256_shuffle_epi8(__m256i(table), __m256i(index)));
}

inline __m128i low_half(__m256i v) { return _mm256_castsi256_si128(v); }
inline __m128i high_half(__m256i v) { return _mm256_extracti128_si256(v, 1); }

inline int32_t reduce_max(Reg<int32_t> v) {
  __m128i m = _mm_max_epi32(low_half(__m256i(v)), high_half(__m256i(v)));
  m = _mm_max_epi32(m, _mm_shuffle_epi32(m, 0x4E));
  return _mm_cvtsi128_si32(_mm_max_epi32(m, _mm_shuffle_epi32(m, 0xB1)));
}

inline Reg<uint32_t> load_bytes(const uint8_t* from) {
  return Reg<uint32_t>(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i_u*)from)));
}
inline Reg<uint32_t> load_words(const uint16_t* from) {
  return Reg<uint32_t>(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i_u*)from)));
}

inline void store_bytes(const Reg<uint32_t>* parts, uint8_t* to) {
  // The packs work within 128 bits, which leaves the groups of four in the order 0, 2, 1, 3.
  const __m256i words = _mm256_packus_epi32(__m256i(parts[0]), __m256i(parts[1]));
  const __m128i bytes = _mm_packus_epi16(low_half(words), high_half(words));
  _mm_storeu_si128((__m128i_u*)to, _mm_shuffle_epi32(bytes, 0xD8));
}
inline void store_words(Reg<uint32_t> v, uint16_t* to) {
  _mm_storeu_si128((__m128i_u*)to, _mm_packus_epi32(low_half(__m256i(v)), high_half(__m256i(v))));
}

inline Reg<float> load_float16(const uint16_t* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u*)from));
}

inline void store_float16(Reg<float> v, uint16_t* to) {
  _mm_storeu_si128((__m128i_u*)to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

inline Reg<uint8_t> with_sign(Reg<uint8_t> v, Reg<uint8_t> signs) {
  return Reg<uint8_t>(_mm256_sign_epi8(__m256i(v), __m256i(signs)));
}

// isa/pair_dot.h documents these three.
inline Reg<uint8_t> absolute(Reg<uint8_t> v) { return Reg<uint8_t>(_mm256_abs_epi8(__m256i(v))); }
inline Reg<uint16_t> multiply_pairs(Reg<uint8_t> unsigned_bytes, Reg<uint8_t> signed_bytes) {
  return Reg<uint16_t>(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
}
inline Reg<int32_t> add_pairs(Reg<uint16_t> v) {
  return Reg<int32_t>(_mm256_madd_epi16(__m256i(v), _mm256_set1_epi16(1)));
}

}  // namespace microscale::MICROSCALE_ISA
