// Attention over a partition of one head's KV cache, for prefill and decode. core/kernels.h gives
// the layout.
//
// Every sum runs in order of dimension or of position, and a position that a query does not attend
// to adds an exact zero. So a query's result does not depend on the other queries in the batch.
#pragma once

#include "kernels/dense_gemm.h"

namespace microscale::MICROSCALE_ISA {

static_assert(kPage == kLanes);

// One pass over a partition takes up to kQueryRows queries. Each has a row of kScores scores.
inline constexpr int kQueryRows = kFloatTileRows < 6 ? kFloatTileRows : 6;
inline constexpr int kScores = kPartitionPages * kPage;

// The accumulators for both Q K^T and P V.
template <int kRows, int kColumns>
struct OuterProducts {
  // Adds factors[r * stride] * at(c) to sum (r, c).
  template <class At>
  void add(const float* factors, int64_t stride, At at) {
    F32 vectors[kColumns];
    unroll<kColumns>([&](int c) { vectors[c] = pin(at(c)); });
    unroll<kRows>([&](int r) {
      const F32 factor = splat(factors[r * stride]);
      unroll<kColumns>(
          [&](int c) { sums[r][c] = pin(multiply_add(vectors[c], factor, sums[r][c])); });
    });
  }

  void store_to(float* out, int64_t stride) const {
    unroll<kRows * kColumns>([&](int i) {
      store(out + i / kColumns * stride + i % kColumns * kLanes, sums[i / kColumns][i % kColumns]);
    });
  }

