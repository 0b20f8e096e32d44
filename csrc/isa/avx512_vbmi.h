// The variant for AVX-512 with VBMI and GFNI, which decode E2M3 in two steps: Ice Lake and later.
#pragma once

#ifndef MICROSCALE_SCOPE
#define MICROSCALE_SCOPE kE2M3Gemms
#endif
#define MICROSCALE_HAS_WIDE_LOOKUP
#include "isa/avx512.h"

namespace microscale::MICROSCALE_ISA {

// Returns table[index % 64].
inline Reg<uint8_t> wide_lookup(Reg<uint8_t> table, Reg<uint8_t> index) {
  return Reg<uint8_t>(_mm512_maskz_permutexvar_epi8(~0ull, __m512i(index), __m512i(table)));
}

// Returns bytes whose bit i is bit kFrom[i] of the bytes in `v`.
template <int... kFrom>
inline Reg<uint8_t> gather_bits(Reg<uint8_t> v) {
  uint64_t matrix = 0;
  ((matrix = matrix << 8 | 1 << kFrom), ...);
  matrix <<= 8 * (8 - sizeof...(kFrom));
  const __m512i matrices = _mm512_set1_epi64(int64_t(matrix));
  return Reg<uint8_t>(_mm512_gf2p8affine_epi64_epi8(__m512i(v), matrices, 0));
}

}  // namespace microscale::MICROSCALE_ISA
