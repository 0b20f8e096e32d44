// The activation between an expert's two products.
#pragma once

#include <math.h>

#include "kernels/floats.h"

namespace microscale::MICROSCALE_ISA {

// e^x within two units in the last place. Below -87 it stays near 1e-38; above 88 it is infinite.
inline F32 exponential(F32 x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;  // n * kLn2High is exact

  const F32 bounded = min(max(x, splat(-87.0f)), splat(88.0f));
  const F32 shifted = bounded * 0x1.715476p0f + kRounder;
  const F32 n = shifted - kRounder;
  const F32 r = bounded - n * kLn2High - n * kLn2Low;  // |r| <= ln(2) / 2

  F32 series = splat(1.0f / 5040);  // Taylor's; the first term left out is under 2^-27
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = multiply_add(series, r, splat(term));
  }
  const F32 result = series * view<float>((view<uint32_t>(shifted) + 127) << 23);
  return where_less(splat(88.0f), x, splat(as_float(kInfinityBits)), result);
}

inline F32 activate(const Gate& gate, F32 g, F32 up) {
  switch (gate.activation) {
    case Activation::kSilu:
      return g / (exponential(g * -1.0f) + 1.0f) * up;
    case Activation::kClampedSwiglu:
      g = min(g, splat(gate.limit));
      up = min(max(up, splat(-gate.limit)), splat(gate.limit));
      return g / (exponential(g * -gate.alpha) + 1.0f) * (up + 1.0f);
    case Activation::kGelu:
      break;
  }
  float doubled_cdf[kLanes];
  store(doubled_cdf, g * -0x1.6a09e6p-1f);
  for (float& value : doubled_cdf) value = erfcf(value);
  return g * 0.5f * load<float>(doubled_cdf) * up;
}

MICROSCALE_KERNEL inline void apply_gate(const Gate& gate, const float* g, const float* up,
                                         int64_t count, float* out) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store_until(out, i, count, activate(gate, load_until(g, i, count), load_until(up, i, count)));
  }
}

}  // namespace microscale::MICROSCALE_ISA
