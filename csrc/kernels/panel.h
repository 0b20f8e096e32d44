// Reads a panel of prepared weights into vectors. core/kernels.h gives the layout.
//
// These decoders serve "ordinary" weights only: see core/panels.cpp.
#pragma once

#include "kernels/floats.h"

namespace microscale::MICROSCALE_ISA {

template <int kFormat>
class Panel {
  static constexpr Element kElement = kFormats[kFormat].element;
  static constexpr Scale kScale = kFormats[kFormat].scale;
  static constexpr int kBlock = kFormats[kFormat].block;
  static constexpr int kScaleBytes = kPanelRows * size_of(kScale);

 public:
  // Kernels advance by spans: the most k that share both a weight and an activation scale.
  static constexpr int kSpan = kBlock < kIntegerBlock ? kBlock : kIntegerBlock;
  static constexpr int kOffset = integer_offset(kElement);
  static constexpr int kBytesPerK = kPanelRows * kElement.bits / 8;

  Panel(const Task& task, int index)
      : codes_(task.codes + index * task.depth * kBytesPerK),
        scales_(task.scales + index * (task.depth / kBlock) * kScaleBytes) {
    if constexpr (kScale == Scale::kE4M3) {
      unit_ = load<float>(task.column_scales + index * kPanelRows) * (kUnit * 256);
    }
  }

  // Asks for the span that lies `ahead` k after k. Past the panel's end that is the next panel.
  void prefetch_span(int64_t k, int64_t ahead) const {
    unroll<kSpan * kBytesPerK / kLineBytes>(
        [&](int line) { prefetch(codes_, (k + ahead) * kBytesPerK + line * kLineBytes); });
    prefetch(scales_, (k + ahead) / kBlock * kScaleBytes);
  }

  // How far ahead a kernel that streams from memory has to ask, in k.
  static constexpr int kStreamAhead = 2048 / kBytesPerK / kSpan * kSpan;

  // For each row, what turns the span's decoded numbers into weights.
  F32 scale(int64_t k) const {
    const uint8_t* scales = scales_ + uint64_t(k) / kBlock * kScaleBytes;
    if constexpr (kScale == Scale::kFloat32) {
      return load<float>(scales) * kUnit;
    } else if constexpr (kScale == Scale::kE8M0) {
      const I32 bits = view<int32_t>(widen_bytes(scales) << 23);
      return view<float>(max(bits, splat(int32_t(as_bits(0x1p-127f))))) * kUnit;
    } else {
      uint16_t halves[kLanes];  // E4M3 / 256, as in to_halves
      for (int i = 0; i < kLanes; ++i) halves[i] = uint16_t(int8_t(scales[i]) * 128) & 0xBF80;
      return load_floats<Dtype::kFloat16>(halves, 0) * unit_;
    }
  }

  // Calls use(quad, bytes) for each quad of the span at k. A byte is an integer plus kOffset.
  template <class Use>
  void integers(int64_t k, Use use) const {
    quads(k, [&](auto quad, U8 codes) { use(quad, to_integers(codes)); });
  }

  // Calls use(j, weights) with column k + j of the panel, for each j of the span, in order.
  template <class Use>
  void floats(int64_t k, Use use) const {
    const F32 factor = scale(k);
    if constexpr (kOffset != 0) {
      const F32 shift = factor * float(-kOffset);  // exact, since kOffset is a power of two
      integers(k, [&](auto quad, U8 bytes) {
        unroll<4>([&](auto j) {
          use(4 * quad + j, multiply_add(convert<float>(lane_byte<j()>(bytes)), factor, shift));
        });
      });
    } else {
      quads(k, [&](auto quad, U8 codes) {
        const U16 pairs = view<uint16_t>(kElement.bits == 6 ? codes & 0x9F : codes);
        const U16 even = to_halves(pairs << 8), odd = to_halves(pairs & 0xFF00);
        unroll<2>([&](auto half) {
          use(4 * quad + 2 * half, halves_to_floats<half()>(even) * factor);
          use(4 * quad + 2 * half + 1, halves_to_floats<half()>(odd) * factor);
        });
      });
    }
  }

 private:
  // The element that a decoded 1 stands for. Float16's smallest normal exponent is -14.
  static constexpr float kUnit = power_of_two(
      kOffset != 0 ? kElement.min_exponent - kElement.mantissa_bits : kElement.min_exponent + 14);

  template <int kBits>
  static U8 shift_right(U8 v) {  // bits cross in from the neighbouring byte: mask afterwards
    return view<uint8_t>(view<uint16_t>(v) >> kBits);
  }

