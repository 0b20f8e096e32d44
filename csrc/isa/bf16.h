// What kernels/bf16_gemm.h needs from any variant, beside its `Accumulators`.
#pragma once

#define MICROSCALE_SCOPE kBf16Gemms
#define MICROSCALE_HAS_BF16
#include "core/kernels.h"
#include "isa/avx512_vbmi.h"

namespace microscale::MICROSCALE_ISA {

// Returns table[index % 32].
inline Reg<uint16_t> lookup_words(Reg<uint16_t> table, Reg<uint16_t> index) {
  return Reg<uint16_t>(_mm512_permutexvar_epi16(__m512i(index), __m512i(table)));
}

// Returns word index % 64 of `first` followed by `second`.
inline Reg<uint16_t> lookup_words(Reg<uint16_t> first, Reg<uint16_t> second, Reg<uint16_t> index) {
  return Reg<uint16_t>(_mm512_permutex2var_epi16(__m512i(first), __m512i(index), __m512i(second)));
}

// Gives each 32-bit lane the high word of `first`, and then that of `second`.
inline Reg<uint16_t> high_words(Reg<uint16_t> first, Reg<uint16_t> second) {
  const __m512i places = _mm512_set4_epi32(0x0F0E, 0x0B0A, 0x0706, 0x0302);
  return Reg<uint16_t>(
      _mm512_mask_shuffle_epi8(__m512i(second), 0x3333333333333333, __m512i(first), places));
}

inline bool is_any_less(Reg<uint8_t> v, uint8_t bound) {
  return _mm512_cmplt_epu8_mask(__m512i(v), _mm512_set1_epi8(char(bound))) != 0;
}

inline Reg<uint16_t> subtract_down_to_zero(Reg<uint16_t> a, Reg<uint16_t> b) {
  return Reg<uint16_t>(_mm512_subs_epu16(__m512i(a), __m512i(b)));
}

}  // namespace microscale::MICROSCALE_ISA
