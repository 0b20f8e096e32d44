// Stands in for <immintrin.h>, so that the AVX-512 and AMX variants run unchanged on any processor.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/gfni.h>

#include <cmath>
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

// The bfloat16 instructions take subnormals for zero, and give zero for them.
inline float flushed(float v) { return std::fpclassify(v) == FP_SUBNORMAL ? 0 * v : v; }

inline float add_product(float sum, uint16_t a, uint16_t b) {
  const auto value = [](uint32_t bits) { return flushed(__builtin_bit_cast(float, bits << 16)); };
  return flushed(float(double(value(a)) * value(b) + sum));
}

template <class Vector>
__m512 dot_pairs(__m512 sums, Vector a, Vector b) {
  uint16_t x[32], y[32];
  std::memcpy(x, &a, sizeof x);
  std::memcpy(y, &b, sizeof y);
  for (int i = 31; i >= 0; --i) sums[i / 2] = add_product(flushed(sums[i / 2]), x[i], y[i]);
  return sums;
}

// Every tile has 16 rows of 64 bytes, which is the only configuration that the kernels load.
inline thread_local uint16_t tiles[8][16][32];

inline void load_tile(int tile, const void* from, int64_t stride) {
  for (int row = 0; row < 16; ++row)
    std::memcpy(tiles[tile][row], static_cast<const char*>(from) + row * stride, 64);
}

__attribute__((noinline)) inline void multiply_tiles(int c, int a, int b) {
  for (int row = 0; row < 16; ++row) {
    float sums[16];
    std::memcpy(sums, tiles[c][row], sizeof sums);
    for (int n = 0; n < 16; ++n) {
      float parts[2] = {};
      for (int k = 0; k < 32; ++k)
        parts[k % 2] = add_product(parts[k % 2], tiles[a][row][k], tiles[b][k / 2][2 * n + k % 2]);
      sums[n] = flushed(flushed(sums[n]) + flushed(parts[0] + parts[1]));
    }
    std::memcpy(tiles[c][row], sums, sizeof sums);
  }
}

}  // namespace emulated

#define __m512bh __m512i
#define _mm512_dpbf16_ps emulated::dot_pairs
#define _tile_loadconfig(from) static_cast<void>(from)
#define _tile_storeconfig(to) static_cast<void>(to)
#define _tile_zero(tile) std::memset(emulated::tiles[tile], 0, 1024)
#define _tile_loadd emulated::load_tile
#define _tile_stream_loadd emulated::load_tile
#define _tile_stored(tile, to, stride) std::memcpy(to, emulated::tiles[tile], 16 * stride)
#define _tile_dpbf16ps emulated::multiply_tiles

#undef _mm512_madd_epi16  // SIMDe 0.7 gives this alias the wrong arguments.
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_fmadd_ps
#define _mm512_fmadd_ps emulated::fused_multiply_add
#define _mm512_maskz_cvtepu8_epi32(all, v) emulated::convert_lanes<uint8_t, uint32_t, __m512i>(v)
#define _mm512_maskz_cvtepu16_epi32(all, v) emulated::convert_lanes<uint16_t, uint32_t, __m512i>(v)
#define _mm512_maskz_cvtepi32_epi8(all, v) emulated::convert_lanes<uint32_t, uint8_t, __m128i>(v)
#define _mm512_maskz_cvtepi32_epi16(all, v) emulated::convert_lanes<uint32_t, uint16_t, __m256i>(v)
#define _mm512_maskz_cvtph_ps(all, v) emulated::convert_lanes<_Float16, float, __m512>(v)
#define _mm512_maskz_cvtps_ph(all, v, nearest) emulated::convert_lanes<float, _Float16, __m256i>(v)
