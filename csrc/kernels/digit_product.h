// 4-bit weights by one row of wide activations, exactly, at nearly the integer kernel's speed.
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

  // The integers stay under 2^(8 * digits - 2). With three digits a span's dot product is then
  // under 32 * 12 * 2^22, which fits 31 bits. The clamp keeps both powers of two normal.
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
MICROSCALE_KERNEL void stream_digits(const Task& task, int index) {
  const Panel<kFormat> panel(task, index);
  F32 total{};
  for_each_span<kDigits>(
      task, panel, [&](const I32* dots, F32 scale, const IntegerChunk* x, uint64_t at) {
        U32 dot{};
        unroll<kDigits>([&](int digit) { dot = (dot << 8) + view<uint32_t>(dots[digit]); });
        total = add_span(view<int32_t>(dot), scale, x[0], at, total);
      });
  store(task.sums + index * kLanes, total);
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
        chains[j % 4] = multiply_add(weights, splat(x[j]), chains[j % 4]);
      });
    }
  }
  store(task.sums + index * kLanes, (chains[0] + chains[1]) + (chains[2] + chains[3]));
}

template <int kFormat>
void multiply_digits(const Task& task) {
  for (int index = 0; index < task.panels; ++index) {
    with_constant<kMaxDigits>(task.rows,
                              [&](auto digits) { stream_digits<kFormat, digits()>(task, index); });
    if (task.leftover_count > 0) add_leftovers<kFormat>(task, index);
  }
}

}  // namespace microscale::MICROSCALE_ISA
