// The GEMM for unquantized, row-major weights. Each result is a dot product that is accumulated in
// 16 lanes, which are then summed in a fixed tree, so it does not depend on the shape of its tile.
#pragma once

#include "kernels/elementwise.h"

namespace microscale::MICROSCALE_ISA {

// Lane i of the result is the sum of the lanes of v[i]. kCount is 2 or 4.
template <int kCount>
inline Reg<float> sum_each(const F32 (&v)[kCount]) {
  const auto fold = [](Reg<float> a, Reg<float> b) {
    return pairwise(a, b, [](auto even, auto odd) { return even + odd; });
  };
  const auto whole = [&](int i) {
    Reg<float> sum = v[i].part[0];
    unroll<kParts - 1>([&](int part) { sum += v[i].part[part + 1]; });
    return sum;
  };
  Reg<float> sums = fold(whole(0), whole(1));
  if constexpr (kCount == 4) sums = fold(sums, fold(whole(2), whole(3)));
  for (int lanes = kRegisterLanes; lanes > kCount; lanes /= 2) sums = fold(sums, sums);
  return sums;
}

// Multiplies kTokens rows of x, starting at `token`, by all the weight rows.
template <Dtype kDtype, int kTokens>
MICROSCALE_KERNEL void dense_rows(const DenseGemm task, int64_t token) {
  // Four accumulators hide the FMA latency. A tile has more where the registers allow.
  constexpr int kRows = kParts == 1 || kTokens == 1 ? 4 : 2;
  const int64_t columns = task.columns, row_bytes = columns * size_of(kDtype);
  const Hint hint = kTokens == 1 ? streaming.hint : Hint::kL1;
  const float* const x = task.x + token * task.x_stride;
  for (int64_t first = 0; first < task.rows; first += kRows) {
    const int64_t count = lesser<int64_t>(kRows, task.rows - first);
    const char* row[kRows];
    unroll<kRows>([&](int r) {
      row[r] = static_cast<const char*>(task.matrix) + (first + (r < count ? r : 0)) * row_bytes;
    });
    F32 sums[kTokens][kRows] = {};
    const auto accumulate = [&](auto weight_at, auto x_at) {
      F32 weights[kRows];
      unroll<kRows>([&](int r) { weights[r] = pin(weight_at(r)); });
      unroll<kTokens>([&](int t) {
        const F32 v = kParts == 1 ? pin(x_at(t)) : x_at(t);
        unroll<kRows>([&](int r) { sums[t][r] = pin(multiply_add(weights[r], v, sums[t][r])); });
      });
    };
    int64_t i = 0;
    for (; i + kLanes <= columns; i += kLanes) {
      accumulate(
          [&](int r) {
            const auto ahead = uint64_t(i * size_of(kDtype) + kRows * row_bytes);
            prefetch(hint, row[r], ahead);
            return load_floats<kDtype>(row[r], i);
          },
          [&](int t) { return load<float>(x + t * task.x_stride + i); });
    }
    if (i < columns) {
      accumulate([&](int r) { return load_partial<kDtype>(row[r], i, columns); },
                 [&](int t) { return load_partial(x + t * task.x_stride, i, columns); });
    }
    unroll<kTokens>([&](int t) {
      const Reg<float> results = sum_each(sums[t]);
      float* const to = task.out + (token + t) * task.out_stride + first;
      if (count == kRows) {
        std::memcpy(to, &results, sizeof(float) * kRows);
      } else {
        unroll<kRows - 1>([&](int r) { to[r < count ? r : 0] = results[r]; });
      }
    });
  }
}

// Calls body(first, height) over `count` rows. Tiles have near-equal heights of at most kMax,
// because a tile of one row has too little work to hide latency.
template <int kMax, class Body>
inline void for_each_row_tile(int64_t count, Body body) {
  for (int64_t first = 0, tiles = ceil_div(count, kMax); tiles > 0; --tiles) {
    const int height = int(ceil_div(count - first, tiles));
    with_constant<kMax>(height, [&](auto constant) { body(first, constant); });
    first += height;
  }
}

inline void dense_gemm(const DenseGemm& task) {
  constexpr int kTokens = kParts == 1 ? 6 : kParts == 2 ? 3 : 2;
  with_dtype(task.dtype, [&](auto type) {
    for_each_row_tile<kTokens>(task.tokens, [&](int64_t token, auto tokens) {
      dense_rows<type(), tokens()>(task, token);
    });
  });
}

}  // namespace microscale::MICROSCALE_ISA
