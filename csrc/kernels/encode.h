// Floats to codes and scales. Every step mirrors backends/reference/codec.py, bit for bit.
#pragma once

#include "kernels/elements.h"
#include "kernels/floats.h"

namespace microscale::MICROSCALE_ISA {

// The largest of these lanes is the bits of the largest magnitude among `count` values.
template <Dtype kDtype>
inline I32 amax_lanes(const void* x, int64_t first, int count) {
  if (kDtype == Dtype::kBfloat16 && count == 2 * kLanes) {  // two to a lane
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
  return uint32_t(largest_lane(amax_lanes<kDtype>(x, first, count)));
}

// The E8M0 scales of a whole run, a block to a lane, and their inverses. Writes nothing and returns
// false if a block's amax is not finite, or so small that a float32's exponent field could mislead.
template <Dtype kDtype>
MICROSCALE_KERNEL bool usual_scales(const void* x, int64_t first, int32_t carry, int emax,
                                    uint8_t* scales, float* factors) {
  constexpr int kBlock = kRun / kLanes;
  constexpr int32_t kSmallest = 16 << 23, kPastLargest = int32_t(kInfinityBits);
  const I32 amax =
      largest_lanes([&](int b) { return amax_lanes<kDtype>(x, first + b * kBlock, kBlock); });
  const I32 unusual = where_less(amax, splat(kSmallest), splat(kPastLargest), amax);
  if (largest_lane(unusual) >= kPastLargest) return false;
  const I32 bytes = min((amax + carry) >> 23, splat(254)) - emax;
  narrow_to_bytes(scales, view<uint32_t>(bytes));
  // Byte 254's inverse is subnormal.
  store(factors, max((splat(254) - bytes) << 23, splat(1 << 22)));
  return true;
}

MICROSCALE_KERNEL inline float finite_amax(const void* x, Dtype dtype, int64_t count, int block) {
  uint32_t largest = 0;
  with_dtype(dtype, [&](auto type) {
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t bits = amax_bits<type()>(x, i * block, block);
      largest = greater(largest, bits < kInfinityBits ? bits : 0);
    }
  });
  return as_float(largest);
}

// What, added to a float64's bits, carries into its exponent just when the rule rounds up.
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

// How a block's values become elements: times `factor` where the scale is a power of two, else
// divided by it. A factor of zero leaves signed zeros.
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
    for (int64_t first = 0; first < length; first += kRun) {
      const int count = int(lesser<int64_t>(kRun, length - first));

      // Scales first: each is a long chain of dependent steps, and this way the chains overlap.
      Scaling scalings[kRun / kBlock];
      bool finite[kRun / kBlock];
      float factors[kLanes];
      const bool is_usual = kScale == Scale::kE8M0 && count == kRun && rule_ != Rule::kSearch &&
                            usual_scales<kDtype>(x_, first, int32_t(carry_ >> 29), kElement.emax,
                                                 scales + first / kBlock, factors);

      if (kHasHalfWidthPath && is_usual) {
        for (int b = 0; b < kRun / kBlock; ++b) {
          const int64_t at = first + b * kBlock;
          prefetch(x_, (at + 4 * kRun) * size_of(kDtype));
          const U16 values = load<uint16_t>(static_cast<const uint16_t*>(x_) + at);
          const U32 pairs = view<uint32_t>(bfloat16_to_e2m1(values, factors[b]));
          narrow_to_bytes(codes + at / 2, (pairs | pairs >> 12) & 255);
        }
        continue;
      }

      for (int b = 0; b < count / kBlock; ++b) {
        if (is_usual) {
          finite[b] = true, scalings[b] = {factors[b], false};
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
            prefetch(x_, (row_first + i + 2 * kRun) * size_of(kDtype));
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
  static constexpr Element kElement = kFormats[kFormat].element;
  static constexpr Scale kScale = kFormats[kFormat].scale;
  static constexpr int kBlock = kFormats[kFormat].block;
  static constexpr bool kHasHalfWidthPath =
      kDtype == Dtype::kBfloat16 && kElement.bits == 4 && kScale == Scale::kE8M0;

  int rows() const { return kFormats[kFormat].block_rows == 1 ? 1 : blocks_.rows; }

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

  // In float64 even a subnormal float32 has its true exponent in the exponent field.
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

  // The E4M3 scale that brings `amax` nearest to the element `target`.
  uint8_t e4m3_scale(float amax, float target) const {
    return uint8_t(to_codes(kE4M3, splat(amax / (target * blocks_.global_scale))).part[0][0]);
  }

  Scaling e4m3_scaling(uint8_t scale) const {
    const float divisor = e4m3_value(scale) * blocks_.global_scale;
    return {divisor, divisor != 0};
  }

  // A block whose scale vanishes has no error to compare.
  float e4m3_error(uint8_t scale, int64_t at) const {
    const Scaling scaling = e4m3_scaling(scale);
    return scaling.divides ? squared_error(at, scaling, e4m3_value(scale))
                           : as_float(kInfinityBits);
  }

  // In units that `unit` makes the same for all of a block's candidates. The order of the
  // additions is part of the rule, since it decides near ties: halves are folded onto each other.
  MICROSCALE_KERNEL float squared_error(int64_t at, Scaling scaling, float unit) const {
    static_assert(kBlock <= 2 * kLanes);
    F32 squares{};
    for (int i = 0; i < kBlock; i += kLanes) {
      const F32 scaled = scaling.apply(load_floats<kDtype>(x_, at + i));
      const F32 error = (scaled - from_codes(kElement, to_codes(kElement, scaled))) * unit;
      squares = squares + error * error;
    }
    float sums[kLanes];
    store(sums, squares);
    for (int width = kLanes / 2; width > 0; width /= 2) {
      for (int i = 0; i < width; ++i) sums[i] += sums[i + width];
    }
    return sums[0];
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
