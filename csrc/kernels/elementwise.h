// Operations on unquantized values: dtype conversion, the GEMM epilogue, gates and reductions.
#pragma once

#include <math.h>

#include "core/kernels.h"
#include "isa/vector.h"

namespace microscale::MICROSCALE_ISA {

// Calls body(dtype) with a float dtype as a compile-time constant.
template <class Body>
inline void with_dtype(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat32) {
    body(std::integral_constant<Dtype, Dtype::kFloat32>{});
  } else if (dtype == Dtype::kBfloat16) {
    body(std::integral_constant<Dtype, Dtype::kBfloat16>{});
  } else {
    body(std::integral_constant<Dtype, Dtype::kFloat16>{});
  }
}

template <Dtype kDtype>
inline F32 load_floats(const void* base, int64_t index) {
  if constexpr (kDtype == Dtype::kFloat32) {
    return load<float>(static_cast<const float*>(base) + index);
  } else {
    return from_parts<float>([&](int i) {
      const uint16_t* from = static_cast<const uint16_t*>(base) + index + i * kRegisterLanes;
      return kDtype == Dtype::kFloat16 ? load_float16(from) : Reg<float>(load_words(from) << 16);
    });
  }
}

// Decodes 16 E8M0 scales. Byte 255 gives infinity rather than NaN.
inline F32 load_e8m0(const uint8_t* scales) {
  const I32 bits = view<int32_t>(widen_bytes(scales) << 23);
  return view<float>(max(bits, splat(int32_t(as_bits(0x1p-127f)))));
}

template <Dtype kDtype>
inline void store_floats(void* base, int64_t index, F32 v) {
  if constexpr (kDtype == Dtype::kFloat32) {
    store(static_cast<float*>(base) + index, v);
  } else if constexpr (kDtype == Dtype::kFloat16) {
    uint16_t* to = static_cast<uint16_t*>(base) + index;
    unroll<kParts>([&](int i) { store_float16(v.part[i], to + i * kRegisterLanes); });
  } else {
    uint16_t* to = static_cast<uint16_t*>(base) + index;
    const U32 bits = view<uint32_t>(v);
    const U32 nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    const U32 words = where_less(splat(int32_t(kInfinityBits)), magnitude_bits(v),
                                 splat(kNanBits >> 16), nearest_even);
    unroll<kParts>([&](int i) { store_words(words.part[i], to + i * kRegisterLanes); });
  }
}

// load_partial and store_partial touch no element at or past `end`.
template <Dtype kDtype = Dtype::kFloat32>
inline F32 load_partial(const void* base, int64_t index, int64_t end) {
  if (index + kLanes <= end) return load_floats<kDtype>(base, index);
  std::conditional_t<kDtype == Dtype::kFloat32, float, uint16_t> tail[kLanes] = {};
  std::memcpy(tail, static_cast<const char*>(base) + index * size_of(kDtype),
              size_t(end - index) * size_of(kDtype));
  return load_floats<kDtype>(tail, 0);
}

template <Dtype kDtype = Dtype::kFloat32>
inline void store_partial(void* base, int64_t index, int64_t end, F32 v) {
  if (index + kLanes <= end) return store_floats<kDtype>(base, index, v);
  std::conditional_t<kDtype == Dtype::kFloat32, float, uint16_t> tail[kLanes];
  store_floats<kDtype>(tail, 0, v);
  std::memcpy(static_cast<char*>(base) + index * size_of(kDtype), tail,
              size_t(end - index) * size_of(kDtype));
}

MICROSCALE_KERNEL inline void to_floats(const void* from, Dtype dtype, int64_t count, float* to) {
  with_dtype(dtype, [&](auto type) {
    for (int64_t i = 0; i < count; i += kLanes) {
      store_partial(to, i, count, load_partial<type()>(from, i, count));
    }
  });
}

MICROSCALE_KERNEL inline void from_floats(const float* from, int64_t count, void* to, Dtype dtype) {
  with_dtype(dtype, [&](auto type) {
    for (int64_t i = 0; i < count; i += kLanes) {
      store_partial<type()>(to, i, count, load_partial(from, i, count));
    }
  });
}

