// The small steps of a decoder, each over one token's vector.
#pragma once

#include <math.h>

#include "kernels/floats.h"

namespace microscale::MICROSCALE_ISA {

// Halves are folded onto each other, so every instruction set adds in one order.
inline float sum_of_lanes(F32 v) {
  float lanes[kLanes];
  store(lanes, v);
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

MICROSCALE_KERNEL inline void rms_norm(const float* x, const void* weight, Dtype dtype,
                                       int64_t count, float epsilon, float* out) {
  F32 squares{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const F32 v = load_until(x, i, count);
    squares = multiply_add(v, v, squares);
  }
  const float factor = 1 / sqrtf(sum_of_lanes(squares) / float(count) + epsilon);
  with_dtype(dtype, [&](auto type) {
    for (int64_t i = 0; i < count; i += kLanes) {
      const F32 normed = load_until(x, i, count) * factor;
      store_until(out, i, count, normed * load_until<type()>(weight, i, count));
    }
  });
}

MICROSCALE_KERNEL inline void rotate(const float* cosines, const float* sines, int64_t half,
                                     float* x) {
  for (int64_t i = 0; i < half; i += kLanes) {
    const F32 cosine = load_until(cosines, i, half), sine = load_until(sines, i, half);
    const F32 first = load_until(x, i, half), second = load_until(x + half, i, half);
    store_until(x, i, half, first * cosine - second * sine);
    store_until(x + half, i, half, second * cosine + first * sine);
  }
}

MICROSCALE_KERNEL inline void dot_rows(const float* x, const void* matrix, Dtype dtype,
                                       int64_t rows, int64_t columns, float* out) {
  constexpr int kRows = 4;  // enough sums at once to hide the latency of multiply-add
  with_dtype(dtype, [&](auto type) {
    for (int64_t first = 0; first < rows; first += kRows) {
      const char* row[kRows];
      unroll<kRows>([&](int r) {
        const int64_t index = lesser<int64_t>(first + r, rows - 1);
        row[r] = static_cast<const char*>(matrix) + index * columns * size_of(type());
      });
      F32 sums[kRows] = {};
      const auto add = [&](int64_t i, int64_t end) {
        const F32 v = load_until(x, i, end);
        unroll<kRows>([&](int r) {
          prefetch(row[r], uint64_t((i + kRows * columns) * size_of(type())));
          sums[r] = multiply_add(load_until<type()>(row[r], i, end), v, sums[r]);
        });
      };
      int64_t i = 0;
      for (; i + kLanes <= columns; i += kLanes) add(i, i + kLanes);
      if (i < columns) add(i, columns);
      unroll<kRows>([&](int r) {
        if (first + r < rows) out[first + r] = sum_of_lanes(sums[r]);
      });
    }
  });
}

}  // namespace microscale::MICROSCALE_ISA
