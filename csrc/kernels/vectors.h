// The small steps of a decoder, each over one token's vector.
#pragma once

#include <math.h>

#include "kernels/floats.h"

namespace microscale::MICROSCALE_ISA {

// Halves are folded onto each other, so every instruction set adds in one order.
inline float sum_of_lanes(F32 v) {
  using Eight = float __attribute__((vector_size(32)));
  using Four = float __attribute__((vector_size(16)));
  struct {
    Eight low, high;
  } sixteen;
  struct {
    Four low, high;
  } eight;
  store(&sixteen, v);
  const Eight folded = sixteen.low + sixteen.high;
  std::memcpy(&eight, &folded, sizeof(folded));
  const Four four = eight.low + eight.high;
  return (four[0] + four[2]) + (four[1] + four[3]);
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

// kRows rows of the matrix from `first` on, by kTokens rows of x from `token` on.
template <Dtype kDtype, int kRows, int kTokens>
MICROSCALE_KERNEL void dot_tile(const Dots& dots, int64_t first, int64_t token) {
  const int64_t columns = dots.columns;
  const float* x = dots.x + token * columns;
  const char* row[kRows];
  unroll<kRows>([&](int r) {
    const int64_t index = lesser<int64_t>(first + r, dots.rows - 1);
    row[r] = static_cast<const char*>(dots.matrix) + index * columns * size_of(kDtype);
  });
  F32 sums[kTokens][kRows] = {};
  const auto add = [&](int64_t i, int64_t end) {
    F32 weights[kRows];
    unroll<kRows>([&](int r) {
      prefetch(row[r], uint64_t((i + kRows * columns) * size_of(kDtype)));
      weights[r] = load_until<kDtype>(row[r], i, end);
    });
    unroll<kTokens>([&](int t) {
      const F32 v = load_until(x + t * columns, i, end);
      unroll<kRows>([&](int r) { sums[t][r] = multiply_add(weights[r], v, sums[t][r]); });
    });
  };
  int64_t i = 0;
  for (; i + kLanes <= columns; i += kLanes) add(i, i + kLanes);
  if (i < columns) add(i, columns);
  unroll<kTokens * kRows>([&](int at) {
    const int t = at / kRows, r = at % kRows;
    if (first + r < dots.rows)
      dots.out[(token + t) * dots.out_stride + first + r] = sum_of_lanes(sums[t][r]);
  });
}

// Every sum is added in one order, whatever tile it is in.
inline void dot_rows(const Dots& dots) {
  // Four sums at once hide the latency of multiply-add; more are as the registers allow.
  constexpr int kRows = kParts == 1 ? 4 : 1, kTokens = 4;
  with_dtype(dots.dtype, [&](auto type) {
    int64_t token = 0;
    for (; token + kTokens <= dots.tokens; token += kTokens) {
      for (int64_t first = 0; first < dots.rows; first += kRows)
        dot_tile<type(), kRows, kTokens>(dots, first, token);
    }
    for (; token < dots.tokens; ++token) {
      for (int64_t first = 0; first < dots.rows; first += 4)
        dot_tile<type(), 4, 1>(dots, first, token);
    }
  });
}

}  // namespace microscale::MICROSCALE_ISA
