// Stands in for <immintrin.h>, so that isa/avx512.h runs unchanged on any processor.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include <cstring>

// SIMDe 0.7 lacks the conversions below. They follow Intel's descriptions, with every lane on.
namespace emulated {

template <class From, class To, class Result, class Vector>
Result convert_lanes(Vector v) {
  From from[16];
  To to[16];
  static_assert(sizeof from == sizeof(Vector) && sizeof to == sizeof(Result));
  std::memcpy(from, &v, sizeof from);
  for (int i = 0; i < 16; ++i) to[i] = To(from[i]);
  Result result;
  std::memcpy(&result, to, sizeof to);
  return result;
}

// SIMDe's own rounds twice.
inline __m512 fused_multiply_add(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

}  // namespace emulated

#undef _mm512_fmadd_ps
#define _mm512_fmadd_ps emulated::fused_multiply_add
#define _mm512_maskz_cvtepu8_epi32(all, v) emulated::convert_lanes<uint8_t, uint32_t, __m512i>(v)
#define _mm512_maskz_cvtepu16_epi32(all, v) emulated::convert_lanes<uint16_t, uint32_t, __m512i>(v)
#define _mm512_maskz_cvtepi32_epi8(all, v) emulated::convert_lanes<uint32_t, uint8_t, __m128i>(v)
#define _mm512_maskz_cvtepi32_epi16(all, v) emulated::convert_lanes<uint32_t, uint16_t, __m256i>(v)
#define _mm512_maskz_cvtph_ps(all, v) emulated::convert_lanes<_Float16, float, __m512>(v)
#define _mm512_maskz_cvtps_ph(all, v, nearest) emulated::convert_lanes<float, _Float16, __m256i>(v)
