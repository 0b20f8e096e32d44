// The variant for AVX-512's bfloat16 dot products, which double the rate of FMA on Zen 4 and later.
#pragma once

#include "isa/bf16.h"

namespace microscale::MICROSCALE_ISA {

// A second term would use up the gain, and integer dot products are twice as fast again.
inline constexpr Bf16Policy kBf16Policy = {.float_rows = 3, .integer_rows = 0, .terms = 1};

// The sums of up to 2 * kTileRows activation rows with two panels.
class Accumulators {
 public:
  // Takes up each panel's sums so far, [row][16], which count as zero if `is_first`.
  void start(float* const (&sums)[2], int rows, bool is_first) {
    for (int panel = 0; panel < 2; ++panel) {
      sums_[panel] = sums[panel];
      if (is_first) std::memset(sums[panel], 0, size_t(rows) * sizeof(Reg<float>));
    }
  }

  // Adds one span. `weights` has a tile for each panel, and `x` one for each term. The tiles for
  // the rows past kTileRows are at x + next_rows.
  void add(const Bf16Tile* weights, const Bf16Tile* x, int64_t next_rows, int rows, int) {
    for (int row = 0; row < rows; row += 8) {
      const uint16_t (*lines)[32] = x[row / kTileRows * next_rows].value + row % kTileRows;
      rows - row > 4 ? add_rows<8>(weights, lines, row) : add_rows<4>(weights, lines, row);
    }
  }

  // Leaves the sums in memory. Rows up to the end of the last tile may be overwritten.
  void finish(float* const (&)[2], int) {}

 private:
  template <int kRows>
  void add_rows(const Bf16Tile* weights, const uint16_t (*x)[32], int first) {
    __m512 dots[kRows][2] = {};
#pragma GCC unroll 2
    for (int pair = 0; pair < 16; ++pair) {
      const __m512bh w[] = {read<__m512bh>(weights[0].value[pair]),
                            read<__m512bh>(weights[1].value[pair])};
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const auto two = __m512bh(broadcast_bytes(x[r] + 2 * pair));
        dots[r][0] = _mm512_dpbf16_ps(dots[r][0], w[0], two);
        dots[r][1] = _mm512_dpbf16_ps(dots[r][1], w[1], two);
      }
    }
    // Where a panel is paired with itself, the two sums are one, so both are read first.
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      float* const to[] = {sums_[0] + (first + r) * 16, sums_[1] + (first + r) * 16};
      const __m512 totals[] = {read<__m512>(to[0]) + dots[r][0], read<__m512>(to[1]) + dots[r][1]};
      write(to[0], totals[0]);
      write(to[1], totals[1]);
    }
  }

  float* sums_[2] = {};
};

}  // namespace microscale::MICROSCALE_ISA
