// Codes and scales, in the public layout, to floats.
#pragma once

#include "kernels/elements.h"
#include "kernels/floats.h"

namespace microscale::MICROSCALE_ISA {

template <int kFormat, Dtype kDtype>
MICROSCALE_KERNEL void decode_row(const Blocks& blocks, const uint8_t* codes, const uint8_t* scales,
                                  void* out) {
  static constexpr Format kSpec = kFormats[kFormat];
  const int64_t length = blocks.count * kSpec.block;
  const float global_scale = blocks.global_scale;

  for (int64_t first = 0; first < length; first += kRun) {
    const int count = int(lesser<int64_t>(kRun, length - first));
    alignas(64) uint8_t unpacked[kRun];
    unpack_codes(kSpec.element.bits, codes + first / 8 * kSpec.element.bits, count, unpacked);
    for (int at = 0; at < count; at += kSpec.block) {
      const float scale = scales ? scale_at(kSpec.scale, scales, (first + at) / kSpec.block) : 1.0f;
      for (int i = at; i < at + kSpec.block; i += kLanes) {
        F32 value = from_codes(kSpec.element, widen_bytes(unpacked + i)) * scale;
        if constexpr (kSpec.scale == Scale::kE4M3) value = value * global_scale;
        store_floats<kDtype>(out, first + i, value);
      }
    }
  }
}

inline void decode(const Blocks& blocks, const uint8_t* codes, const uint8_t* scales, void* out,
                   Dtype dtype) {
  with_format(blocks.format, [&](auto format) {
    with_dtype(dtype, [&](auto type) { decode_row<format(), type()>(blocks, codes, scales, out); });
  });
}

}  // namespace microscale::MICROSCALE_ISA
