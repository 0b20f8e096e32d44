// The vector interface in portable C++: the variant for any processor, and the definition of
// what the other instruction sets' headers provide.
#pragma once

// A header may define MICROSCALE_REGISTER_CONSTRAINT as the asm constraint for its registers, and
// MICROSCALE_SCOPE if it adds only some kernels to another variant's (see kernels/table.cpp).
#define MICROSCALE_REGISTER_BYTES 16
#include "isa/register.h"

namespace microscale::scalar {

inline constexpr bool kFusedMultiplyAdd = false;
inline constexpr bool kFastLookup = false;  // whether `lookup` is a single instruction
inline constexpr bool kLookupWraps = true;  // whether `lookup` ignores bits 4-6 of an index
// The activation rows in a GEMM tile: as many as can keep their accumulators in registers.
inline constexpr int kFloatTileRows = 3;
inline constexpr int kIntegerTileRows = 1;

// Returns a * b + c, rounded once if kFusedMultiplyAdd.
inline Reg<float> multiply_add(Reg<float> a, Reg<float> b, Reg<float> c) { return a * b + c; }

// Returns table[index] for an index under 16 and zero for an index of 128 or more, separately in
// each 16 bytes. Inlining this loop at every call would take the compiler minutes.
__attribute__((noinline)) inline Reg<uint8_t> lookup(Reg<uint8_t> table, Reg<uint8_t> index) {
  Reg<uint8_t> result{};
  for (int i = 0; i < kRegisterBytes; ++i) result[i] = table[index[i] & 15];
  return index < 128 ? result : 0;
}

// Negates `v` where bit 7 of `signs` is set. Where `signs` is zero, the result may be zero.
inline Reg<uint8_t> with_sign(Reg<uint8_t> v, Reg<uint8_t> signs) {
  return Reg<int8_t>(signs) < 0 ? -v : v;
}

inline int32_t reduce_max(Reg<int32_t> v) {
  int32_t result = v[0];
  for (int i = 1; i < kRegisterLanes; ++i) result = v[i] > result ? v[i] : result;
  return result;
}

// Loads that zero-extend one byte or one 16-bit word into each lane.
inline Reg<uint32_t> load_bytes(const uint8_t* from) {
  return Reg<uint32_t>{from[0], from[1], from[2], from[3]};
}
inline Reg<uint32_t> load_words(const uint16_t* from) {
  return Reg<uint32_t>{from[0], from[1], from[2], from[3]};
}

// Stores that narrow each lane, whose value must fit. store_bytes always writes 16 lanes.
inline void store_bytes(const Reg<uint32_t>* parts, uint8_t* to) {
  for (int i = 0; i < 16; ++i) to[i] = uint8_t(parts[i / 4][i % 4]);
}
inline void store_words(Reg<uint32_t> v, uint16_t* to) {
  for (int i = 0; i < kRegisterLanes; ++i) to[i] = uint16_t(v[i]);
}

inline Reg<float> load_float16(const uint16_t* from) {
  const Reg<uint32_t> halves = load_words(from);
  const Reg<uint32_t> magnitude = (halves & 0x7FFF) << 13;
  const auto finite = Reg<uint32_t>(Reg<float>(magnitude) * 0x1p112f);
  const auto bits = (halves & 0x7C00) == 0x7C00 ? magnitude | kInfinityBits : finite;
  return Reg<float>(bits | (halves & 0x8000) << 16);
}

// Stores each lane as float16, rounded to nearest with ties to even.
inline void store_float16(Reg<float> v, uint16_t* to) {
  const Reg<uint32_t> bits = Reg<uint32_t>(v), magnitude = bits & kMagnitudeMask;
  // Adding 0.5 leaves a count of float16's smallest steps in the low mantissa bits.
  const auto subnormal = Reg<uint32_t>(Reg<float>(magnitude) + 0.5f) - as_bits(0.5f);
  const auto normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  auto half = magnitude < as_bits(0x1p-14f) ? subnormal : normal;
  half = magnitude >= as_bits(0x1p16f) ? 0x7C00 : half;
  half = magnitude > kInfinityBits ? 0x7E00 : half;
  store_words(half | (bits >> 16 & 0x8000), to);
}

// Integer dot products of up to 32 weights per lane, four at a time. A weight w arrives as the
// unsigned byte w + kOffset, with |w| < kOffset, or w = -8 for int4. All lanes share four int8
// activations. Between `start` and `finish`, the accumulator's representation is up to the
// instruction set. A Dot whose kSigned is true gets w itself, as a signed byte.
template <int kOffset>
struct Dot {
  // Returns the initial accumulator, from the activations' sums at k % 4 < 2 and at k % 4 >= 2.
  static int32_t start(int32_t first, int32_t second) { return -kOffset * (first + second); }

  static Reg<int32_t> add(Reg<int32_t> sums, Reg<uint8_t> weights, const void* four) {
    // Each product fits 16 bits, the width that baseline processors multiply fastest.
    const auto w = Reg<uint16_t>(weights), x = Reg<uint16_t>(broadcast_bytes(four));
    const auto even = Reg<int16_t>(w & 255) * (Reg<int16_t>(x << 8) >> 8);
    const auto odd = Reg<int16_t>(w >> 8) * (Reg<int16_t>(x) >> 8);
    const auto both_halves = [](Reg<int16_t> v) {
      return (Reg<int32_t>(Reg<uint32_t>(v) << 16) >> 16) + (Reg<int32_t>(v) >> 16);
    };
    return sums + both_halves(even) + both_halves(odd);
  }

  static Reg<int32_t> finish(Reg<int32_t> sums) { return sums; }
};

}  // namespace microscale::scalar
