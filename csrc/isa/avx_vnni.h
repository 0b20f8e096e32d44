// The variant for AVX-VNNI without AVX-512: Alder Lake and later laptops, and E-core servers.
#pragma once

#define MICROSCALE_SCOPE kIntegerGemms
#include "isa/x86_256.h"

namespace microscale::MICROSCALE_ISA {

template <int kOffset>
struct Dot {
  static int32_t start(int32_t first, int32_t second) { return -kOffset * (first + second); }

  static Reg<int32_t> add(Reg<int32_t> sums, Reg<uint8_t> weights, const void* four) {
    const auto x = __m256i(broadcast_bytes(four));
    return Reg<int32_t>(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(weights), x));
  }

  static Reg<int32_t> finish(Reg<int32_t> sums) { return sums; }
};

}  // namespace microscale::MICROSCALE_ISA
