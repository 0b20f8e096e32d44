// Any weights by float32 activations.
//
// Both kernels add in one order, so a row's result does not depend on which of them runs: within
// a chunk the even k form one chain and the odd k another, and the two join the total in turn.
// Two chains are what a single row needs to hide the latency of multiply-add.
#pragma once

#include "kernels/panel.h"

namespace microscale::MICROSCALE_ISA {

// Up to this many rows, weights go from memory straight to the multiplier.
inline constexpr int kFloatStreamRows = 2;

template <int kFormat, int kRows>
MICROSCALE_KERNEL void stream_floats(const Task& task, int index) {
  const Panel<kFormat> panel(task, index);
  F32 totals[kRows] = {};
  const FloatChunk* x = task.floats;
  for (int64_t k = 0; k < task.depth; k += kChunk, x += kRows) {
    const int count = int(lesser<int64_t>(kChunk, task.depth - k));
    F32 chains[kRows][2] = {};
    for (int64_t at = 0; at < count; at += panel.kSpan) {
      panel.prefetch_span(k + at, panel.kStreamAhead);
      panel.floats(k + at, [&](int j, F32 weights) {
        unroll<kRows>([&](int r) {
          chains[r][j % 2] = multiply_add(weights, splat(x[r].value[at + j]), chains[r][j % 2]);
        });
      });
    }
    unroll<kRows>([&](int r) { totals[r] = totals[r] + chains[r][0] + chains[r][1]; });
  }
  unroll<kRows>([&](int r) { store(task.sums + r * kTaskColumns + index * kLanes, totals[r]); });
}

struct DecodedFloats {
  F32 column[2][kChunk / 2];  // even k, then odd k
};

template <int kFormat>
MICROSCALE_KERNEL void decode_floats(const Panel<kFormat> panel, int64_t k, int count,
                                     DecodedFloats& out) {
  for (int64_t at = 0; at < count; at += panel.kSpan) {
    panel.floats(k + at,
                 [&](int j, F32 weights) { store(&out.column[j % 2][at / 2 + j / 2], weights); });
  }
}

template <int kRows>
MICROSCALE_KERNEL void float_tile(const DecodedFloats& weights, int count, const FloatChunk* x,
                                  float* sums) {
  for (int parity = 0; parity < 2; ++parity) {
    F32 chains[kRows] = {};
    for (int64_t at = 0; at < count; at += 8) {
      unroll<4>([&](int j) {
        const F32 column = load<float>(&weights.column[parity][at / 2 + j]);
        unroll<kRows>([&](int r) {
          chains[r] = multiply_add(column, splat(x[r].value[at + 2 * j + parity]), chains[r]);
        });
      });
    }
    unroll<kRows>([&](int r) {
      store(sums + r * kTaskColumns, load<float>(sums + r * kTaskColumns) + chains[r]);
    });
  }
}

template <int kFormat>
void multiply_floats(const Task& task) {
  if (task.rows <= kFloatStreamRows) {
    with_constant<kFloatStreamRows>(task.rows, [&](auto rows) {
      for (int index = 0; index < task.panels; ++index) stream_floats<kFormat, rows()>(task, index);
    });
    return;
  }
  alignas(64) DecodedFloats decoded;
  for_each_tile<kFormat, kFloatTileRows>(
      task,
      [&](const auto& panel, int64_t k, int count) { decode_floats(panel, k, count, decoded); },
      [&](int index, int64_t k, int count, int row, auto rows) {
        float_tile<rows()>(decoded, count, task.floats + k / kChunk * task.rows + row,
                           task.sums + row * kTaskColumns + index * kLanes);
      });
}

}  // namespace microscale::MICROSCALE_ISA
