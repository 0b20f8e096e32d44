// The variant for AVX-512 with VNNI: Cascade Lake and later.
#pragma once

#ifndef MICROSCALE_SCOPE
#define MICROSCALE_SCOPE kIntegerGemms
#endif
#include "isa/x86_512.h"

namespace microscale::MICROSCALE_ISA {

template <int kOffset>
struct Dot {
  static int32_t start(int32_t first, int32_t second) { return -kOffset * (first + second); }

  static Reg<int32_t> add(Reg<int32_t> sums, Reg<uint8_t> weights, const void* four) {
#ifdef __AVX512F__
    // With the intrinsic, GCC emits a separate broadcast, which takes a third longer on Zen 4.
    asm("vpdpbusd %2%{1to16%}, %1, %0"
        : "+v"(sums)
        : "v"(weights), "m"(*static_cast<const int32_t*>(four)));
    return sums;
#else
    const auto x = __m512i(broadcast_bytes(four));
    return Reg<int32_t>(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), x));
#endif
  }

  static Reg<int32_t> finish(Reg<int32_t> sums) { return sums; }
};

}  // namespace microscale::MICROSCALE_ISA
