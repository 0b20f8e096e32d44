// Quantization and dequantization in the public layout. Both match the reference bit for bit.
#pragma once

#include "kernels/elementwise.h"

namespace microscale::MICROSCALE_ISA {

// Encodes floats as element codes. Rounds to nearest, ties to even, and saturates.
inline U32 to_codes(const Element& element, F32 value) {
  const int32_t smallest_normal = (element.min_exponent + 127) << 23;
  const int32_t dropped_bits = 23 - element.mantissa_bits;

  const I32 magnitude = min(magnitude_bits(value), splat(int32_t(as_bits(element.largest))));
  const I32 binade = max(magnitude & int32_t(kInfinityBits), splat(smallest_normal));
  // One ulp of `anchor` equals the element's step in this binade. So adding `anchor` rounds the
  // value, and leaves the number of steps in the low bits.
  const I32 anchor = binade + (dropped_bits << 23);
  const I32 steps = view<int32_t>(view<float>(magnitude) + view<float>(anchor)) - anchor;

  const I32 negative = view<int32_t>(value) >> 31;
  const int32_t mask = (1 << element.bits) - 1;
  if (element.is_integer) return view<uint32_t>(((steps ^ negative) - negative) & mask);
  const I32 code = steps + ((binade - smallest_normal) >> dropped_bits);
  return view<uint32_t>(code | (negative & (1 << (element.bits - 1))));
}

// Rounds 32 finite bfloat16 values, times the power of two `factor`, to E2M1 codes. Its 16-bit
// lanes halve the work of to_codes for MXFP4. Subnormal inputs are treated as normal, and still
// round to zero because `factor` is at most 2^124.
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
  if (element.is_integer) {
    const int32_t spare_bits = 32 - element.bits;
    return convert<float>(view<int32_t>(codes << uint32_t(spare_bits)) >> spare_bits) * step;
  }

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

// The codec works on runs of this many elements, whose unpacked codes stay in L1.
inline constexpr int kRun = 512;

template <int kFormat, Dtype kDtype>
MICROSCALE_KERNEL void decode_row(const Blocks& blocks, const uint8_t* codes, const uint8_t* scales,
                                  void* out) {
  static constexpr Format kSpec = kFormats[kFormat];
  static_assert(can_decode(kSpec) && kRun % kSpec.block == 0);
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

// Returns a vector whose largest lane is the amax of `count` values, as float32 bits.
template <Dtype kDtype>
inline I32 amax_lanes(const void* x, int64_t first, int count) {
  if (kDtype == Dtype::kBfloat16 && count == 2 * kLanes) {  // Each lane holds two values.
    const I32 pairs = load<int32_t>(static_cast<const uint16_t*>(x) + first);
    return max(pairs & 0x7FFF0000, pairs << 16 & 0x7FFF0000);
  }
  I32 largest{};
  for (int i = 0; i < count; i += kLanes) {
    largest = max(largest, magnitude_bits(load_floats<kDtype>(x, first + i)));
  }
  return largest;
}

template <Dtype kDtype>
inline uint32_t amax_bits(const void* x, int64_t first, int count) {
  return uint32_t(reduce_max(amax_lanes<kDtype>(x, first, count)));
}

// Computes the E8M0 scales of a run of 16 blocks, one block per lane, and their inverses. Writes
// nothing and returns false if an amax is not finite, or is under 2^-111 and may need clamping.
template <Dtype kDtype>
MICROSCALE_KERNEL bool fast_e8m0_scales(const void* x, int64_t first, int32_t carry, int emax,
                                        uint8_t* scales, float* factors) {
  constexpr int kBlock = kRun / kLanes;
  constexpr int32_t kSmallest = 16 << 23, kPastLargest = int32_t(kInfinityBits);
  const I32 amax =
      reduce_max_each([&](int b) { return amax_lanes<kDtype>(x, first + b * kBlock, kBlock); });
  const I32 checked = where_less(amax, splat(kSmallest), splat(kPastLargest), amax);
  if (reduce_max(checked) >= kPastLargest) return false;
  const I32 bytes = min((amax + carry) >> 23, splat(254)) - emax;
  narrow_to_bytes(scales, view<uint32_t>(bytes));
  // Build each inverse scale from its exponent. The max gives byte 254 its subnormal, 2^-127.
  store(factors, max((splat(254) - bytes) << 23, splat(1 << 22)));
  return true;
}

// Computes NVFP4's scales for a run, 16 blocks at a time, and what each block is divided by.
// Returns false if an amax is not finite or a divisor is zero.
template <Dtype kDtype>
MICROSCALE_KERNEL bool fast_e4m3_scales(const void* x, int64_t first, float global_scale,
                                        uint8_t* scales, float* divisors) {
  for (int block = 0; block < kRun / kLanes; block += kLanes) {
    const I32 amax = reduce_max_each(
        [&](int b) { return amax_lanes<kDtype>(x, first + (block + b) * kLanes, kLanes); });
    const U32 codes = to_codes(kE4M3, view<float>(amax) / (kE2M1.largest * global_scale));
    const F32 values = from_codes(kE4M3, codes) * global_scale;
    constexpr auto kRefused = int32_t(kInfinityBits);
    if (reduce_max(where_less(F32{}, values, amax, splat(kRefused))) >= kRefused) return false;
    narrow_to_bytes(scales + block, codes);
    store(divisors + block, values);
  }
  return true;
}

MICROSCALE_KERNEL inline float finite_amax(const void* x, Dtype dtype, int64_t count, int block) {
  uint32_t largest = 0;
  with_dtype(dtype, [&](auto type) {
    // Usually every value is finite, and the blocks need no reductions of their own.
    I32 lanes{};
    for (int64_t i = 0; i < count * block; i += kLanes) {
      prefetch_to_keep(x, uint64_t(i + 2 * kRun) * size_of(type()));
      lanes = max(lanes, magnitude_bits(load_floats<type()>(x, i)));
    }
    largest = uint32_t(reduce_max(lanes));
    if (largest < kInfinityBits) return;
    largest = 0;
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t bits = amax_bits<type()>(x, i * block, block);
      largest = greater(largest, bits < kInfinityBits ? bits : 0);
    }
  });
  return as_float(largest);
}

// Returns an addend for amax's float64 bits that carries into the exponent iff the rule rounds up.
inline uint64_t rule_carry(const Element& element, Rule rule) {
  constexpr uint64_t kFraction = (uint64_t{1} << 52) - 1;
  switch (rule) {
    case Rule::kCeil:
      return kFraction;
    case Rule::kEven:
      return uint64_t{1} << (51 - element.mantissa_bits);
    case Rule::kRceil:
      return kFraction - (__builtin_bit_cast(uint64_t, double(element.largest)) & kFraction);
    default:
      return 0;
  }
}

// Brings a block's values into the element's range. It multiplies by the inverse of a power-of-two
// scale, and divides by any other scale. A factor of zero leaves signed zeros.
struct Scaling {
  float factor;
  bool divides;

