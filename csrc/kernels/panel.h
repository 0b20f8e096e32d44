// Code that the GEMM kernels share: Panel, which decodes a group of 16 rows of prepared weights
// (core/kernels.h gives the layout), and the loops over panels for few and many activation rows.
//
// Panel does not handle NaNs or extreme scales. Packing detects those and selects a slow path.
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
  // Main loops advance along K by spans: kSpan columns that share a weight and an activation scale.
  static constexpr int kSpan = kBlock < kIntegerBlock ? kBlock : kIntegerBlock;
  static constexpr int kOffset = integer_offset(kElement);
  static constexpr int kBytesPerK = kPanelRows * kElement.bits / 8;

  Panel() = default;
  Panel(const GemmTask& task, int index)
      : codes_(task.codes + index * task.depth * kBytesPerK),
        scales_(task.scales + index * (task.depth / kBlock) * kScaleBytes),
        column_scales_(task.column_scales + index * kPanelRows) {}

  // Prefetches the kSpan columns from k. A k past this panel's end prefetches from the next panel.
  void prefetch_span(Hint hint, uint64_t k) const {
    const void* span = opaque(reinterpret_cast<void*>(uintptr_t(codes_) + k * kBytesPerK));
    prefetch<kSpan * kBytesPerK / kLineBytes>(hint, span, 0);
    prefetch_scales(hint, k);
  }

  void prefetch_scales(Hint hint, uint64_t k) const {
    prefetch(hint, scales_, k / kBlock * kScaleBytes);
  }

  const uint8_t* scales(uint64_t k) const { return scales_ + k / kBlock * kScaleBytes; }
  const uint8_t* codes() const { return codes_; }

  // Returns, for each of the 16 rows, the factor that turns its decoded numbers at k into weights.
  F32 scale(uint64_t k) const {
    const uint8_t* scales = this->scales(k);
    if constexpr (kScale == Scale::kFloat32) {
      return load<float>(scales) * kUnit;
    } else if constexpr (kScale == Scale::kE8M0) {
      return load_e8m0(scales) * kUnit;
    } else {
      uint16_t halves[kLanes];  // each E4M3 scale divided by 256, as float16 bits
      for (int i = 0; i < kLanes; ++i) halves[i] = uint16_t(int8_t(scales[i]) * 128) & 0xBF80;
      return load_floats<Dtype::kFloat16>(halves, 0) *
             (load<float>(column_scales_) * (kUnit * 256));
    }
  }

  // Calls use(quad, bytes) for every four of the kSpan columns from k. Bytes include kOffset.
  template <class Use>
  void integers(uint64_t k, Use use) const {
    quads(k, [&](auto quad, U8 codes) { use(quad, to_integers(codes)); });
  }

  // Calls use(j, weights) with the 16 dequantized weights of column k + j, for each j < kSpan.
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
        store(halves[1] + 2 * quad, to_float16(kElement == kE4M3 ? pairs : pairs & 0xFF00));
      });
      compiler_barrier(halves);
      unroll<kSpan>(
          [&](int j) { use(j, load_floats<Dtype::kFloat16>(halves[j % 2][j / 2], 0) * factor); });
    }
  }

 private:
  // Element value = decoded number * kUnit. The 14 is from float16's least normal exponent, -14.
  static constexpr float kUnit = power_of_two(
      kOffset != 0 ? kElement.min_exponent - kElement.mantissa_bits : kElement.min_exponent + 14);

  template <int kBits>
  static U8 shift_right(U8 v) {  // Bits enter from the next byte, so callers must mask the result.
    return view<uint8_t>(view<uint16_t>(v) >> kBits);
  }

  // Calls use(quad, codes) for every four columns from k. A 6-bit code's spare bits stay.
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
      } else if constexpr (kElement == kE2M3) {
        unroll<3>([&](auto i) { use(4 * step + i, line(i)); });
        use(4 * step + 3, shift_right<4>(line(0)) ^ shift_right<2>(line(1)) ^
                              view<uint8_t>(view<uint16_t>(line(2)) << 2));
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

  // Converts a float element's magnitude code to a multiple of its smallest positive value.
  static constexpr int magnitude_in_steps(int code) {
    const int exponent = code >> kElement.mantissa_bits, one = 1 << kElement.mantissa_bits;
    return exponent == 0 ? code : (one + code % one) << (exponent - 1);
  }

  static U8 to_integers(U8 codes) {
    if constexpr (kElement.is_integer) {
      return codes ^ kOffset;                  // kOffset is the sign bit.
    } else if constexpr (kElement == kE2M1) {  // MXFP4 and NVFP4 take one table lookup.
      const auto entry = [](int i) {
        return kOffset + magnitude_in_steps(i & 7) * (i < 8 ? 1 : -1);
      };
      return lookup(byte_table(entry), codes);
    } else {
#ifdef MICROSCALE_HAS_WIDE_LOOKUP
      const auto entry = [](int i) {
        return kOffset + magnitude_in_steps(i & 31) * (i < 32 ? 1 : -1);
      };
      return {wide_lookup(tabulate<uint8_t>(entry).part[0],
                          gather_bits<0, 1, 2, 3, 6, 7>(codes.part[0]))};
#else
      // E2M3's first 16 magnitudes equal their codes. The others lie between those and 64, which is
      // the bit that marks them, so the lesser of a code and the table's entry is right for both.
      const U8 code = codes & 0x4F;
      const U8 upper = lookup(byte_table([](int i) { return magnitude_in_steps(16 + i); }),
                              kLookupWraps ? code : code & 15);
      return with_sign(min(code, upper), codes) + kOffset;
#endif
    }
  }

  // Converts codes in the high bytes to float16 bits. E5M2 and E3M2 are already in place. E4M3 is
  // shifted right by one, and the copy of its sign that this leaves in bit 14 is cleared, as is
  // whatever the low byte held.
  static U16 to_float16(U16 high_bytes) {
    if constexpr (kElement == kE5M2 || kElement == kE3M2) return high_bytes;
    return view<uint16_t>(view<int16_t>(high_bytes) >> 1) & 0xBF80;
  }

  const uint8_t* codes_;
  const uint8_t* scales_;
  const float* column_scales_;
};

