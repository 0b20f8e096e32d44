// The CPU GEMM's inner loops for float activations, with weights in MXFP4, any other format, or
// unquantized. Activations are converted to float32 first. For weights that decode to small
// integers, as MXFP4 does, integer_gemm.h has faster loops for a single row and for activations
// that also decode to small integers.
//
// Both main loops (for few rows and for many) add in the same order, so a row's result does not
// depend on the batch size. Within a chunk of K, even k and odd k have separate accumulators, which
// are added to the total in turn. A single row needs two accumulators to hide the FMA latency.
#pragma once

#include "kernels/panel.h"

namespace microscale::MICROSCALE_ISA {

// Tasks with up to this many rows use float_stream_mainloop, and larger ones float_tile_mainloop.
inline constexpr int kFloatStreamRows = 2;

template <int kFormat, int kRows>
MICROSCALE_KERNEL void float_stream_mainloop(const GemmTask& task) {
  F32 saved[kStreams][kRows][2] = {};  // each stream's accumulators while the others run
  const auto span = [&, floats = task.floats](const auto& panel, uint64_t k, int stream, float*) {
    const auto* x =
        opaque(reinterpret_cast<const float*>(floats) + k / kChunk * kRows * kChunk + k % kChunk);
    F32 partials[kRows][2];
    unroll<2 * kRows>(
        [&](int i) { partials[i / 2][i % 2] = load<float>(&saved[stream][i / 2][i % 2]); });
    panel.floats(k, [&](int j, F32 weights) {
      unroll<kRows>([&](int r) {
        F32& sum = partials[r][j % 2];
        sum = pin(multiply_add(weights, splat(x[r * kChunk + j]), sum));
      });
    });
    unroll<2 * kRows>([&](int i) { store(&saved[stream][i / 2][i % 2], partials[i / 2][i % 2]); });
  };
  for_each_stream<kFormat>(task, kRows, span, [&](int stream, float* sums) {
    unroll<2 * kRows>([&](int i) {
      add_to(sums + i / 2 * kLanes, load<float>(&saved[stream][i / 2][i % 2]));
      store(&saved[stream][i / 2][i % 2], F32{});
    });
  });
}

struct DecodedFloats {
  F32 column[2][kChunk / 2];  // even k, then odd k
};

template <int kRows>
MICROSCALE_KERNEL void float_tile_mainloop(const DecodedFloats& weights, int count,
                                           const FloatChunk* x, float* sums,
                                           Prefetcher prefetcher) {
  for (int parity = 0; parity < 2; ++parity) {
    F32 partials[kRows] = {};
    const F32* columns = weights.column[parity];
    for (int64_t at = parity; at < count; at += 8, columns += 4) {
      prefetcher.next();
      unroll<4>([&](int j) {
        const F32 column = pin(load<float>(columns + j));
        unroll<kRows>([&](int r) {
          partials[r] = pin(multiply_add(column, splat(x[r].value[at + 2 * j]), partials[r]));
        });
      });
    }
    compiler_barrier();
    unroll<kRows>([&](int r) { add_to(sums + r * kLanes, partials[r]); });
  }
}

template <int kFormat>
void float_gemm(const GemmTask& task) {
  if (task.rows <= kFloatStreamRows) {
    return with_constant<kFloatStreamRows>(
        task.rows, [&](auto rows) { float_stream_mainloop<kFormat, rows()>(task); });
  }
  alignas(64) DecodedFloats decoded;
  for_each_tile<kFormat, kFloatTileRows, kChunk / 4>(
      task,
      [&](const auto& panel, uint64_t k) {
        panel.floats(k, [&](int j, F32 weights) {
          store(decoded.column[j % 2] + k % kChunk / 2 + j / 2, weights);
        });
      },
      [&](int64_t chunk, int count, float* sums, Prefetcher prefetcher, auto rows) {
        float_tile_mainloop<rows()>(decoded, count, task.floats + chunk, sums, prefetcher);
      });
}

// Multiplies kTokens rows of x, starting at `token`, by kRows weight rows, starting at `first`.
template <Dtype kDtype, int kRows, int kTokens>
MICROSCALE_KERNEL void dense_tile(const DenseGemm& dots, int64_t first, int64_t token) {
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
      weights[r] = load_partial<kDtype>(row[r], i, end);
    });
    unroll<kTokens>([&](int t) {
      const F32 v = load_partial(x + t * columns, i, end);
      unroll<kRows>([&](int r) { sums[t][r] = multiply_add(weights[r], v, sums[t][r]); });
    });
  };
  int64_t i = 0;
  for (; i + kLanes <= columns; i += kLanes) add(i, i + kLanes);
  if (i < columns) add(i, columns);
  unroll<kTokens * kRows>([&](int at) {
    const int t = at / kRows, r = at % kRows;
    if (first + r < dots.rows)
      dots.out[(token + t) * dots.out_stride + first + r] = reduce_sum(sums[t][r]);
  });
}

// Runs the GEMM for unquantized weights. The order of summation does not depend on the tile shape.
inline void dense_gemm(const DenseGemm& dots) {
  // Four accumulators hide the FMA latency. A tile has more where the registers allow.
  constexpr int kRows = kParts == 1 ? 4 : 1, kTokens = 4;
  with_dtype(dots.dtype, [&](auto type) {
    int64_t token = 0;
    for (; token + kTokens <= dots.tokens; token += kTokens) {
      for (int64_t first = 0; first < dots.rows; first += kRows)
        dense_tile<type(), kRows, kTokens>(dots, first, token);
    }
    for (; token < dots.tokens; ++token) {
      for (int64_t first = 0; first < dots.rows; first += 4)
        dense_tile<type(), 4, 1>(dots, first, token);
    }
  });
}

}  // namespace microscale::MICROSCALE_ISA
