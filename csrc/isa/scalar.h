// The vector interface in portable C++: the variant for any processor, and the definition of
// what the other instruction sets' headers provide.
#pragma once

// A header may define MICROSCALE_REGISTER_CONSTRAINT as inline assembly's name for its registers.

namespace microscale::scalar {

inline constexpr bool kFusedMultiplyAdd = false;
inline constexpr int kRegisterBytes = 16;
// How many activation rows a tile takes, so that their sums stay in registers.
inline constexpr int kFloatTileRows = 3;
inline constexpr int kIntegerTileRows = 1;
// With few rows, how many runs of weights a core reads at once. It divides kMostStreams.
inline constexpr int kStreams = 4;

}  // namespace microscale::scalar

#include "isa/register.h"

namespace microscale::scalar {

// a * b + c, rounded once if kFusedMultiplyAdd.
inline Reg<float> multiply_add(Reg<float> a, Reg<float> b, Reg<float> c) { return a * b + c; }

// Within each 16 bytes: table[index] for an index under 16, and zero for one of 128 or more.
// Inlining these 16 steps at every use would take the compiler minutes.
__attribute__((noinline)) inline Reg<uint8_t> lookup(Reg<uint8_t> table, Reg<uint8_t> index) {
  Reg<uint8_t> result{};
  for (int i = 0; i < kRegisterBytes; ++i) result[i] = table[index[i] & 15];
  return index < 128 ? result : 0;
}

// Byte kByte of each 32-bit lane, zero-extended.
template <int kByte>
inline Reg<uint32_t> lane_byte(Reg<uint32_t> v) {
  return v >> 8 * kByte & 255;
}

inline int32_t largest_lane(Reg<int32_t> v) {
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

// Their inverses. Each lane must fit; the byte store takes 16 lanes, in however many registers.
inline void store_bytes(const Reg<uint32_t>* parts, uint8_t* to) {
  for (int i = 0; i < 16; ++i) to[i] = uint8_t(parts[i / 4][i % 4]);
}
inline void store_words(Reg<uint32_t> v, uint16_t* to) {
  for (int i = 0; i < kRegisterLanes; ++i) to[i] = uint16_t(v[i]);
}

// float16 to float32.
inline Reg<float> load_halves(const uint16_t* from) {
  const Reg<uint32_t> halves = load_words(from);
  const Reg<uint32_t> magnitude = (halves & 0x7FFF) << 13;
  const auto finite = Reg<uint32_t>(Reg<float>(magnitude) * 0x1p112f);
  const auto bits = (halves & 0x7C00) == 0x7C00 ? magnitude | kInfinityBits : finite;
  return Reg<float>(bits | (halves & 0x8000) << 16);
}

// float32 to float16, rounding to nearest even.
inline void store_halves(Reg<float> v, uint16_t* to) {
  const Reg<uint32_t> bits = Reg<uint32_t>(v), magnitude = bits & kMagnitudeMask;
  // Adding 0.5 leaves a count of float16's smallest steps in the low mantissa bits.
  const auto subnormal = Reg<uint32_t>(Reg<float>(magnitude) + 0.5f) - as_bits(0.5f);
  const auto normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  auto half = magnitude < as_bits(0x1p-14f) ? subnormal : normal;
  half = magnitude >= as_bits(0x1p16f) ? 0x7C00 : half;
  half = magnitude > kInfinityBits ? 0x7E00 : half;
  store_words(half | (bits >> 16 & 0x8000), to);
}

// Dot products of up to 32 weights a lane, four at a time. A weight w arrives as the unsigned
// byte w + kOffset, with |w| < kOffset; all lanes share four activations, which are any signed
// bytes. What `add` carries between `start` and `finish` is the instruction set's own affair.
template <int kOffset>
struct Dot {
  // From the sums of the activations at k % 4 < 2 and at k % 4 >= 2.
  static int32_t start(int32_t first, int32_t second) { return -kOffset * (first + second); }

  static Reg<int32_t> add(Reg<int32_t> sums, Reg<uint8_t> weights, const void* four) {
    // One product fits 16 bits, which the baseline processors multiply fastest.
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
