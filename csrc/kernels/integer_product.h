// Weights that decode to small integers, by 8-bit integer activations.
//
// A span's dot product is exact. It is scaled by the weights' scale, then by the activations', and
// added to the total in order of k. Both kernels do just that, so a row's result does not depend
// on which of them runs. The two scales are never multiplied together: that could overflow early.
#pragma once

#include "kernels/panel.h"

namespace microscale::MICROSCALE_ISA {

template <int kOffset, int kSpan>
MICROSCALE_KERNEL void set_starts(IntegerChunk& chunk) {
  constexpr uint64_t kEvenBytes = 0x00FF00FF00FF00FF;
  for (int at = 0; at < kChunk; at += kSpan) {
    uint64_t pair_sums = 0;  // four 16-bit sums of two neighbours each, made unsigned
    for (int i = at; i < at + kSpan; i += 8) {
      const uint64_t bytes = read<uint64_t>(chunk.value + i) ^ 0x8080808080808080;
      pair_sums += (bytes & kEvenBytes) + (bytes >> 8 & kEvenBytes);
    }
    const auto folded = uint32_t(pair_sums + (pair_sums >> 32));
    constexpr int32_t kBias = 128 * kSpan / 2;
    chunk.start[at / kStep] =
        Dot<kOffset>::start(int32_t(folded & 0xFFFF) - kBias, int32_t(folded >> 16) - kBias);
  }
}

// The dot products of one span of a panel with kRows rows. `quads` hands out the span's weights.
template <int kOffset, int kRows, class Quads>
inline void span_dots(Quads quads, const IntegerChunk* x, uint64_t at, I32 (&dots)[kRows]) {
  unroll<kRows>([&](int r) { dots[r] = splat(x[r].start[at / kStep]); });
  quads([&](int quad, U8 weights) {
    unroll<kRows>([&](int r) {
      const I32 four = splat(read<int32_t>(x[r].value + at + 4 * quad));
      dots[r] = from_parts<int32_t>(
          [&](int i) { return Dot<kOffset>::add(dots[r].part[i], weights.part[i], four.part[i]); });
    });
  });
  unroll<kRows>([&](int r) {
    dots[r] = from_parts<int32_t>([&](int i) { return Dot<kOffset>::finish(dots[r].part[i]); });
  });
}

inline F32 add_span(I32 dot, F32 weight_scale, const IntegerChunk& x, uint64_t at, F32 total) {
  return multiply_add(convert<float>(dot) * weight_scale, splat(x.scale[at / kIntegerBlock]),
                      total);
}

// Streams one panel from memory, calling use(dots, weight scale, chunks, at) for each span.
template <int kRows, int kFormat, class Use>
inline void for_each_span(const Task& task, const Panel<kFormat>& panel, Use use) {
  const IntegerChunk* x = task.integers;
  for (int64_t k = 0; k < task.depth; k += kChunk, x += kRows) {
    const int count = int(lesser<int64_t>(kChunk, task.depth - k));
    for (int64_t at = 0; at < count; at += panel.kSpan) {
      panel.prefetch_span(k + at, panel.kStreamAhead);
      I32 dots[kRows];
      span_dots<Panel<kFormat>::kOffset>([&](auto each) { panel.integers(k + at, each); }, x,
                                         uint64_t(at), dots);
      use(dots, panel.scale(k + at), x, uint64_t(at));
    }
  }
}

template <int kFormat, int kRows>
MICROSCALE_KERNEL void stream_integers(const Task& task, int index) {
  F32 totals[kRows] = {};
  for_each_span<kRows>(
      task, Panel<kFormat>(task, index),
      [&](const I32* dots, F32 scale, const IntegerChunk* x, uint64_t at) {
        unroll<kRows>([&](int r) { totals[r] = add_span(dots[r], scale, x[r], at, totals[r]); });
      });
  unroll<kRows>([&](int r) { store(task.sums + r * kTaskColumns + index * kLanes, totals[r]); });
}

struct DecodedIntegers {
  U8 quad[kChunk / 4];
  F32 scale[kChunk / kStep];
};

template <int kFormat>
MICROSCALE_KERNEL void decode_integers(const Panel<kFormat> panel, int64_t k, int count,
                                       DecodedIntegers& out) {
  for (int64_t at = 0; at < count; at += panel.kSpan) {
    panel.integers(k + at, [&](int quad, U8 weights) { store(&out.quad[at / 4 + quad], weights); });
    store(&out.scale[at / kStep], panel.scale(k + at));
  }
}

template <int kOffset, int kSpan, int kRows>
MICROSCALE_KERNEL void integer_tile(const DecodedIntegers& weights, int count,
                                    const IntegerChunk* x, float* sums) {
  for (uint64_t at = 0; at < uint64_t(count); at += kSpan) {
    const auto quads = [&](auto each) {
      unroll<kSpan / 4>([&](int quad) { each(quad, load<uint8_t>(weights.quad + at / 4 + quad)); });
    };
    I32 dots[kRows];
    span_dots<kOffset>(quads, x, at, dots);
    const F32 scale = load<float>(&weights.scale[at / kStep]);
    unroll<kRows>([&](int r) {
      float* total = sums + r * kTaskColumns;
      store(total, add_span(dots[r], scale, x[r], at, load<float>(total)));
    });
  }
}

template <int kFormat>
void multiply_integers(const Task& task) {
  if (task.rows <= kIntegerTileRows) {
    with_constant<kIntegerTileRows>(task.rows, [&](auto rows) {
      for (int index = 0; index < task.panels; ++index) {
        stream_integers<kFormat, rows()>(task, index);
      }
    });
    return;
  }
  alignas(64) DecodedIntegers decoded;
  for_each_tile<kFormat, kIntegerTileRows>(
      task,
      [&](const auto& panel, int64_t k, int count) { decode_integers(panel, k, count, decoded); },
      [&](int index, int64_t k, int count, int row, auto rows) {
        integer_tile<Panel<kFormat>::kOffset, Panel<kFormat>::kSpan, rows()>(
            decoded, count, task.integers + k / kChunk * task.rows + row,
            task.sums + row * kTaskColumns + index * kLanes);
      });
}

}  // namespace microscale::MICROSCALE_ISA
