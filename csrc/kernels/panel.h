// What the GEMM kernels share: the reader of a panel of prepared weights (core/kernels.h gives the
// layout), and the two loop orders over panels.
//
// The reader does not handle NaNs or extreme scales. Such weights are found when they are packed,
// and take a slow path.
#pragma once

#include "kernels/elementwise.h"

namespace microscale::MICROSCALE_ISA {

template <int kFormat>
class Panel {
  static_assert(can_gemm(kFormats[kFormat]));
  static constexpr Element kElement = kFormats[kFormat].element;
  static constexpr Scale kScale = kFormats[kFormat].scale;
  static constexpr int kBlock = kFormats[kFormat].block;
  static constexpr int kScaleBytes = kPanelRows * size_of(kScale);

 public:
  // Main loops advance along K by spans. A span has one weight scale and one activation scale.
  static constexpr int kSpan = kBlock < kIntegerBlock ? kBlock : kIntegerBlock;
  static constexpr int kOffset = integer_offset(kElement);
  static constexpr int kBytesPerK = kPanelRows * kElement.bits / 8;

  Panel() = default;
  Panel(const GemmTask& task, int index)
      : codes_(task.codes + index * task.depth * kBytesPerK),
        scales_(task.scales + index * (task.depth / kBlock) * kScaleBytes),
        column_scales_(task.column_scales + index * kPanelRows) {}

  // Prefetches the span at k. A k past the panel's end reaches into the next panel.
  void prefetch_span(uint64_t k) const {
    const void* span = opaque(reinterpret_cast<void*>(uintptr_t(codes_) + k * kBytesPerK));
    unroll<kSpan * kBytesPerK / kLineBytes>([&](int line) { prefetch(span, line * kLineBytes); });
    prefetch_scales(k);
  }

  void prefetch_scales(uint64_t k) const { prefetch(scales_, k / kBlock * kScaleBytes); }

  const uint8_t* codes() const { return codes_; }

  // Each row's multiplier from the decoded numbers of the span at k to the weights' values.
  F32 scale(uint64_t k) const {
    const uint8_t* scales = scales_ + k / kBlock * kScaleBytes;
    if constexpr (kScale == Scale::kFloat32) {
      return load<float>(scales) * kUnit;
    } else if constexpr (kScale == Scale::kE8M0) {
      const I32 bits = view<int32_t>(widen_bytes(scales) << 23);
      return view<float>(max(bits, splat(int32_t(as_bits(0x1p-127f))))) * kUnit;
    } else {
      uint16_t halves[kLanes];  // each E4M3 scale divided by 256, as float16 bits
      for (int i = 0; i < kLanes; ++i) halves[i] = uint16_t(int8_t(scales[i]) * 128) & 0xBF80;
      return load_floats<Dtype::kFloat16>(halves, 0) *
             (load<float>(column_scales_) * (kUnit * 256));
    }
  }

  // Calls use(quad, bytes) for each quad of the span at k. A byte is an integer plus kOffset.
  template <class Use>
  void integers(uint64_t k, Use use) const {
    quads(k, [&](auto quad, U8 codes) { use(quad, to_integers(codes)); });
  }

  // Calls use(j, weights) with column k + j of the panel, for each j of the span, in order.
  template <class Use>
  void floats(uint64_t k, Use use) const {
    const F32 factor = scale(k);
    if constexpr (kOffset != 0) {
      const F32 shift = factor * float(-kOffset);  // exact, since kOffset is a power of two
      integers(k, [&](auto quad, U8 bytes) {
        unroll<4>([&](auto j) {
          const F32 number = convert<float>(lane_byte<j()>(bytes));
          // Without FMA the offset is removed first, or a float32 scale would add a rounding.
          use(4 * quad + j, kFusedMultiplyAdd ? multiply_add(number, factor, shift)
                                              : (number - float(kOffset)) * factor);
        });
      });
    } else {
      // The values go through L1, because converting float16 from memory is twice as fast.
      alignas(64) uint16_t halves[2][kSpan / 2][kLanes];  // even k, then odd k
      quads(k, [&](auto quad, U8 codes) {
        const U16 pairs = view<uint16_t>(kElement.bits == 6 ? codes & 0x9F : codes);
        store(halves[0] + 2 * quad, to_float16(pairs << 8));
        store(halves[1] + 2 * quad, to_float16(pairs & 0xFF00));
      });
      compiler_barrier(halves);
      unroll<kSpan>(
          [&](int j) { use(j, load_floats<Dtype::kFloat16>(halves[j % 2][j / 2], 0) * factor); });
    }
  }

 private:
  // The element value that a decoded 1 stands for. Float16's smallest normal exponent is -14.
  static constexpr float kUnit = power_of_two(
      kOffset != 0 ? kElement.min_exponent - kElement.mantissa_bits : kElement.min_exponent + 14);

  template <int kBits>
  static U8 shift_right(U8 v) {  // Bits enter from the next byte, so callers must mask the result.
    return view<uint8_t>(view<uint16_t>(v) >> kBits);
  }

