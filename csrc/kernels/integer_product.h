// Weights that decode to small integers, by 8-bit integer activations.
//
// A span's dot product is exact. It is scaled by the weights' scale, then by the activations', and
// added to the total in order of k. Both kernels do just that, so a row's result does not depend
// on which of them runs. The two scales are never multiplied together: that could overflow early.
#pragma once

#include "kernels/traversal.h"

namespace microscale::MICROSCALE_ISA {

// Up to this many rows, weights go from memory straight to the multiplier.
inline constexpr int kIntegerStreamRows = kIntegerTileRows < 4 ? kIntegerTileRows : 4;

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
  const auto* starts = opaque(reinterpret_cast<const char*>(x->start + at / kStep));
  const auto* values = opaque(reinterpret_cast<const char*>(x->value + at));
  unroll<kRows>([&](int r) { dots[r] = splat_bytes(starts + r * sizeof(IntegerChunk)); });
  quads([&](int quad, U8 weights) {
    weights = pin(weights);
    unroll<kRows>([&](int r) {
      const char* four = values + r * sizeof(IntegerChunk) + 4 * quad;
      dots[r] = from_parts<int32_t>(
          [&](int i) { return Dot<kOffset>::add(dots[r].part[i], weights.part[i], four); });
      dots[r] = pin(dots[r]);
    });
  });
  unroll<kRows>([&](int r) {
    dots[r] = from_parts<int32_t>([&](int i) { return Dot<kOffset>::finish(dots[r].part[i]); });
  });
}

inline F32 add_span(F32 dot, F32 weight_scale, const IntegerChunk& x, uint64_t at, F32 total) {
  return multiply_add(dot * weight_scale, splat(x.scale[at / kIntegerBlock]), total);
}

inline void add_span(F32 dot, F32 weight_scale, const IntegerChunk& x, uint64_t at, float* sums) {
  store(sums, add_span(dot, weight_scale, x, at, load<float>(sums)));
}

template <int kFormat, int kRows>
MICROSCALE_KERNEL void stream_integers(const Task& task) {
  const auto span = [integers = task.integers](const auto& panel, uint64_t k, int, float* sums) {
    const IntegerChunk* x = integers + k / kChunk * kRows;
    I32 dots[kRows];
    span_dots<Panel<kFormat>::kOffset>([&](auto each) { panel.integers(k, each); }, x, k % kChunk,
                                       dots);
    const F32 scale = panel.scale(k);
    unroll<kRows>([&](int r) {
      add_span(convert<float>(dots[r]), scale, x[r], k % kChunk, sums + r * kLanes);
    });
  };
  for_each_stream<kFormat>(task, kRows, span, [](int, float*) {});
}

struct DecodedIntegers {
  U8 quad[kChunk / 4];
  F32 scale[kChunk / kStep];
};

// Often enough that two tiles ask for every line of the next chunk.
template <int kOffset>
inline constexpr int kDepthPerLook = kOffset == 16 ? 16 : 8;

template <int kOffset, int kSpan, int kRows>
MICROSCALE_KERNEL void integer_tile(const DecodedIntegers& weights, int count,
                                    const IntegerChunk* x, float* sums, Lookahead lookahead) {
  F32 totals[kRows];
  unroll<kRows>([&](int r) { totals[r] = load<float>(sums + r * kLanes); });
  for (uint64_t at = 0; at < uint64_t(count); at += kSpan) {
    unroll<kSpan / kDepthPerLook<kOffset>>([&](int) { lookahead.next(); });
    const auto quads = [&](auto each) {
      unroll<kSpan / 4>([&](int quad) { each(quad, load<uint8_t>(weights.quad + at / 4 + quad)); });
    };
    I32 dots[kRows];
    span_dots<kOffset>(quads, x, at, dots);
    const F32 scale = load<float>(&weights.scale[at / kStep]);
    unroll<kRows>([&](int r) {
      totals[r] = pin(add_span(convert<float>(dots[r]), scale, x[r], at, totals[r]));
    });
  }
  unroll<kRows>([&](int r) { store(sums + r * kLanes, totals[r]); });
}

template <int kFormat>
void multiply_integers(const Task& task) {
  if (task.rows <= kIntegerStreamRows) {
    return with_constant<kIntegerStreamRows>(
        task.rows, [&](auto rows) { stream_integers<kFormat, rows()>(task); });
  }
  alignas(64) DecodedIntegers decoded;
  for_each_tile<kFormat, kIntegerTileRows, kChunk / kDepthPerLook<Panel<kFormat>::kOffset>>(
      task,
      [&](const auto& panel, uint64_t k) {
        U8* quads = decoded.quad + k % kChunk / 4;
        panel.integers(k, [&](int quad, U8 weights) { store(quads + quad, weights); });
        store(decoded.scale + k % kChunk / kStep, panel.scale(k));
      },
      [&](int64_t chunk, int count, float* sums, Lookahead lookahead, auto rows) {
        integer_tile<Panel<kFormat>::kOffset, Panel<kFormat>::kSpan, rows()>(
            decoded, count, task.integers + chunk, sums, lookahead);
      });
}

}  // namespace microscale::MICROSCALE_ISA
