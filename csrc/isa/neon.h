// The vector interface (see isa/scalar.h) for 64-bit Arm with the dot product extension.
#pragma once

#include <arm_neon.h>

#define MICROSCALE_REGISTER_CONSTRAINT "+w"
#define MICROSCALE_REGISTER_BYTES 16
#include "isa/register.h"

namespace microscale::neon {

inline constexpr bool kFusedMultiplyAdd = true;
inline constexpr bool kFastLookup = true;
inline constexpr bool kLookupWraps = false;
inline constexpr int kFloatTileRows = 5;
inline constexpr int kIntegerTileRows = 4;

inline Reg<float> multiply_add(Reg<float> a, Reg<float> b, Reg<float> c) {
  return Reg<float>(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

inline Reg<uint8_t> lookup(Reg<uint8_t> table, Reg<uint8_t> index) {
  return Reg<uint8_t>(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(index)));
}

inline Reg<uint8_t> with_sign(Reg<uint8_t> v, Reg<uint8_t> signs) {
  return Reg<int8_t>(signs) < 0 ? -v : v;
}

inline int32_t reduce_max(Reg<int32_t> v) { return vmaxvq_s32(int32x4_t(v)); }

inline Reg<uint32_t> load_bytes(const uint8_t* from) {
  const uint8x8_t bytes = vreinterpret_u8_u32(vdup_n_u32(read<uint32_t>(from)));
  return Reg<uint32_t>(vmovl_u16(vget_low_u16(vmovl_u8(bytes))));
}
inline Reg<uint32_t> load_words(const uint16_t* from) {
  return Reg<uint32_t>(vmovl_u16(vld1_u16(from)));
}

inline void store_bytes(const Reg<uint32_t>* parts, uint8_t* to) {
  const uint16x8_t low = vuzp1q_u16(uint16x8_t(parts[0]), uint16x8_t(parts[1]));
  const uint16x8_t high = vuzp1q_u16(uint16x8_t(parts[2]), uint16x8_t(parts[3]));
  vst1q_u8(to, vuzp1q_u8(uint8x16_t(low), uint8x16_t(high)));
}
inline void store_words(Reg<uint32_t> v, uint16_t* to) { vst1_u16(to, vmovn_u32(uint32x4_t(v))); }

inline Reg<float> load_float16(const uint16_t* from) {
  return Reg<float>(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))));
}

inline void store_float16(Reg<float> v, uint16_t* to) {
  vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(float32x4_t(v))));
}

// sdot takes signed bytes. 4- and 6-bit weights fit with their offset; 8-bit weights drop theirs.
template <int kOffset>
struct Dot {
  static constexpr bool kSigned = kOffset == 128;

  static int32_t start(int32_t first, int32_t second) {
    return kSigned ? 0 : -kOffset * (first + second);
  }

  static Reg<int32_t> add(Reg<int32_t> sums, Reg<uint8_t> weights, const void* four) {
    const auto w = int8x16_t(weights);
    return Reg<int32_t>(vdotq_s32(int32x4_t(sums), w, int8x16_t(broadcast_bytes(four))));
  }

  static Reg<int32_t> finish(Reg<int32_t> sums) { return sums; }
};

}  // namespace microscale::neon