  // Calls use(quad, codes) for each quad of the span. Bits 5-6 of a 6-bit code are not cleared.
  template <class Use>
  void quads(uint64_t k, Use use) const {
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
    } else if constexpr (kElement == kE2M1) {  // MXFP4 and NVFP4 take one table lookup.
      const auto entry = [](int i) {
        return kOffset + magnitude_in_steps(i & 7) * (i < 8 ? 1 : -1);
      };
      return lookup(byte_table(entry), codes);
    } else {
      // E2M3's first 16 magnitudes equal their codes. The lookup gives zero for those codes.
      const U8 code = (codes & 31) | kOffset;
      const auto upper = [](int i) { return kOffset + magnitude_in_steps(16 + i); };
      const U8 positive = max(code, lookup(byte_table(upper), code - (kOffset + 16)));
      const U8 negative = splat(uint8_t(2 * kOffset)) - positive;
      return where_less(view<int8_t>(codes), Vec<int8_t>{}, negative, positive);
    }
  }

  // Converts codes in the high bytes to float16 bits. E5M2 and E3M2 are already in place. E4M3 is
  // shifted right by one, and the copy of its sign that this leaves in bit 14 is cleared.
  static U16 to_float16(U16 high_bytes) {
    if constexpr (kElement == kE5M2 || kElement == kE3M2) return high_bytes;
    return view<uint16_t>(view<int16_t>(high_bytes) >> 1) & 0xBF80;
  }

  const uint8_t* codes_;
  const uint8_t* scales_;
  const float* column_scales_;
};

// The 16 accumulators of one panel and one activation row, in a task of `rows` rows.
inline float* sums_of(const GemmTask& task, int panel, int row, int rows) {
  return task.sums + (panel * rows + row) * kLanes;
}

inline void clear_sums(const GemmTask& task, int rows) {
  std::memset(task.sums, 0, size_t(task.panels * rows) * sizeof(F32));
}

inline void add_to(float* sums, F32 v) { store(sums, load<float>(sums) + v); }

// With few rows, as in decode, a GEMM is bound by memory and uses each weight as it is loaded. A
// core reads several addresses at once faster than one, so the task's panels are split into
// kStreams memory streams, which advance in turn by one span.
inline constexpr int kStreamAheadBytes = 4096 / kStreams;

// Calls span(panel, k, stream, sums) for each span, and end_chunk(stream, sums) after each chunk.
template <int kFormat, class Span, class EndChunk>
inline void for_each_stream(const GemmTask& task, int rows, Span span, EndChunk end_chunk) {
  using Weights = Panel<kFormat>;
  constexpr int kSpan = Weights::kSpan;
  constexpr int kAhead = round_up(kStreamAheadBytes / Weights::kBytesPerK, kSpan);
  const uint64_t depth = uint64_t(task.depth);
  const int run = (task.panels + kStreams - 1) / kStreams;

  clear_sums(task, rows);
  for (int first = 0; first < run; ++first) {
    Weights panels[kStreams];
    float* sums[kStreams];
    int streams = 0;
    for (int index = first; index < task.panels; index += run, ++streams) {
      panels[streams] = Weights(task, index);
      sums[streams] = sums_of(task, index, 0, rows);
    }
    for (uint64_t k = 0; k < depth;) {
      for (const uint64_t end = lesser(k + kChunk, depth); k < end; k += kSpan) {
#pragma GCC unroll 1
        for (int stream = 0; stream < streams; ++stream) {
          const Weights panel = panels[stream];
          panel.prefetch_span(k + kAhead);
          compiler_barrier();
          span(panel, k, stream, sums[stream]);
        }
      }
      for (int stream = 0; stream < streams; ++stream) end_chunk(stream, sums[stream]);
    }
  }
}

// Prefetches a range of bytes gradually. A burst of prefetches would fill the processor's miss
// buffers and stall it.
struct Prefetcher {
  const uint8_t* base;
  uint64_t offset, step;

  void next() {
    prefetch(base, offset);
    offset += step;
  }
};

// With many rows, as in prefill, decode(panel, k) expands each span of a chunk into L1 once. Then
// mainloop(index of x's chunk, count, sums, prefetcher, rows) runs for each tile of rows. It must
// call prefetcher.next() kPrefetches times per full chunk.
template <int kFormat, int kTileRows, int kPrefetches, class Decode, class Mainloop>
MICROSCALE_KERNEL void for_each_tile(const GemmTask& task, Decode decode, Mainloop mainloop) {
  // Tiles have near-equal heights, because a tile of one row has too little work to hide latency.
  const int tiles = (task.rows + kTileRows - 1) / kTileRows;
  const int min_rows = task.rows / tiles, taller_tiles = task.rows % tiles;
  const auto step = uint64_t(ceil_div(kChunk * Panel<kFormat>::kBytesPerK, tiles * kPrefetches));

  clear_sums(task, task.rows);
  for (uint64_t k = 0; k < uint64_t(task.depth); k += kChunk) {
    const uint64_t end = lesser(k + kChunk, uint64_t(task.depth));
    for (int index = 0; index < task.panels; ++index) {
      const bool wraps = index + 1 == task.panels;
      const Panel<kFormat> panel(task, index), next(task, wraps ? 0 : index + 1);
      Prefetcher prefetcher{next.codes(), (k + wraps * kChunk) * next.kBytesPerK, step};
      for (uint64_t at = k; at < end; at += panel.kSpan) {
        next.prefetch_scales(at + wraps * kChunk);
        decode(panel, at);
      }
      for (int tile = 0, row = 0; tile < tiles; ++tile) {
        const int rows = min_rows + (tile < taller_tiles);
        with_constant<kTileRows>(rows, [&](auto height) {
          mainloop(int64_t(k / kChunk) * task.rows + row, int(end - k),
                   sums_of(task, index, row, task.rows), prefetcher, height);
        });
        row += rows;
        prefetcher.offset += kPrefetches * step;
      }
    }
  }
}

}  // namespace microscale::MICROSCALE_ISA
