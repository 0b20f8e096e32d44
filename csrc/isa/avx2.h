// The vector interface for AVX2 with FMA and F16C. isa/scalar.h documents each operation.
#pragma once

#include <immintrin.h>

#define MICROSCALE_REGISTER_CONSTRAINT "+x"
#define MICROSCALE_REGISTER_BYTES 32
#include "isa/register.h"

namespace microscale::avx2 {

inline constexpr bool kFusedMultiplyAdd = true;
inline constexpr bool kFastLookup = true;
inline constexpr int kFloatTileRows = 6;
inline constexpr int kIntegerTileRows = 4;
inline constexpr int kStreams = 4;  // On Zen 3, four streams are a fifth faster than one.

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

// vpmaddubsw adds two products into 16 bits and saturates, so the method depends on the weights.
template <int kOffset>
struct Dot {
  // A sum of 16 products with E2M1 weights is at most 16 * 12 * 128 = 24,576 without the offset. So
  // it can accumulate in 16 bits, wrapping on the way, and be widened once at the end. So can
  // int4's.
  static constexpr bool kNarrow = kOffset <= 16;
  // With 8-bit weights even two products would saturate. Moving the activation's sign over to
  // the weight bounds them by 2 * 128 * 127, and needs no offset.
  static constexpr bool kSigned = kOffset == 128;

  static int32_t start(int32_t first, int32_t second) {
    if (kNarrow) return int32_t(uint16_t(-kOffset * first) | uint32_t(-kOffset * second) << 16);
    return kSigned ? 0 : -kOffset * (first + second);
  }

  static Reg<int32_t> add(Reg<int32_t> sums, Reg<uint8_t> weights, const void* four) {
    const auto x = __m256i(broadcast_bytes(four));
    const __m256i pairs =
        kSigned
            ? _mm256_maddubs_epi16(_mm256_abs_epi8(x), _mm256_sign_epi8(__m256i(weights ^ 128), x))
            : _mm256_maddubs_epi16(__m256i(weights), x);
    return kNarrow ? Reg<int32_t>(_mm256_add_epi16(__m256i(sums), pairs)) : sums + widen(pairs);
  }

  static Reg<int32_t> finish(Reg<int32_t> sums) { return kNarrow ? widen(__m256i(sums)) : sums; }

  static Reg<int32_t> widen(__m256i pairs) {
    return Reg<int32_t>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  }
};

}  // namespace microscale::avx2
