// Bit-level helpers shared by the drivers and every kernel variant.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#include "core/formats.h"

namespace microscale {

static_assert(std::endian::native == std::endian::little, "the code streams are little-endian");

inline constexpr uint32_t kMagnitudeMask = 0x7FFFFFFF;
inline constexpr uint32_t kInfinityBits = 0x7F800000;  // also the exponent field's mask
inline constexpr uint32_t kNanBits = 0x7FC00000;

static constexpr float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
static constexpr uint32_t as_bits(float value) { return __builtin_bit_cast(uint32_t, value); }

template <class T>
static inline T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
static inline void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Returns 2^exponent, for exponents from -149 to 127.
static constexpr float power_of_two(int exponent) {
  return as_float(exponent >= -126 ? uint32_t(exponent + 127) << 23 : 1u << (exponent + 149));
}

static constexpr float e8m0_value(uint8_t byte) {
  return byte == 255 ? as_float(kNanBits) : power_of_two(byte - 127);
}

static constexpr float e4m3_value(uint8_t byte) {
  const uint32_t code = byte & 0x7F;
  if (code == 0x7F) return as_float(kNanBits);
  const float magnitude = code < 8 ? float(code) * 0x1p-9f : as_float((code << 20) + (120u << 23));
  return byte & 0x80 ? -magnitude : magnitude;
}

static inline float scale_at(Scale kind, const uint8_t* scales, int64_t index) {
  if (kind == Scale::kFloat32) return read<float>(scales + 4 * index);
  return kind == Scale::kE8M0 ? e8m0_value(scales[index]) : e4m3_value(scales[index]);
}

// Packs `count` codes, given one per byte, into a bit stream. `count` is a multiple of 8.
static inline void pack_codes(int bits, const uint8_t* __restrict codes, int count,
                              uint8_t* __restrict packed) {
  if (bits == 8) {
    std::memcpy(packed, codes, size_t(count));
  } else if (bits == 4) {
    for (int i = 0; i < count / 2; ++i) packed[i] = uint8_t(codes[2 * i] | codes[2 * i + 1] << 4);
  } else {
    // The shifts have a loop of their own, because a loop with six-byte stores is not vectorized.
    constexpr int kWords = 64;
    uint64_t words[kWords];
    for (int first = 0; first < count / 8; first += kWords) {
      const int length = count / 8 - first < kWords ? count / 8 - first : kWords;
      for (int i = 0; i < length; ++i) {
        uint64_t word = read<uint64_t>(codes + 8 * (first + i));
        word = (word & 0x003F003F003F003F) | (word >> 2 & 0x0FC00FC00FC00FC0);
        word = (word & 0x00000FFF00000FFF) | (word >> 4 & 0x00FFF00000FFF000);
        words[i] = (word & 0xFFFFFF) | (word >> 32 << 24);
      }
      for (int i = 0; i < length; ++i) std::memcpy(packed + 6 * (first + i), words + i, 6);
    }
  }
}

// Unpacks `count` codes from a bit stream, one code per byte.
static inline void unpack_codes(int bits, const uint8_t* __restrict packed, int count,
                                uint8_t* __restrict codes) {
  if (bits == 8) {
    std::memcpy(codes, packed, size_t(count));
  } else if (bits == 4) {
    for (int i = 0; i < count / 2; ++i) {
      codes[2 * i] = packed[i] & 15;
      codes[2 * i + 1] = packed[i] >> 4;
    }
  } else {
    for (int i = 0; i < count / 8; ++i) std::memcpy(codes + 8 * i, packed + 6 * i, 6);
    for (int i = 0; i < count / 8; ++i) {
      uint64_t word = read<uint64_t>(codes + 8 * i);
      word = (word & 0xFFFFFF) | (word << 8 & 0x00FFFFFF00000000);
      word = (word & 0x00000FFF00000FFF) | (word << 4 & 0x0FFF00000FFF0000);
      word = (word & 0x003F003F003F003F) | (word << 2 & 0x3F003F003F003F00);
      write(codes + 8 * i, word);
    }
  }
}

}  // namespace microscale
