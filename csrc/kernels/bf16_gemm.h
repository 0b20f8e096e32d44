// The GEMM for processors with bfloat16 dot products. MX weights are exact in bfloat16 with their
// scales, and so are bfloat16 activations and those in an MX format. Wider activations are split
// into terms. core/kernels.h gives the layout, and the bounds that keep subnormals away.
#pragma once

#include "kernels/panel.h"

namespace microscale::MICROSCALE_ISA {

static_assert(kParts == 1);

inline constexpr int kTileColumns = 32;

MICROSCALE_KERNEL inline bool split_bf16(const float* values, int64_t spans, int terms,
                                         Bf16Tile* tiles, int row) {
  const U16 places =
      tabulate<uint16_t>([](int i) { return 2 * ((i & ~3) | (i & 1) << 1 | (i & 2) >> 1) + 1; });
  U16 least = splat<uint16_t>(0xFFFF), most{};  // `least` is less by one, so zeros do not count.
  I32 lost{};
  for (int64_t span = 0; span < spans; ++span, values += kTileColumns) {
    F32 rest[] = {load<float>(values), load<float>(values + kLanes)};
    for (int term = 0; term < terms; ++term, ++tiles) {
      const U16 words = {lookup_words(view<uint16_t>(rest[0]).part[0],
                                      view<uint16_t>(rest[1]).part[0], places.part[0])};
      store(tiles->value[row], words);
      least = min(least, (words & 0x7FFF) - 1);
      most = max(most, words & 0x7FFF);
      for (F32& v : rest) v = v - view<float>(view<uint32_t>(v) & 0xFFFF0000);
    }
    lost = lost | magnitude_bits(rest[0]) | magnitude_bits(rest[1]);
  }
  // A term has 8 significant bits, so its lowest is at least 2^-7 of it.
  const U16 smallest = splat(uint16_t((as_bits(kBf16ActivationUnit * 128) >> 16) - 1));
  const U16 limit = splat(uint16_t(as_bits(kBf16ActivationLimit) >> 16)), one = splat<uint16_t>(1);
  const U16 outside = where_less(least, smallest, one, U16{}) | where_less(most, limit, U16{}, one);
  return reduce_max(lost | view<int32_t>(outside)) == 0;
}

// The decoders write the weights from column k as a tile, whose line 2 * quad + j has the columns j
// and j + 2 of that quad. Some first get each value times 2^n, and then lower its exponent to the
// block's with a subtraction that stops at zero, so that zeros stay zero.

// Returns each row's exponent - n, negated, for the two words of its lane. The scale is E8M0.
inline U16 exponent_gaps(const uint8_t* scales, uint32_t n) {
  const U32 gap = (splat(127 + n) - widen_bytes(scales)) << 7 & 0xFFFF;
  return view<uint16_t>(gap | gap << 16);
}

inline U16 lowered(U16 values, U16 gaps) {
  return {subtract_down_to_zero(values.part[0], gaps.part[0])};
}

inline void decode_e2m1(const uint8_t* codes, const uint8_t* scales, Bf16Tile& tile) {
  const U16 table = tabulate<uint16_t>([](int i) {
    constexpr float kValues[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    return i % 8 ? as_bits(kValues[i % 8] * (i & 8 ? -0x1p32f : 0x1p32f)) >> 16 : 0;
  });
  const U16 gaps = exponent_gaps(scales, 32);
  unroll<4>([&](int line) {
    const U16 nibbles = load<uint16_t>(codes + line * kLineBytes);
    unroll<4>([&](auto j) {
      const U16 index = nibbles >> uint16_t(j % 2 * 8 + j / 2 * 4);
      store(tile.value[4 * line + j], lowered({lookup_words(table.part[0], index.part[0])}, gaps));
    });
  });
}

// An integer goes to its lane's top byte, and then float32 has it times 2^24 in its high word.
template <int kFormat>
inline void decode_integers(const Panel<kFormat>& panel, uint64_t k, Bf16Tile& tile) {
  constexpr Element kElement = kFormats[kFormat].element;
  const U16 gaps = exponent_gaps(panel.scales(k), 24 + kElement.mantissa_bits);
  panel.integers(k, [&](int quad, U8 bytes) {
    const U8 numbers = panel.kOffset == 128 ? bytes ^ 128 : bytes - uint8_t(panel.kOffset);
    const auto floats = [&](int j) {
      const U32 words = view<uint32_t>(numbers);
      const U8 top =
          lookup(numbers, byte_table([&](int i) { return i % 4 == 3 ? i - 3 + j : 128; }));
      const U32 moved = j == 0 ? words << 24 : j == 3 ? words & 0xFF000000 : view<uint32_t>(top);
      return view<uint16_t>(convert<float>(view<int32_t>(moved))).part[0];
    };
    unroll<2>([&](auto j) {
      store(tile.value[2 * quad + j], lowered({high_words(floats(j), floats(j + 2))}, gaps));
    });
  });
}

// Moves FP8's fields to bfloat16's. That is wrong for subnormals and zeros, so if the tile has any,
// which few have, this returns false.
template <int kMantissaBits>
inline bool decode_normal_fp8(const uint8_t* codes, const uint8_t* scales, Bf16Tile& tile) {
  constexpr int kShift = 7 - kMantissaBits, kBias = (1 << (kShift - 1)) - 1;
  const U16 gaps = exponent_gaps(scales, uint32_t(kBias - 127));
  U8 least = splat<uint8_t>(255);
  unroll<8>([&](int quad) {
    const U8 line = load<uint8_t>(codes + quad * kLineBytes);
    least = min(least, line & 127);
    unroll<2>([&](auto j) {
      const U8 places = tabulate<uint8_t>([&](int i) { return i / 2 % 2 * 32 + i / 4 * 2 + j; });
      const auto doubled = view<int16_t>(U8{wide_lookup(line.part[0], places.part[0])});
      const U16 fields = view<uint16_t>(doubled >> (8 - kShift)) & (0x8000 | 127 << kShift);
      store(tile.value[2 * quad + j], fields - gaps);
    });
  });
  return !is_any_less(least.part[0], 1 << kMantissaBits);
}

// Any format can go through float32, whose low words are then zero.
template <int kFormat>
MICROSCALE_KERNEL void decode_floats(const Panel<kFormat> panel, uint64_t k, uint64_t depth,
                                     Bf16Tile& tile) {
  unroll<kTileColumns / Panel<kFormat>::kSpan>([&](auto part) {
    constexpr int kSpan = Panel<kFormat>::kSpan;
    const auto lines = tile.value + part * kSpan / 2;
    if (part > 0 && k + part * kSpan >= depth)
      return unroll<kSpan / 2>([&](int line) { store(lines[line], U32{}); });
    Reg<uint16_t> earlier[2];
    panel.floats(k + part * kSpan, [&](int j, F32 weights) {
      const Reg<uint16_t> words = view<uint16_t>(weights).part[0];
      if (j % 4 < 2) {
        earlier[j % 2] = words;
      } else {
        write(lines[j / 4 * 2 + j % 2], high_words(earlier[j % 2], words));
      }
    });
  });
}

template <int kFormat>
inline void decode_tile(const Panel<kFormat>& panel, uint64_t k, uint64_t depth, Bf16Tile& tile) {
  constexpr Element kElement = kFormats[kFormat].element;
  const uint8_t* const codes = panel.codes() + k * panel.kBytesPerK;
  if constexpr (kFormats[kFormat].scale != Scale::kE8M0 || kElement == kE3M2) {
    decode_floats(panel, k, depth, tile);
  } else if constexpr (kElement == kE2M1) {
    decode_e2m1(codes, panel.scales(k), tile);
  } else if constexpr (Panel<kFormat>::kOffset != 0) {
    decode_integers(panel, k, tile);
  } else if (!decode_normal_fp8<kElement.mantissa_bits>(codes, panel.scales(k), tile)) {
    decode_floats(panel, k, depth, tile);
  }
}

// Decodes 32 columns of two panels, and prefetches further along each.
using DecodeTiles = void(const GemmTask&, int first, int second, uint64_t k, Bf16Tile* tiles);

template <int kFormat>
MICROSCALE_KERNEL void decode_tiles(const GemmTask& task, int first, int second, uint64_t k,
                                    Bf16Tile* tiles) {
  using Weights = Panel<kFormat>;
  const Streaming plan = streaming;
  const auto ahead =
      uint64_t(2 * plan.ahead_bytes / Weights::kBytesPerK / kTileColumns * kTileColumns);
#pragma GCC unroll 1
  for (int i = 0; i < 2; ++i) {
    const Weights panel(task, i ? second : first);
    for (int at = 0; at < kTileColumns; at += panel.kSpan)
      panel.prefetch_span(plan.hint, k + at + ahead);
    decode_tile(panel, k, uint64_t(task.depth), tiles[i]);
  }
}

// Panels go in pairs, one from each half of the task, so that both halves are read sequentially.
// An odd panel is paired with itself. All rows pass over one chunk of a pair's decoded weights,
// and meanwhile the next chunk is decoded, a span at a time, on otherwise idle vector units.
MICROSCALE_KERNEL inline void bf16_mainloop(const GemmTask& task, DecodeTiles* decode) {
  constexpr int kChunkSpans = kChunk / kTileColumns, kPassRows = 2 * kTileRows;
  const int64_t spans = ceil_div(task.depth, kTileColumns), row_tiles = spans * task.terms;
  const int pairs = (task.panels + 1) / 2, padded_rows = int(round_up(task.rows, kTileRows));
  const int passes = int(ceil_div(task.rows, kPassRows));
  const auto partner = [&](int pair) { return pair + pairs < task.panels ? pair + pairs : pair; };
  if (spans == 0) return clear_sums(task, padded_rows);

  // Spans are numbered through all pairs, and span n is decoded into ring[n % its size].
  Bf16Tile ring[2 * kChunkSpans][2];
  int64_t decoded = 0, next_span = 0;
  int next_pair = 0;
  const auto decode_until = [&](int64_t end) {
    for (; decoded < end && next_pair < pairs; ++decoded) {
      decode(task, next_pair, partner(next_pair), uint64_t(next_span * kTileColumns),
             ring[decoded % (2 * kChunkSpans)]);
      if (++next_span == spans) next_span = 0, ++next_pair;
    }
  };

  Accumulators accumulators;
  decode_until(kChunkSpans);
  for (int pair = 0; pair < pairs; ++pair) {
    for (int64_t first = 0; first < spans; first += kChunkSpans) {
      const int64_t end = lesser(first + kChunkSpans, spans);
      for (int row = 0, steps = 0; row < task.rows; row += kPassRows) {
        const int rows = lesser(kPassRows, task.rows - row);
        float* const sums[] = {sums_of(task, pair, row, padded_rows),
                               sums_of(task, partner(pair), row, padded_rows)};
        const Bf16Tile* x = task.tiles + row / kTileRows * row_tiles + first * task.terms;
        if (first == 0 || passes > 1) accumulators.start(sums, rows, first == 0);
        for (int64_t span = first; span < end; ++span, x += task.terms) {
          const auto slot = uint64_t(pair * spans + span) % (2 * kChunkSpans);
          accumulators.add(ring[slot], x, row_tiles, rows, task.terms);
          if (++steps == passes) steps = 0, decode_until(decoded + 1);
        }
        if (end == spans || passes > 1) accumulators.finish(sums, rows);
      }
    }
  }
}

template <int kFormat>
void bf16_gemm(const GemmTask& task) {
  static_assert(can_bf16_gemm(kFormats[kFormat]));
  bf16_mainloop(task, decode_tiles<kFormat>);
}

}  // namespace microscale::MICROSCALE_ISA