  // Calls use(quad, codes) for each quad of the span. Bits 5-6 of a 6-bit code are not cleared.
  template <class Use>
  void quads(int64_t k, Use use) const {
    unroll<kSpan / kStep>([&](auto step) {
      const uint8_t* lines = codes_ + (k + step * kStep) * kBytesPerK;
      const auto line = [&](int i) { return load<uint8_t>(lines + i * kLineBytes); };
      if constexpr (kElement.bits == 4) {
        unroll<2>([&](auto i) {
          use(4 * step + 2 * i, line(i) & 15);
          use(4 * step + 2 * i + 1, shift_right<4>(line(i)) & 15);
        });
      } else if constexpr (kElement.bits == 6) {
        unroll<3>([&](auto i) { use(4 * step + i, line(i)); });
        const U8 low = (shift_right<5>(line(0)) & 0x03) | (shift_right<3>(line(1)) & 0x0C);
        const U8 high = lookup(byte_table([](int i) { return (i & 1) << 4 | (i & 2) << 6; }),
                               shift_right<5>(line(2)) & 0x03);
        use(4 * step + 3, low | high);
      } else {
        unroll<4>([&](auto i) { use(4 * step + i, line(i)); });
      }
    });
  }

  // A float element's magnitude code as a multiple of its smallest value.
  static constexpr int magnitude_in_steps(int code) {
    const int exponent = code >> kElement.mantissa_bits, one = 1 << kElement.mantissa_bits;
    return exponent == 0 ? code : (one + code % one) << (exponent - 1);
  }

  static U8 to_integers(U8 codes) {
    if constexpr (kElement.is_integer) {
      return codes ^ 128;
    } else if constexpr (kElement.bits == 4) {
      const auto entry = [](int i) {
        return kOffset + magnitude_in_steps(i & 7) * (i < 8 ? 1 : -1);
      };
      return lookup(byte_table(entry), codes);
    } else {
      // E2M3's first 16 magnitudes equal their codes, and there the lookup gives zero.
      const U8 code = codes & 31;
      const auto excess = [](int i) { return magnitude_in_steps(16 + i) - (16 + i); };
      const U8 magnitude = code + lookup(byte_table(excess), code - 16);
      return where_less(view<int8_t>(codes), Vec<int8_t>{}, splat(uint8_t(kOffset)) - magnitude,
                        magnitude + kOffset);
    }
  }

  // From a code in the high byte. With two mantissa bits it is a float16 already. E4M3 moves down
  // one place, and the copy of its sign that this leaves in bit 14 is cleared.
  static U16 to_halves(U16 high_bytes) {
    if constexpr (kElement.mantissa_bits == 2) return high_bytes;
    return view<uint16_t>(view<int16_t>(high_bytes) >> 1) & 0xBF80;
  }

  const uint8_t* codes_;
  const uint8_t* scales_;
  F32 unit_{};
};

// A task with many rows. Each chunk of each panel is decoded once, into L1, by decode(panel, k,
// count); then multiply(panel index, k, count, first row, rows) runs for each tile of rows.
template <int kFormat, int kTileRows, class Decode, class Multiply>
inline void for_each_tile(const Task& task, Decode decode, Multiply multiply) {
  constexpr int kSpan = Panel<kFormat>::kSpan;
  // Tiles of near-equal height, because a tile of one row has too little work to hide latency.
  const int tiles = (task.rows + kTileRows - 1) / kTileRows;
  const int least_rows = task.rows / tiles, taller_tiles = task.rows % tiles;
  const int spans_per_tile = (kChunk / kSpan + tiles - 1) / tiles;

  for (int row = 0; row < task.rows; ++row) {
    std::memset(task.sums + row * kTaskColumns, 0, size_t(task.panels) * sizeof(F32));
  }
  for (int64_t k = 0; k < task.depth; k += kChunk) {
    const int count = int(lesser<int64_t>(kChunk, task.depth - k));
    for (int index = 0; index < task.panels; ++index) {
      const Panel<kFormat> panel(task, index);
      decode(panel, k, count);

      // The next chunk's weights are asked for between tiles, a few lines at a time.
      const int64_t to_next = index + 1 < task.panels ? task.depth : kChunk - index * task.depth;
      int fetched = 0;
      for (int tile = 0, row = 0; tile < tiles; ++tile) {
        for (int i = 0; i < spans_per_tile && fetched < kChunk; ++i, fetched += kSpan) {
          panel.prefetch_span(k + fetched, to_next);
        }
        const int rows = least_rows + (tile < taller_tiles);
        with_constant<kTileRows>(rows,
                                 [&](auto height) { multiply(index, k, count, row, height); });
        row += rows;
      }
    }
  }
}

}  // namespace microscale::MICROSCALE_ISA