  F32 apply(F32 v) const { return divides ? v / factor : v * factor; }
};

template <int kFormat, Dtype kDtype>
class Encoder {
 public:
  Encoder(const Blocks& blocks, Rule rule, const void* x)
      : blocks_(blocks), rule_(rule), carry_(rule_carry(kElement, rule)), x_(x) {}

  MICROSCALE_KERNEL void run(uint8_t* codes, uint8_t* scales) const {
    const int64_t length = blocks_.count * kBlock;
    const Hint hint = streaming.hint;
    for (int64_t first = 0; first < length; first += kRun) {
      const int count = int(lesser<int64_t>(kRun, length - first));

      // All scales are computed first, so that the processor overlaps their dependency chains.
      Scaling scalings[kRun / kBlock];
      bool finite[kRun / kBlock];
      float factors[kRun / kLanes];
      const bool has_fast_scales = count == kRun && rule_ != Rule::kSearch &&
                                   fast_scales(first, scales + first / kBlock, factors);

      if (kHasMxfp4FastPath && has_fast_scales) {
        for (int b = 0; b < kRun / kBlock; ++b) {
          const int64_t at = first + b * kBlock;
          prefetch(hint, x_, (at + 4 * kRun) * size_of(kDtype));
          const U16 values = load<uint16_t>(static_cast<const uint16_t*>(x_) + at);
          const U32 pairs = view<uint32_t>(bfloat16_to_e2m1(values, factors[b]));
          narrow_to_bytes(codes + at / 2, (pairs | pairs >> 12) & 255);
        }
        continue;
      }

      for (int b = 0; b < count / kBlock; ++b) {
        if (has_fast_scales) {
          finite[b] = true, scalings[b] = {factors[b], kScale == Scale::kE4M3};
          continue;
        }
        const int64_t at = first + b * kBlock;
        uint32_t amax = 0;
        for (int r = 0; r < rows(); ++r) {
          amax = greater(amax, amax_bits<kDtype>(x_, r * blocks_.row_stride + at, kBlock));
        }
        uint8_t* scale = scales + at / kBlock * size_of(kScale);
        finite[b] = amax < kInfinityBits;
        scalings[b] = finite[b] ? choose_scale(as_float(amax), at, scale) : write_nan(scale);
      }

      for (int r = 0; r < rows(); ++r) {
        const int64_t row_first = r * blocks_.row_stride + first;
        alignas(64) uint8_t unpacked[kRun];
        for (int b = 0; b < count / kBlock; ++b) {
          unroll<kBlock / kLanes>([&](int piece) {
            const int i = b * kBlock + piece * kLanes;
            prefetch(hint, x_, (row_first + i + 2 * kRun) * size_of(kDtype));
            const F32 scaled = scalings[b].apply(load_floats<kDtype>(x_, row_first + i));
            narrow_to_bytes(unpacked + i, to_codes(kElement, scaled));
          });
          if (!finite[b]) std::memset(unpacked + b * kBlock, 0, kBlock);
        }
        pack_codes(kElement.bits, unpacked, count, codes + row_first / 8 * kElement.bits);
      }
    }
  }

