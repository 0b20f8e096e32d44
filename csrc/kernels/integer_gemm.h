// The GEMMs for weights that decode to small integers: E2M1, E2M3, int4 and int8. Their
// inner loop is span_dots. Activations are int8, or one row of floats split into int8 digits.
//
// A span is 16 or 32 consecutive k under one pair of scales. Its exact dot product is multiplied by
// the weights' scale, then by the activations', and added to the total in order of k. Both main
// loops do so, so a row's result does not depend on the batch size. The two scales are never
// multiplied together: that could overflow early.
#pragma once

#include "kernels/panel.h"

namespace microscale::MICROSCALE_ISA {

// Tasks with up to this many rows use integer_stream_mainloop; the rest use integer_tile_mainloop.
inline constexpr int kIntegerStreamRows = kIntegerTileRows < 4 ? kIntegerTileRows : 4;

template <int kOffset, int kSpan>
MICROSCALE_KERNEL void set_starts(IntegerChunk& chunk) {
  constexpr uint64_t kEvenBytes = 0x00FF00FF00FF00FF;
  for (int at = 0; at < kChunk; at += kSpan) {
    uint64_t pair_sums = 0;  // four 16-bit sums of adjacent bytes, each byte biased by 128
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

// Calls use(quad, weights) for the span at k, with the bytes that Dot takes. The compiler cancels
// the removal of the offset against its addition, so signed int8 weights cost no instruction.
template <int kFormat, class Use>
inline void dot_weights(const Panel<kFormat>& panel, uint64_t k, Use use) {
  using Multiplier = Dot<Panel<kFormat>::kOffset>;
  constexpr bool kIsSigned = requires { requires Multiplier::kSigned; };
  panel.integers(k, [&](int quad, U8 bytes) { use(quad, kIsSigned ? bytes ^ 128 : bytes); });
}

// The inner loop of the MXFP4 GEMM and the other integer GEMMs. Computes the dot products of 16
// weight rows with kRows activation rows over one span (16 or 32 k that share their scales).
// quads(use) must call use(quad, weights) for each quad, or group of four k, in the span.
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
MICROSCALE_KERNEL void integer_stream_mainloop(const GemmTask& task) {
  const auto span = [integers = task.integers](const auto& panel, uint64_t k, int, float* sums) {
    const IntegerChunk* x = integers + k / kChunk * kRows;
    I32 dots[kRows];
    span_dots<Panel<kFormat>::kOffset>([&](auto each) { dot_weights(panel, k, each); }, x,
                                       k % kChunk, dots);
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

// The tile main loop prefetches once per this many k, so that two tiles cover the next chunk.
template <int kOffset>
inline constexpr int kPrefetchInterval = kOffset <= 16 ? 16 : 8;

template <int kOffset, int kSpan, int kRows>
MICROSCALE_KERNEL void integer_tile_mainloop(const DecodedIntegers& weights, int count,
                                             const IntegerChunk* x, float* sums,
                                             Prefetcher prefetcher) {
  // AVX2's 16 registers cannot hold the totals as well as the dots. Adding to them in L1 is a few
  // percent faster than the compiler's spills.
  constexpr bool kHoldsTotals = kRegisterBytes != 32;
  F32 totals[kRows];
  if (kHoldsTotals) unroll<kRows>([&](int r) { totals[r] = load<float>(sums + r * kLanes); });
  for (uint64_t at = 0; at < uint64_t(count); at += kSpan) {
    unroll<kSpan / kPrefetchInterval<kOffset>>([&](int) { prefetcher.next(); });
    const auto quads = [&](auto each) {
      unroll<kSpan / 4>([&](int quad) { each(quad, load<uint8_t>(weights.quad + at / 4 + quad)); });
    };
    I32 dots[kRows];
    span_dots<kOffset>(quads, x, at, dots);
    const F32 scale = load<float>(&weights.scale[at / kStep]);
    unroll<kRows>([&](int r) {
      const F32 dot = convert<float>(dots[r]);
      if constexpr (kHoldsTotals) {
        totals[r] = pin(add_span(dot, scale, x[r], at, totals[r]));
      } else {
        add_span(dot, scale, x[r], at, sums + r * kLanes);
      }
    });
    if (!kHoldsTotals) compiler_barrier();
  }
  if (kHoldsTotals) unroll<kRows>([&](int r) { store(sums + r * kLanes, totals[r]); });
}

template <int kFormat>
void integer_gemm(const GemmTask& task) {
  static_assert(can_integer_gemm(kFormats[kFormat]));
  if (task.rows <= kIntegerStreamRows) {
    return with_constant<kIntegerStreamRows>(
        task.rows, [&](auto rows) { integer_stream_mainloop<kFormat, rows()>(task); });
  }
  alignas(64) DecodedIntegers decoded;
  for_each_tile<kFormat, kIntegerTileRows, kChunk / kPrefetchInterval<Panel<kFormat>::kOffset>>(
      task,
      [&](const auto& panel, uint64_t k) {
        U8* quads = decoded.quad + k % kChunk / 4;
        dot_weights(panel, k, [&](int quad, U8 weights) { store(quads + quad, weights); });
        store(decoded.scale + k % kChunk / kStep, panel.scale(k));
      },
      [&](int64_t chunk, int count, float* sums, Prefetcher prefetcher, auto rows) {
        integer_tile_mainloop<Panel<kFormat>::kOffset, Panel<kFormat>::kSpan, rows()>(
            decoded, count, task.integers + chunk, sums, prefetcher);
      });
}

// The digit GEMM multiplies the same weights by one row of float activations, as in
// decode. Converting such weights to float32 takes longer than reading them from memory. So each
// block of the row is written exactly as signed base-256 digits under one scale, and the digits go
// through span_dots together. The few blocks that do not fit are multiplied as floats.

MICROSCALE_KERNEL inline bool split_digits(const float* values, float factor, IntegerChunk* chunks,
                                           int block) {
  const F32 halves[2] = {load<float>(values), load<float>(values + kLanes)};
  const int32_t amax = reduce_max(max(magnitude_bits(halves[0]), magnitude_bits(halves[1])));

  // Three signed digits reach only 127 * 0x10101, a little under 2^23, so an amax just under a
  // power of two takes that power's exponent. The clamp keeps `step` and its inverse normal.
  const int binade = int((uint32_t(amax) + (1 << 17)) >> 23) - 127;
  const int exponent = greater(binade - 22, -126);
  const float step = power_of_two(exponent), scale = amax == 0 ? factor * 0 : step * 256 * factor;

  bool exact = uint32_t(amax) < kInfinityBits && (amax == 0 || __builtin_isnormal(scale));
  I32 integers[2] = {};
  if (exact) {
    I32 lost{};
    unroll<2>([&](int h) {
      integers[h] = convert<int32_t>(halves[h] * power_of_two(-exponent));
      lost = lost | magnitude_bits(convert<float>(integers[h]) * step - halves[h]);
    });
    exact = reduce_max(lost) == 0;
  }
  I32 lowest{};
  unroll<2>([&](int h) {
    I32 rest = exact ? integers[h] : I32{};
    lowest = lowest | (rest & 255);
    for (int digit = kDigits - 1; digit >= 0; --digit) {
      int8_t* to = chunks[digit].value + block * kIntegerBlock + h * kLanes;
      narrow_to_bytes(reinterpret_cast<uint8_t*>(to), view<uint32_t>(rest & 255));
      rest = (rest + 128) >> 8;
    }
  });
  chunks[0].scale[block] = exact ? scale : 0.0f;
  chunks[kDigits - 1].scale[block] = reduce_max(lowest) == 0 ? 0.0f : 1.0f;
  return exact;
}

// Returns the weights' dot products at k with the top kCount digits, in units of the middle digit.
template <int kCount, int kFormat>
inline F32 digit_dots(const Panel<kFormat>& panel, uint64_t k, const IntegerChunk* x) {
  I32 dots[kCount];
  span_dots<Panel<kFormat>::kOffset>([&](auto each) { dot_weights(panel, k, each); }, x, k % kChunk,
                                     dots);
  // The top two digits' dot products total under 32 * 128 * 2^15, so they fit one int32.
  const F32 top =
      convert<float>(view<int32_t>((view<uint32_t>(dots[0]) << 8) + view<uint32_t>(dots[1])));
  if constexpr (kCount == 2) return top;
  return multiply_add(convert<float>(dots[kCount - 1]), splat(1.0f / 256), top);
}

template <int kFormat>
MICROSCALE_KERNEL void digit_mainloop(const GemmTask& task) {
  const auto span = [integers = task.integers](const auto& panel, uint64_t k, int, float* sums) {
    const IntegerChunk* x = integers + k / kChunk * kDigits;
    // Most blocks of bfloat16, and nearly all of FP8, have only zeros in their last digit.
    const bool needs_last = read<uint32_t>(x[kDigits - 1].scale + k % kChunk / kIntegerBlock) != 0;
    const F32 dot =
        needs_last ? digit_dots<kDigits>(panel, k, x) : digit_dots<kDigits - 1>(panel, k, x);
    add_span(dot, panel.scale(k), x[0], k % kChunk, sums);
  };
  for_each_stream<kFormat>(task, 1, span, [](int, float*) {});
}

template <int kFormat>
MICROSCALE_KERNEL void add_leftovers(const GemmTask& task, int index) {
  const Panel<kFormat> panel(task, index);
  F32 partials[4] = {load<float>(task.sums + index * kLanes)};
  for (int64_t i = 0; i < task.leftover_count; ++i) {
    const int64_t first = task.leftovers[i], end = lesser(first + kIntegerBlock, task.depth);
    for (int64_t k = first; k < end; k += panel.kSpan) {
      const float* x = task.floats[k / kChunk].value + k % kChunk;
      panel.floats(k, [&](int j, F32 weights) {
        partials[j % 4] = pin(multiply_add(weights, splat(x[j]), partials[j % 4]));
      });
    }
  }
  store(task.sums + index * kLanes, (partials[0] + partials[1]) + (partials[2] + partials[3]));
}

template <int kFormat>
void digit_gemm(const GemmTask& task) {
  static_assert(can_integer_gemm(kFormats[kFormat]));
  digit_mainloop<kFormat>(task);
  if (task.leftover_count == 0) return;
  for (int index = 0; index < task.panels; ++index) add_leftovers<kFormat>(task, index);
}

}  // namespace microscale::MICROSCALE_ISA
