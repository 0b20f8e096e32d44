// E2M1 and E2M3 weights by one row of wide activations, exactly, at nearly the integer kernel's
// speed.
//
// Decoding such weights to float32 takes longer than reading them from memory. So each block of
// the row is written as integers under one scale, and those as signed base-256 digits, which
// share one decode of the weights. The few blocks that do not fit are multiplied as floats.
#pragma once

#include "kernels/integer_product.h"

namespace microscale::MICROSCALE_ISA {

MICROSCALE_KERNEL inline bool split_digits(const float* values, float factor, int digits,
                                           IntegerChunk* chunks, int block) {
  const F32 halves[2] = {load<float>(values), load<float>(values + kLanes)};
  const int32_t amax = largest_lane(max(magnitude_bits(halves[0]), magnitude_bits(halves[1])));

  // The integers stay under 2^(8 * digits - 2), which signed digits can always spell. The clamp
  // keeps both powers of two normal.
  const int exponent = lesser(greater((amax >> 23) - 126 - (8 * digits - 2), -126), 126);
  const float step = power_of_two(exponent), scale = amax == 0 ? factor * 0 : step * factor;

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
  unroll<2>([&](int h) {
    I32 rest = exact ? integers[h] : I32{};
    for (int digit = digits - 1; digit >= 0; --digit) {
      int8_t* to = chunks[digit].value + block * kIntegerBlock + h * kLanes;
      narrow_to_bytes(reinterpret_cast<uint8_t*>(to), view<uint32_t>(rest & 255));
      rest = (rest + 128) >> 8;
    }
  });
  chunks[0].scale[block] = exact ? scale : 0.0f;
  return exact;
}

template <int kFormat, int kDigits>
MICROSCALE_KERNEL void stream_digits(const Task& task) {
  stream_dots<kFormat, kDigits>(
      task, 1, [](const I32* dots, F32 scale, const IntegerChunk* x, uint64_t at, float* sums) {
        // The top two digits' dot products are under 32 * 60 * 2^14 together, and fit one integer.
        F32 dot =
            convert<float>(view<int32_t>((view<uint32_t>(dots[0]) << 8) + view<uint32_t>(dots[1])));
        if constexpr (kDigits == 3) dot = multiply_add(dot, splat(256.0f), convert<float>(dots[2]));
        add_span(dot, scale, x[0], at, sums);
      });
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
  (task.rows == 2 ? stream_digits<kFormat, 2> : stream_digits<kFormat, kMaxDigits>)(task);
  if (task.leftover_count == 0) return;
  for (int index = 0; index < task.panels; ++index) add_leftovers<kFormat>(task, index);
}

}  // namespace microscale::MICROSCALE_ISA
