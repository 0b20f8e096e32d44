// Dot (see isa/scalar.h) for x86 without VNNI. It is included after x86_256.h or x86_512.h.
//
// multiply_pairs adds two products of bytes into 16 bits, and saturates, so the method depends on
// the weights. add_pairs adds two signed 16-bit sums into 32 bits. absolute(-128) is 128.
#pragma once

namespace microscale::MICROSCALE_ISA {

template <int kOffset>
struct Dot {
  // A sum of 16 products with E2M1 weights is at most 16 * 12 * 128 = 24,576 without the offset. So
  // it can accumulate in 16 bits, wrapping on the way, and be widened once at the end. So can
  // int4's.
  static constexpr bool kNarrow = kOffset <= 16;
  // With 8-bit weights even two products would saturate. Moving the activation's sign over to
  // the weight bounds them by 2 * 128 * 127. `add` then takes signed weights, with no offset.
  static constexpr bool kSigned = kOffset == 128;

  static int32_t start(int32_t first, int32_t second) {
    if (kNarrow) return int32_t(uint16_t(-kOffset * first) | uint32_t(-kOffset * second) << 16);
    return kSigned ? 0 : -kOffset * (first + second);
  }

  static Reg<int32_t> add(Reg<int32_t> sums, Reg<uint8_t> weights, const void* four) {
    const auto x = Reg<uint8_t>(broadcast_bytes(four));
    const Reg<uint16_t> pairs =
        kSigned ? multiply_pairs(absolute(x), with_sign(weights, x)) : multiply_pairs(weights, x);
    return kNarrow ? Reg<int32_t>(Reg<uint16_t>(sums) + pairs) : sums + add_pairs(pairs);
  }

  static Reg<int32_t> finish(Reg<int32_t> sums) {
    return kNarrow ? add_pairs(Reg<uint16_t>(sums)) : sums;
  }
};

}  // namespace microscale::MICROSCALE_ISA
