// Attention over one head's KV cache, for prefill and decode. core/kernels.h gives the layout.
//
// Every sum runs in order of dimension or of position, and a position that a query does not attend
// to adds an exact zero. So a query's result does not depend on the other queries in the batch.
#pragma once

#include "kernels/elementwise.h"

namespace microscale::MICROSCALE_ISA {

static_assert(kCacheTile == kLanes);

// The matmul for both Q K^T and P V: out[r][c] is the sum over i of factors[r][i] * at(c, i).
template <int kRows, int kColumns, class At>
inline void attention_matmul(const float* factors, int64_t factor_stride, int64_t count, At at,
                             float* out, int64_t out_stride) {
  F32 sums[kRows][kColumns] = {};
  for (int64_t i = 0; i < count; ++i) {
    unroll<kColumns>([&](int c) {
      const F32 vector = pin(at(c, i));
      unroll<kRows>([&](int r) {
        sums[r][c] = pin(multiply_add(vector, splat(factors[r * factor_stride + i]), sums[r][c]));
      });
    });
  }
  unroll<kRows * kColumns>([&](int i) {
    store(out + i / kColumns * out_stride + i % kColumns * kLanes,
          sums[i / kColumns][i % kColumns]);
  });
}

// Calls body(first, width) over `count` columns, in groups whose accumulators fit in registers.
template <int kRows, class Body>
inline void for_each_column_group(int64_t count, Body body) {
  constexpr int kWidth = kRows == 1 && kFloatTileRows >= 4 ? 4
                         : 2 * kRows <= kFloatTileRows     ? 2
                                                           : 1;
  int64_t first = 0;
  for (; first + kWidth <= count; first += kWidth)
    body(first, std::integral_constant<int, kWidth>{});
  if constexpr (kWidth > 1) {
    for (; first < count; ++first) body(first, std::integral_constant<int, 1>{});
  }
}

// Replaces scores[begin, end) with exp(score - max), zeroes the other scores, and returns the sum.
inline float softmax_numerators(float* scores, int64_t begin, int64_t end, int64_t count) {
  // Weights under e^-50 are dropped: they change no sum, and could give slow subnormal products.
  constexpr float kNegligible = -50;
  const float minus_infinity = -as_float(kInfinityBits);
  for (int64_t i = 0; i < begin; ++i) scores[i] = minus_infinity;
  for (int64_t i = end; i < count; ++i) scores[i] = minus_infinity;

  F32 largest = splat(minus_infinity);
  for (int64_t i = 0; i < count; i += kLanes) largest = max(largest, load<float>(scores + i));
  float lanes[kLanes], peak = minus_infinity;
  store(lanes, largest);
  for (const float lane : lanes) peak = greater(peak, lane);

  F32 total{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const F32 shifted = load<float>(scores + i) - peak;
    const F32 weights = where_less(shifted, splat(kNegligible), F32{}, exponential(shifted));
    store(scores + i, weights);
    total = total + weights;
  }
  return reduce_sum(total);
}

template <Dtype kDtype, int kRows>
MICROSCALE_KERNEL void attend_rows(const Attention& task, int64_t first_row) {
  constexpr uint64_t kAheadBytes = 8192;
  const PositionRange* spans = task.spans + first_row;
  const int64_t head_dim = task.head_dim, begin = spans[0].begin, end = spans[kRows - 1].end;
  const int64_t origin = begin / kLanes * kLanes, count = round_up(end, kLanes) - origin;
  float *const scores = task.scores, *const out = task.out + first_row * head_dim;
  const bool is_first = first_row == 0;  // Later rows find the keys and values in L2.

  const auto* keys = static_cast<const char*>(task.keys) + origin * head_dim * size_of(kDtype);
  for_each_column_group<kRows>(count / kLanes, [&](int64_t tile, auto width) {
    const auto key = [&](int c, int64_t d) {
      const int64_t index = ((tile + c) * head_dim + d) * kLanes;
      if (kRows < kFloatTileRows && is_first) prefetch(keys, index * size_of(kDtype) + kAheadBytes);
      return load_floats<kDtype>(keys, index);
    };
    attention_matmul<kRows, width()>(task.queries + first_row * head_dim, head_dim, head_dim, key,
                                     scores + tile * kLanes, count);
  });

  float totals[kRows];
  for (int r = 0; r < kRows; ++r) {
    totals[r] = softmax_numerators(scores + r * count, spans[r].begin - origin,
                                   spans[r].end - origin, count);
  }

  const auto* values = static_cast<const char*>(task.values) + begin * head_dim * size_of(kDtype);
  for_each_column_group<kRows>(head_dim / kLanes, [&](int64_t column, auto width) {
    const auto value = [&](int c, int64_t position) {
      const int64_t index = position * head_dim + (column + c) * kLanes;
      if (kRows < kFloatTileRows && is_first)
        prefetch(values, index * size_of(kDtype) + kAheadBytes);
      return load_floats<kDtype>(values, index);
    };
    attention_matmul<kRows, width()>(scores + begin - origin, count, end - begin, value,
                                     out + column * kLanes, head_dim);
  });
  for (int r = 0; r < kRows; ++r) {
    for (float* at = out + r * head_dim; at < out + (r + 1) * head_dim; at += kLanes) {
      store(at, load<float>(at) / totals[r]);
    }
  }
}

inline void attend(const Attention& task) {
  constexpr int kRows = kFloatTileRows < kAttentionRows ? kFloatTileRows : kAttentionRows;
  with_dtype(task.dtype, [&](auto type) {
    for (int64_t row = 0; row < task.rows; row += kRows) {
      with_constant<kRows>(int(lesser<int64_t>(kRows, task.rows - row)),
                           [&](auto rows) { attend_rows<type(), rows()>(task, row); });
    }
  });
}

}  // namespace microscale::MICROSCALE_ISA
