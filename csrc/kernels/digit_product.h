// E2M1 and E2M3 weights by one row of wide activations, exactly, at nearly the integer kernel's
// speed.
//
// Decoding such weights to float32 takes longer than reading them from memory. So each block of
// the row is written as integers under one scale, and those as signed base-256 digits, which
// share one decode of the weights. The few blocks that do not fit are multiplied as floats.
#pragma once

#include "kernels/integer_product.h"

namespace microscale::MICROSCALE_ISA {

MICROSCALE_KERNEL inline bool split_digits(const float* values, float factor, IntegerChunk* chunks,
                                           int block) {
  const F32 halves[2] = {load<float>(values), load<float>(values + kLanes)};
  const int32_t amax = largest_lane(max(magnitude_bits(halves[0]), magnitude_bits(halves[1])));

  // Three signed digits spell up to 127 * 0x10101, a little under 2^23, so a significand near 2
  // counts as the next binade. The clamp keeps both powers of two normal.
  const int binade = int((uint32_t(amax) + (1 << 17)) >> 23) - 127;
  const int exponent = greater(binade - 22, -126);
  const float step = power_of_two(exponent), scale = amax == 0 ? factor * 0 : step * 256 * factor;

  bool exact = uint32_t(amax) < kInfinityBits && (amax == 0 || __builtin_isnormal(scale));
  I32 integers[2] = {};
  if (exact) {
    I32 lost{};
    unroll<2>([&](int h) {
      integers[h] = convert<int32_t>(halves[h] * power_of_two(-exponent));
      lost = lost | magnitude_bits(convert<float>(integers[h]) * step - halves[h]);
    });
    exact = largest_lane(lost) == 0;
  }
  I32 lowest{};
  unroll<2>([&](int h) {
    I32 rest = exact ? integers[h] : I32{};
    lowest = lowest | (rest & 255);
    for (int digit = kDigits - 1; digit >= 0; --digit) {
      int8_t* to = chunks[digit].value + block * kIntegerBlock + h * kLanes;
      narrow_to_bytes(reinterpret_cast<uint8_t*>(to), view<uint32_t>(rest & 255));
      rest = (rest + 128) >> 8;
    }
  });
  chunks[0].scale[block] = exact ? scale : 0.0f;
  chunks[kDigits - 1].scale[block] = largest_lane(lowest) == 0 ? 0.0f : 1.0f;
  return exact;
}

// The dot products of a span with the first kCount digits, in units of the middle digit.
template <int kCount, int kFormat>
inline F32 digit_dots(const Panel<kFormat>& panel, uint64_t k, const IntegerChunk* x) {
  I32 dots[kCount];
  span_dots<Panel<kFormat>::kOffset>([&](auto each) { panel.integers(k, each); }, x, k % kChunk,
                                     dots);
  // The top two are under 32 * 60 * 2^15 together, and fit one integer.
  const F32 top =
      convert<float>(view<int32_t>((view<uint32_t>(dots[0]) << 8) + view<uint32_t>(dots[1])));
  if constexpr (kCount == 2) return top;
  return multiply_add(convert<float>(dots[kCount - 1]), splat(1.0f / 256), top);
}

template <int kFormat>
MICROSCALE_KERNEL void stream_digits(const Task& task) {
  const auto span = [integers = task.integers](const auto& panel, uint64_t k, int, float* sums) {
    const IntegerChunk* x = integers + k / kChunk * kDigits;
    // Most blocks of bfloat16, and nearly all of FP8, have only zeros in their last digit.
    const bool needs_last = read<uint32_t>(x[kDigits - 1].scale + k % kChunk / kIntegerBlock) != 0;
    const F32 dot =
        needs_last ? digit_dots<kDigits>(panel, k, x) : digit_dots<kDigits - 1>(panel, k, x);
    add_span(dot, panel.scale(k), x[0], k % kChunk, sums);
  };
  for_each_stream<kFormat>(task, 1, span, [](int, float*) {});
}

template <int kFormat>
MICROSCALE_KERNEL void add_leftovers(const Task& task, int index) {
  const Panel<kFormat> panel(task, index);
  F32 chains[4] = {load<float>(task.sums + index * kLanes)};
  for (int64_t i = 0; i < task.leftover_count; ++i) {
    const int64_t first = task.leftovers[i], end = lesser(first + kIntegerBlock, task.depth);
    for (int64_t k = first; k < end; k += panel.kSpan) {
      const float* x = task.floats[k / kChunk].value + k % kChunk;
      panel.floats(k, [&](int j, F32 weights) {
        chains[j % 4] = pin(multiply_add(weights, splat(x[j]), chains[j % 4]));
      });
    }
  }
  store(task.sums + index * kLanes, (chains[0] + chains[1]) + (chains[2] + chains[3]));
}

template <int kFormat>
void multiply_digits(const Task& task) {
  stream_digits<kFormat>(task);
  if (task.leftover_count == 0) return;
  for (int index = 0; index < task.panels; ++index) add_leftovers<kFormat>(task, index);
}

}  // namespace microscale::MICROSCALE_ISA