 private:
  static_assert(can_encode(kFormats[kFormat]));
  static constexpr Element kElement = kFormats[kFormat].element;
  static constexpr Scale kScale = kFormats[kFormat].scale;
  static constexpr int kBlock = kFormats[kFormat].block;
  static constexpr bool kHasMxfp4FastPath =
      kDtype == Dtype::kBfloat16 && kElement == kE2M1 && kScale == Scale::kE8M0;

  int rows() const { return kFormats[kFormat].block_rows == 1 ? 1 : blocks_.rows; }

  bool fast_scales(int64_t first, uint8_t* scales, float* factors) const {
    if constexpr (kScale == Scale::kE8M0) {
      const auto carry = int32_t(carry_ >> 29);
      return fast_e8m0_scales<kDtype>(x_, first, carry, kElement.emax, scales, factors);
    } else if constexpr (kScale == Scale::kE4M3 && kBlock == kLanes) {
      return fast_e4m3_scales<kDtype>(x_, first, blocks_.global_scale, scales, factors);
    }
    return false;
  }

  static Scaling write_nan(uint8_t* scale) {
    if constexpr (kScale == Scale::kFloat32) {
      write(scale, kNanBits);
    } else {
      *scale = kScale == Scale::kE8M0 ? 255 : 0x7F;
    }
    return {1.0f, kScale == Scale::kE4M3};
  }

