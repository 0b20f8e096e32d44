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

  Panel() = default;
  Panel(const Task& task, int index)
      : codes_(task.codes + index * task.depth * kBytesPerK),
        scales_(task.scales + index * (task.depth / kBlock) * kScaleBytes),
        column_scales_(task.column_scales + index * kPanelRows) {}

  // Asks for the span at k. Past the panel's end lies the next panel.
  void prefetch_span(uint64_t k) const {
    const void* span = opaque(reinterpret_cast<void*>(uintptr_t(codes_) + k * kBytesPerK));
    unroll<kSpan * kBytesPerK / kLineBytes>([&](int line) { prefetch(span, line * kLineBytes); });
    prefetch_scales(k);
  }

  void prefetch_scales(uint64_t k) const { prefetch(scales_, k / kBlock * kScaleBytes); }

  const uint8_t* codes() const { return codes_; }

  // For each row, what turns the span's decoded numbers into weights.
  F32 scale(uint64_t k) const {
    const uint8_t* scales = scales_ + k / kBlock * kScaleBytes;
    if constexpr (kScale == Scale::kFloat32) {
      return load<float>(scales) * kUnit;
    } else if constexpr (kScale == Scale::kE8M0) {
      const I32 bits = view<int32_t>(widen_bytes(scales) << 23);
      return view<float>(max(bits, splat(int32_t(as_bits(0x1p-127f))))) * kUnit;
    } else {
      uint16_t halves[kLanes];  // E4M3 / 256, as in to_halves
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
          // Unfused, a float32 scale would round the weight while its offset is still on.
          use(4 * quad + j, kFusedMultiplyAdd ? multiply_add(number, factor, shift)
                                              : (number - float(kOffset)) * factor);
        });
      });
    } else {
      // By way of L1, because converting from memory takes half the time that a register does.
      alignas(64) uint16_t halves[2][kSpan / 2][kLanes];  // even k, then odd k
      quads(k, [&](auto quad, U8 codes) {
        const U16 pairs = view<uint16_t>(kElement.bits == 6 ? codes & 0x9F : codes);
        store(halves[0] + 2 * quad, to_halves(pairs << 8));
        store(halves[1] + 2 * quad, to_halves(pairs & 0xFF00));
      });
      forget_memory(halves);
      unroll<kSpan>(
          [&](int j) { use(j, load_floats<Dtype::kFloat16>(halves[j % 2][j / 2], 0) * factor); });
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
    } else if constexpr (kElement.bits == 4) {
      const auto entry = [](int i) {
        return kOffset + magnitude_in_steps(i & 7) * (i < 8 ? 1 : -1);
      };
      return lookup(byte_table(entry), codes);
    } else {
      // E2M3's first 16 magnitudes equal their codes, and there the lookup gives zero.
      const U8 code = (codes & 31) | kOffset;
      const auto upper = [](int i) { return kOffset + magnitude_in_steps(16 + i); };
      const U8 positive = max(code, lookup(byte_table(upper), code - (kOffset + 16)));
      const U8 negative = splat(uint8_t(2 * kOffset)) - positive;
      return where_less(view<int8_t>(codes), Vec<int8_t>{}, negative, positive);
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
  const float* column_scales_;
};

}  // namespace microscale::MICROSCALE_ISA
