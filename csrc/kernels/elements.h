// Rounding float32 to an element's codes, and back. Both derive from the element's record alone.
#pragma once

#include "core/formats.h"
#include "isa/vector.h"

namespace microscale::MICROSCALE_ISA {

// Rounds to nearest, ties to even, and saturates.
inline U32 to_codes(const Element& element, F32 value) {
  const int32_t smallest_normal = (element.min_exponent + 127) << 23;
  const int32_t dropped_bits = 23 - element.mantissa_bits;

  const I32 magnitude = min(magnitude_bits(value), splat(int32_t(as_bits(element.largest))));
  const I32 binade = max(magnitude & int32_t(kInfinityBits), splat(smallest_normal));
  // The last place of `anchor` is the element's step in this binade, so adding it rounds, and
  // leaves the number of steps in the low bits.
  const I32 anchor = binade + (dropped_bits << 23);
  const I32 steps = view<int32_t>(view<float>(magnitude) + view<float>(anchor)) - anchor;

  const I32 negative = view<int32_t>(value) >> 31;
  if (element.is_integer) return view<uint32_t>(((steps ^ negative) - negative) & 255);
  const I32 code = steps + ((binade - smallest_normal) >> dropped_bits);
  return view<uint32_t>(code | (negative & (1 << (element.bits - 1))));
}

// The codes of 32 finite values times a power of two, in 16-bit lanes: half of to_codes's work,
// for the commonest case. `factor` is at most 2^124, so that a subnormal bfloat16 rounds to zero,
// as it does when taken for a normal one.
inline U16 bfloat16_to_e2m1(U16 values, float factor) {
  const auto bits = [](float v) { return int16_t(as_bits(v) >> 16); };
  const auto all = [](int v) { return splat(int16_t(v)); };
  const auto scaled = view<int16_t>(values & 0x7FFF) + int16_t(bits(factor) - bits(1));
  const auto x = min(scaled, all(bits(6)));
  const auto normal = (x + (x >> 6 & 1) + int16_t(31 - bits(0.5f))) >> 6;  // ties to even
  const auto small = where_less(all(bits(0.25f)), x, all(1), all(0));
  const auto code = where_less(x, all(bits(0.75f)), small, max(normal, all(2)));
  return view<uint16_t>(code) | (values >> 12 & 8);
}

inline F32 from_codes(const Element& element, U32 codes) {
  const float step = power_of_two(element.min_exponent - element.mantissa_bits);
  if (element.is_integer) return convert<float>(view<int32_t>(codes << 24) >> 24) * step;

  const I32 code = view<int32_t>(codes) & ((1 << (element.bits - 1)) - 1);
  const I32 subnormal = view<int32_t>(convert<float>(code) * step);
  const I32 normal = (code << (23 - element.mantissa_bits)) + ((element.min_exponent + 126) << 23);
  I32 bits = where_less(code, splat(1 << element.mantissa_bits), subnormal, normal);
  if (element.has_infinity) {
    bits = where_less(splat(element.largest_code), code, splat(int32_t(kInfinityBits)), bits);
  }
  if (element.bits == 8) {
    const int32_t last_number = element.largest_code + element.has_infinity;
    bits = where_less(splat(last_number), code, splat(int32_t(kNanBits)), bits);
  }
  return view<float>(view<uint32_t>(bits) | (codes >> uint32_t(element.bits - 1) << 31));
}

// Calls body(index) with the format's place in kFormats as a compile-time constant.
template <class Body>
inline void with_format(const Format* format, Body body) {
  unroll<kFormatCount>([&](auto index) {
    if (format == &kFormats[index]) body(index);
  });
}

// Codecs work on runs of this many elements, whose codes wait in L1, one to a byte.
inline constexpr int kRun = 512;

}  // namespace microscale::MICROSCALE_ISA
