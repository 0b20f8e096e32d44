// Any weights by float32 activations.
//
// Both kernels add in one order, so a row's result does not depend on which of them runs: within
// a chunk the even k form one chain and the odd k another, and the two join the total in turn.
// Two chains are what a single row needs to hide the latency of multiply-add.
#pragma once

#include "kernels/traversal.h"

namespace microscale::MICROSCALE_ISA {

// Up to this many rows, weights go from memory straight to the multiplier.
inline constexpr int kFloatStreamRows = 2;

template <int kFormat, int kRows>
MICROSCALE_KERNEL void stream_floats(const Task& task) {
  F32 waiting[kStreams][kRows][2] = {};  // each stream's chains, between its turns
  const auto span = [&, floats = task.floats](const auto& panel, uint64_t k, int stream, float*) {
    const auto* x =
        opaque(reinterpret_cast<const float*>(floats) + k / kChunk * kRows * kChunk + k % kChunk);
    F32 chains[kRows][2];
    unroll<2 * kRows>(
        [&](int i) { chains[i / 2][i % 2] = load<float>(&waiting[stream][i / 2][i % 2]); });
    panel.floats(k, [&](int j, F32 weights) {
      unroll<kRows>([&](int r) {
        F32& chain = chains[r][j % 2];
        chain = pin(multiply_add(weights, splat(x[r * kChunk + j]), chain));
      });
    });
    unroll<2 * kRows>([&](int i) { store(&waiting[stream][i / 2][i % 2], chains[i / 2][i % 2]); });
  };
  for_each_stream<kFormat>(task, kRows, span, [&](int stream, float* sums) {
    unroll<2 * kRows>([&](int i) {
      add_to(sums + i / 2 * kLanes, load<float>(&waiting[stream][i / 2][i % 2]));
      store(&waiting[stream][i / 2][i % 2], F32{});
    });
  });
}

struct DecodedFloats {
  F32 column[2][kChunk / 2];  // even k, then odd k
};

template <int kRows>
MICROSCALE_KERNEL void float_tile(const DecodedFloats& weights, int count, const FloatChunk* x,
                                  float* sums, Lookahead lookahead) {
  for (int parity = 0; parity < 2; ++parity) {
    F32 chains[kRows] = {};
    const F32* columns = weights.column[parity];
    for (int64_t at = parity; at < count; at += 8, columns += 4) {
      lookahead.next();
      unroll<4>([&](int j) {
        const F32 column = pin(load<float>(columns + j));
        unroll<kRows>([&](int r) {
          chains[r] = pin(multiply_add(column, splat(x[r].value[at + 2 * j]), chains[r]));
        });
      });
    }
    forget_memory();
    unroll<kRows>([&](int r) { add_to(sums + r * kLanes, chains[r]); });
  }
}

template <int kFormat>
void multiply_floats(const Task& task) {
  if (task.rows <= kFloatStreamRows) {
    return with_constant<kFloatStreamRows>(
        task.rows, [&](auto rows) { stream_floats<kFormat, rows()>(task); });
  }
  alignas(64) DecodedFloats decoded;
  for_each_tile<kFormat, kFloatTileRows, kChunk / 4>(
      task,
      [&](const auto& panel, uint64_t k) {
        panel.floats(k, [&](int j, F32 weights) {
          store(decoded.column[j % 2] + k % kChunk / 2 + j / 2, weights);
        });
      },
      [&](int64_t chunk, int count, float* sums, Lookahead lookahead, auto rows) {
        float_tile<rows()>(decoded, count, task.floats + chunk, sums, lookahead);
      });
}

}  // namespace microscale::MICROSCALE_ISA