  Scaling choose_scale(float amax, int64_t at, uint8_t* scale) const {
    if constexpr (kScale == Scale::kE8M0) {
      int exponent = rule_exponent(amax);
      if (rule_ == Rule::kSearch) exponent = best_neighbour(exponent, at);
      *scale = uint8_t(exponent + 127);
      return {power_of_two(-exponent), false};
    } else if constexpr (kScale == Scale::kFloat32) {
      const float quotient = lesser(greater(amax / kElement.largest, 0x1p-127f), 0x1.020406p127f);
      const float value = rule_ == Rule::kAmax ? quotient : power_of_two(rule_exponent(amax));
      write(scale, value);
      return {value, true};
    } else {
      *scale = e4m3_scale(amax, kElement.largest);
      if (rule_ == Rule::kSearch) {
        const uint8_t for_four = e4m3_scale(amax, 4.0f);
        if (e4m3_error(for_four, at) < e4m3_error(*scale, at)) *scale = for_four;
      }
      return e4m3_scaling(*scale);
    }
  }

  static int clamp_exponent(int exponent) {
    return lesser(greater(exponent, -127), 127 - kElement.emax);
  }

  // Returns the rule's scale exponent. Widening to float64 normalizes a subnormal amax.
  int rule_exponent(float amax) const {
    const uint64_t bits = __builtin_bit_cast(uint64_t, double(amax));
    return clamp_exponent(int((bits + carry_) >> 52) - 1023 - kElement.emax);
  }

  __attribute__((noinline)) int best_neighbour(int floor, int64_t at) const {
    const auto error = [&](int exponent) {
      return squared_error(at, {power_of_two(-exponent), false}, power_of_two(exponent - floor));
    };
    int best = floor;
    float least = error(floor);
    for (const int candidate : {clamp_exponent(floor + 1), clamp_exponent(floor - 1)}) {
      const float candidate_error = error(candidate);
      if (candidate_error < least) best = candidate, least = candidate_error;
    }
    return best;
  }

  // Returns the code of the E4M3 scale that maps `amax` closest to the element value `target`.
  uint8_t e4m3_scale(float amax, float target) const {
    return uint8_t(to_codes(kE4M3, splat(amax / (target * blocks_.global_scale))).part[0][0]);
  }

  Scaling e4m3_scaling(uint8_t scale) const {
    const float divisor = e4m3_value(scale) * blocks_.global_scale;
    return {divisor, divisor != 0};
  }

  // Returns the block's squared error under `scale`, or infinity if the scale underflows to zero.
  float e4m3_error(uint8_t scale, int64_t at) const {
    const Scaling scaling = e4m3_scaling(scale);
    return scaling.divides ? squared_error(at, scaling, e4m3_value(scale))
                           : as_float(kInfinityBits);
  }

  // Returns the squared quantization error of the block at `at` under one candidate scale. `unit`
  // is proportional to that scale, so that all candidates' errors are in the same units. The sum
  // uses the reference backend's pairwise order, so that both pick the same scale in a near tie.
  MICROSCALE_KERNEL float squared_error(int64_t at, Scaling scaling, float unit) const {
    static_assert(kBlock <= 2 * kLanes);
    F32 squares{};
    for (int i = 0; i < kBlock; i += kLanes) {
      const F32 scaled = scaling.apply(load_floats<kDtype>(x_, at + i));
      const F32 error = (scaled - from_codes(kElement, to_codes(kElement, scaled))) * unit;
      squares = squares + error * error;
    }
    return reduce_sum(squares);
  }

  const Blocks blocks_;
  const Rule rule_;
  const uint64_t carry_;
  const void* const x_;
};

inline void encode(const Blocks& blocks, Rule rule, const void* x, Dtype dtype, uint8_t* codes,
                   uint8_t* scales) {
  with_format(blocks.format, [&](auto format) {
    with_dtype(dtype,
               [&](auto type) { Encoder<format(), type()>(blocks, rule, x).run(codes, scales); });
  });
}

}  // namespace microscale::MICROSCALE_ISA