MICROSCALE_KERNEL inline void gemm_epilogue(const float* sums, int rows, int padded_rows,
                                            const Epilogue& out) {
  with_dtype(out.dtype, [&](auto type) {
    for (int row = 0; row < rows; ++row) {
      void* to = static_cast<char*>(out.first) + row * out.row_stride * size_of(type());
      for (int i = 0; i < out.columns; i += kLanes) {
        F32 sum = load<float>(sums + i * padded_rows + row * kLanes);
        if (out.factors) sum = sum * load_partial(out.factors, i, out.columns);
        if (out.bias) sum = sum + load_partial(out.bias, i, out.columns);
        store_partial<type()>(to, i, out.columns, sum);
      }
    }
  });
}

// Returns e^x within 2 ulp. Below x = -87 the result stays near 1e-38; above 88 it is infinite.
inline F32 exponential(F32 x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;  // n * kLn2High is exact

  const F32 bounded = min(max(x, splat(-87.0f)), splat(88.0f));
  const F32 shifted = bounded * 0x1.715476p0f + kRounder;
  const F32 n = shifted - kRounder;
  const F32 r = bounded - n * kLn2High - n * kLn2Low;  // |r| <= ln(2) / 2

  F32 series = splat(1.0f / 5040);  // The Taylor series' first omitted term is under 2^-27.
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = multiply_add(series, r, splat(term));
  }
  const F32 result = series * view<float>((view<uint32_t>(shifted) + 127) << 23);
  return where_less(splat(88.0f), x, splat(as_float(kInfinityBits)), result);
}

inline F32 activate(const Gate& gate, F32 g) {
  switch (gate.activation) {
    case Activation::kSilu:
      return g / (exponential(g * -gate.alpha) + 1.0f);
    case Activation::kGeluTanh: {  // As a sigmoid, since 1 + tanh cancels where g is negative.
      constexpr double kLinear = 1.5957691216057308, kCubic = 0.044715 * kLinear;  // sqrt(8 / pi)
      return g / (exponential(g * (g * g * float(-kCubic) - float(kLinear))) + 1.0f);
    }
    case Activation::kRelu2:
      g = max(g, F32{});
      return g * g;
    case Activation::kGelu:
      break;
  }
  float doubled_cdf[kLanes];
  store(doubled_cdf, g * -0x1.6a09e6p-1f);
  for (float& value : doubled_cdf) value = erfcf(value);
  return g * 0.5f * load<float>(doubled_cdf);
}

template <bool kIsPlain>
inline void gate_loop(const Gate gate, const float* g, const float* up, int64_t count, float* out) {
  const auto at_most = [](F32 v, float limit) { return kIsPlain ? v : min(v, splat(limit)); };
  for (int64_t i = 0; i < count; i += kLanes) {
    F32 result = activate(gate, at_most(load_partial(g, i, count), gate.gate_limit));
    result = at_most(result, gate.activation_limit);
    if (gate.is_gated) {
      const F32 factor = at_most(load_partial(up, i, count), gate.up_limit);
      result = result * (kIsPlain ? factor : max(factor, splat(-gate.up_limit)) + gate.up_offset);
    }
    store_partial(out, i, count, result);
  }
}

// Applies the activation between the two GEMMs of an MLP or an expert.
MICROSCALE_KERNEL inline void apply_gate(const Gate& gate, const float* g, const float* up,
                                         int64_t count, float* out) {
  if (gate.is_plain) return gate_loop<true>(gate, g, up, count, out);
  gate_loop<false>(gate, g, up, count, out);
}

// Sums the lanes by repeatedly adding the two halves, so that every instruction set rounds alike.
inline float reduce_sum(F32 v) {
  using Eight = float __attribute__((vector_size(32)));
  using Four = float __attribute__((vector_size(16)));
  Eight halves[2];
  Four quarters[2];
  store(halves, v);
  const Eight folded = halves[0] + halves[1];
  std::memcpy(quarters, &folded, sizeof(folded));
  const Four four = quarters[0] + quarters[1];
  return (four[0] + four[2]) + (four[1] + four[3]);
}

// Returns the largest lane. A NaN may be lost.
inline float largest_lane(F32 v) {
  // Flipping a negative float's other bits makes floats order like integers, and undoes itself.
  const auto ordered = [](auto bits) { return bits ^ (bits >> 31 & int32_t(kMagnitudeMask)); };
  return as_float(uint32_t(ordered(reduce_max(ordered(view<int32_t>(v))))));
}

inline float sum_of_squares(const float* x, int64_t count) {
  F32 squares{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const F32 v = load_partial(x, i, count);
    squares = multiply_add(v, v, squares);
  }
  return reduce_sum(squares);
}

}  // namespace microscale::MICROSCALE_ISA