// Returns the 16 accumulators of one panel and one activation row, in a task of `rows` rows.
inline float* sums_of(const GemmTask& task, int panel, int row, int rows) {
  return task.sums + (panel * rows + row) * kLanes;
}

inline void clear_sums(const GemmTask& task, int rows) {
  std::memset(task.sums, 0, size_t(task.panels * rows) * sizeof(F32));
}

inline void add_to(float* sums, F32 v) { store(sums, load<float>(sums) + v); }

// With few activation rows, as in decode, a GEMM is bound by memory and uses each weight as it is
// loaded. A core reads faster from several places at once, so the task's panels are split into
// sequential streams that are read in turn.
//
// The GEMM loop for few rows. Calls span(panel, k, stream, sums) for every kSpan columns of each
// panel, and end_chunk(stream, sums) after every kChunk columns.
template <int kFormat, class Span, class EndChunk>
inline void for_each_stream(const GemmTask& task, int rows, Span span, EndChunk end_chunk) {
  using Weights = Panel<kFormat>;
  constexpr int kSpan = Weights::kSpan;
  const Streaming plan = streaming;
  const auto ahead = uint64_t(round_up(plan.ahead_bytes / Weights::kBytesPerK, kSpan));
  const uint64_t depth = uint64_t(task.depth);
  const int run = (task.panels + plan.streams - 1) / plan.streams;

  clear_sums(task, rows);
  for (int first = 0; first < run; ++first) {
    Weights panels[kMaxStreams];
    float* sums[kMaxStreams];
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
          panel.prefetch_span(plan.hint, k + ahead);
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
  Hint hint;

  void next() {
    prefetch(hint, base, offset);
    offset += step;
  }
};

// The GEMM loop for many rows, as in prefill. decode(panel, k) expands kChunk columns of weights
// into L1, kSpan per call. Then mainloop(index of x's chunk, count, sums, prefetcher, rows) runs
// for each tile of rows. It must call prefetcher.next() kPrefetches times per full chunk.
template <int kFormat, int kMaxRows, int kPrefetches, class Decode, class Mainloop>
MICROSCALE_KERNEL void for_each_tile(const GemmTask& task, Decode decode, Mainloop mainloop) {
  // Tiles have near-equal heights, because a tile of one row has too little work to hide latency.
  const int tiles = (task.rows + kMaxRows - 1) / kMaxRows;
  const int min_rows = task.rows / tiles, taller_tiles = task.rows % tiles;
  const auto step = uint64_t(ceil_div(kChunk * Panel<kFormat>::kBytesPerK, tiles * kPrefetches));
  const Hint hint = streaming.hint;

  clear_sums(task, task.rows);
  for (uint64_t k = 0; k < uint64_t(task.depth); k += kChunk) {
    const uint64_t end = lesser(k + kChunk, uint64_t(task.depth));
    for (int index = 0; index < task.panels; ++index) {
      const bool wraps = index + 1 == task.panels;
      const Panel<kFormat> panel(task, index), next(task, wraps ? 0 : index + 1);
      Prefetcher prefetcher{next.codes(), (k + wraps * kChunk) * next.kBytesPerK, step, hint};
      for (uint64_t at = k; at < end; at += panel.kSpan) {
        next.prefetch_scales(hint, at + wraps * kChunk);
        decode(panel, at);
      }
      for (int tile = 0, row = 0; tile < tiles; ++tile) {
        const int rows = min_rows + (tile < taller_tiles);
        with_constant<kMaxRows>(rows, [&](auto height) {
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
