// The CPU GEMM's inner loops for float activations, with weights in MXFP4 or any other format.
// Activations are converted to float32 first. For weights that decode to small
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
  F32 saved[kMaxStreams][kRows][2] = {};  // each stream's accumulators while the others run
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

}  // namespace microscale::MICROSCALE_ISA