  F32 sums[kRows][kColumns] = {};
};

// Calls body(first, width) over the vectors [first, end), in groups whose accumulators fit in
// registers.
template <int kRows, class Body>
inline void for_each_vector_group(int64_t first, int64_t end, Body body) {
  constexpr int kWidth = kParts == 1 || 4 * kRows <= kFloatTileRows ? 4
                         : 2 * kRows <= kFloatTileRows              ? 2
                                                                    : 1;
  for (; first + kWidth <= end; first += kWidth) body(first, std::integral_constant<int, kWidth>{});
  if constexpr (kWidth > 1) {
    for (; first < end; ++first) body(first, std::integral_constant<int, 1>{});
  }
}

// Replaces the scores in `own` with exp(score - max), and zeroes the others in the whole pages
// `all`. Writes the max and the sum to `tail`.
MICROSCALE_KERNEL inline void exponentiate(float* scores, PositionRange own, PositionRange all,
                                           float* tail) {
  // Weights under e^-50 are dropped: they change no sum, and could give slow subnormal products.
  constexpr float kNegligible = -50, kMinusInfinity = -as_float(kInfinityBits);
  static constexpr int32_t kLaneNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  F32 largest = splat(kMinusInfinity), total{};
  for (int64_t i = all.begin; i < all.end; i += kLanes) {
    F32 v = load<float>(scores + i);
    if (i < own.begin || i + kLanes > own.end) {
      const I32 at = load<int32_t>(kLaneNumbers) + int32_t(i);
      v = where_less(at, splat(int32_t(own.begin)), splat(kMinusInfinity), v);
      v = where_less(at, splat(int32_t(own.end)), v, splat(kMinusInfinity));
      store(scores + i, v);
    }
    largest = max(largest, v);
  }
  const float peak = greater(largest_lane(largest), -0x1.fffffep127f);
  for (int64_t i = all.begin; i < all.end; i += kLanes) {
    const F32 shifted = load<float>(scores + i) - peak;
    const F32 weights = where_less(shifted, splat(kNegligible), F32{}, exponential(shifted));
    store(scores + i, weights);
    total = total + weights;
  }
  tail[0] = peak, tail[1] = reduce_sum(total);
}

// Pages lie anywhere, so the processor cannot prefetch them. Instead the pass over a page's keys
// fetches its values and the keys of a page just ahead, and the pass over its values fetches the
// keys of the next partition. Only the first queries do so, since later ones find the pages in L2.
template <Dtype kDtype, int kRows>
MICROSCALE_KERNEL void attend_tile(const Partition& task, int64_t first_row) {
  constexpr int kVectorBytes = kLanes * size_of(kDtype);
  const auto [key_dim, value_dim, is_latent] = task.layout;
  const int64_t stride = value_dim + kPartialTail, next = first_row == 0 ? task.next_partition : 0;
  const float* const queries = task.queries + first_row * key_dim;
  float* const partials = task.partials + first_row * stride;
  const auto within = [&](int64_t position) {
    const auto [first, last] = task.positions;
    return lesser(greater(position, first), last) - first;
  };
  const PositionRange* spans = task.spans + first_row;
  const int64_t begin = within(spans[0].begin), end = within(spans[kRows - 1].end);
  const int64_t first_page = begin / kPage, end_page = begin < end ? ceil_div(end, kPage) : 0;
  const int64_t value_offset = is_latent ? 0 : key_dim * kVectorBytes;

  alignas(64) float scores[kRows * kScores];
  const auto score_pages = [&, key_dim = key_dim](int64_t page, auto width) {
    const char* const* const pages = task.pages + page;
    OuterProducts<kRows, width()> products;
    const auto loop = [&](auto is_cold) {
      for (int64_t d = 0; d < key_dim; ++d) {
        products.add(queries + d, key_dim, [&](int c) {
          if constexpr (is_cold()) {
            prefetch_to_keep(pages[c], uint64_t(value_offset + d * kVectorBytes));
            prefetch_to_keep(pages[c + width()], uint64_t(d * kVectorBytes));
          }
          return load_floats<kDtype>(pages[c], d * kLanes);
        });
      }
    };
    next ? loop(std::true_type{}) : loop(std::false_type{});
    products.store_to(scores + page * kPage, kScores);
  };
  if (!is_latent) for_each_vector_group<kRows>(first_page, end_page, score_pages);
  for (int64_t page = first_page; is_latent && page < end_page; ++page) {
    dense_gemm({queries, kRows, key_dim, task.pages[page], kDtype, kPage, key_dim,
                scores + page * kPage, kScores});
  }

  for (int r = 0; r < kRows; ++r) {
    exponentiate(scores + r * kScores, {within(spans[r].begin), within(spans[r].end)},
                 {first_page * kPage, end_page * kPage}, partials + r * stride + value_dim);
  }

  // This loop keeps to [begin, end), because a zero weight would not cancel an unwritten NaN.
  const int64_t row_bytes = (is_latent ? key_dim : value_dim) * size_of(kDtype);
  for_each_vector_group<kRows>(0, value_dim / kLanes, [&](int64_t column, auto width) {
    OuterProducts<kRows, width()> products;
    for (int64_t page = first_page; page < end_page; ++page) {
      const char* const values = task.pages[page] + value_offset;
      const char* const ahead = task.pages[page + next];
      const int64_t first = greater(begin, page * kPage), last = lesser(end, (page + 1) * kPage);
      int64_t offset = first % kPage * row_bytes + column * kVectorBytes;
      for (int64_t position = first; position < last; ++position, offset += row_bytes) {
        products.add(scores + position, kScores, [&](int c) {
          if (c * kVectorBytes % kLineBytes == 0 && next)
            prefetch_to_keep(ahead, uint64_t(offset + c * kVectorBytes));
          return load_floats<kDtype>(values + offset, c * kLanes);
        });
      }
    }
    products.store_to(partials + column * kLanes, stride);
  });
}

inline void attend_partition(const Partition& task) {
  with_dtype(task.dtype, [&](auto type) {
    for_each_row_tile<kQueryRows>(
        task.rows, [&](int64_t row, auto rows) { attend_tile<type(), rows()>(task, row); });
  });
}

template <bool kIsInteger>
MICROSCALE_KERNEL void decode_page_of(const PageLayout layout, const uint8_t* codes,
                                      const char* next, float* out) {
  const int64_t width = layout.key_dim + (layout.is_latent ? 0 : layout.value_dim);
  const uint8_t* scales = codes + width * kPage;
  // Scale byte 255 gives infinity. Its block's codes are zero, so the block decodes to NaN.
  const auto next_scales = [&] {
    const F32 factors = load_e8m0(scales);
    prefetch_to_keep(next, uint64_t(scales - codes));
    scales += kPage;
    return factors * (kIsInteger ? 0x1p-6f : 256);
  };
  const auto decode_pair = [&](int64_t at, F32 factor) {
    prefetch_to_keep(next, uint64_t(at));
    uint16_t halves[2 * kLanes];  // each E4M3 element divided by 256, as float16 bits
    for (int i = 0; i < 2 * kLanes && !kIsInteger; ++i)
      halves[i] = uint16_t(int8_t(codes[at + i]) * 128) & 0xBF80;
    unroll<2>([&](int half) {
      const int64_t i = at + half * kLanes;
      const F32 elements = kIsInteger
                               ? convert<float>(view<int32_t>(widen_bytes(codes + i) << 24) >> 24)
                               : load_floats<Dtype::kFloat16>(halves, half * kLanes);
      store(out + i, elements * factor);
    });
  };

  const int64_t transposed = layout.is_latent ? 0 : layout.key_dim, rest = width - transposed;
  for (int64_t d = 0; d < transposed; d += kCacheBlock) {
    const F32 factors = next_scales();
    for (int64_t i = d; i < d + kCacheBlock; i += 2) decode_pair(i * kPage, factors);
  }
  for (int64_t d = 0; d < rest; d += kCacheBlock) {
    float factors[kPage];
    store(factors, next_scales());
    for (int i = 0; i < kPage; ++i)
      decode_pair(transposed * kPage + i * rest + d, splat(factors[i]));
  }
}

inline void decode_page(const PageLayout& layout, const Format& format, const char* page,
                        const char* next, float* out) {
  const auto kernel = format.element.is_integer ? decode_page_of<true> : decode_page_of<false>;
  kernel(layout, reinterpret_cast<const uint8_t*>(page), next, out);
}

}  // namespace microscale::MICROSCALE_ISA
