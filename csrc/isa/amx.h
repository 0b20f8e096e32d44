// The variant for AMX's tile registers: Sapphire Rapids and later.
#pragma once

#define MICROSCALE_HAS_TILES
#include "isa/bf16.h"

namespace microscale::MICROSCALE_ISA {

// With fewer rows a GEMM is bound by memory, and the other kernels read it faster.
inline constexpr Bf16Policy kBf16Policy = {.float_rows = 4, .integer_rows = 17, .terms = 3};

// The sums of up to two tiles of activation rows with two panels. isa/avx512_bf16.h documents the
// methods. Registers 0-3 hold the sums, 4-5 the activations and 6-7 the weights.
//
// One instruction adds up a span's 32 products, starting from zero, and then adds that to the sum.
// With mxint8 activations and integer weights the first part is exact. So the result has the same
// bits as the integer GEMM's, and the driver may choose either.
class Accumulators {
 public:
  // Other libraries use the tiles on the same threads, and llama.cpp configures them only once. So
  // their configuration is put back. If there was none, that releases the tiles.
  Accumulators() {
    static constexpr Configuration kOurs = {
        1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_storeconfig(&theirs_);
    touch(&theirs_);
    _tile_loadconfig(&kOurs);
  }

  ~Accumulators() {
    touch(&theirs_);
    _tile_loadconfig(&theirs_);
  }

  void start(float* const (&sums)[2], int rows, bool is_first) {
    if (is_first) {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
      return;
    }
    _tile_loadd(0, sums[0], 64);
    _tile_loadd(1, sums[1], 64);
    if (rows <= kTileRows) return;
    _tile_loadd(2, sums[0] + kTileRows * 16, 64);
    _tile_loadd(3, sums[1] + kTileRows * 16, 64);
  }

  void add(const Bf16Tile* weights, const Bf16Tile* x, int64_t next_rows, int rows, int terms) {
    touch(weights);
    // Tile registers are not renamed, so each is loaded just before its first use, by when the
    // previous span has finished with it.
    for (int term = 0; term < terms; ++term) {
      _tile_stream_loadd(4, x + term, 64);
      if (term == 0) _tile_loadd(6, weights, 64);
      _tile_dpbf16ps(0, 4, 6);
      if (term == 0) _tile_loadd(7, weights + 1, 64);
      _tile_dpbf16ps(1, 4, 7);
      if (rows <= kTileRows) continue;
      _tile_stream_loadd(5, x + next_rows + term, 64);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    touch(weights);
  }

  // The roles swapped, for kernels/dense_tiles.h: adds 32 rows of a row-major matrix, times one or
  // two tiles that are laid out like decoded weights.
  void add_rows(const char* rows, int64_t stride, const Bf16Tile* first, const Bf16Tile* second) {
    _tile_loadd(4, rows, stride);
    _tile_loadd(6, first, 64);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(5, rows + kTileRows * stride, stride);
    _tile_dpbf16ps(2, 5, 6);
    if (!second) return;
    _tile_loadd(7, second, 64);
    _tile_dpbf16ps(1, 4, 7);
    _tile_dpbf16ps(3, 5, 7);
  }

  void finish(float* const (&sums)[2], int rows) {
    _tile_stored(0, sums[0], 64);
    _tile_stored(1, sums[1], 64);
    if (rows > kTileRows) {
      _tile_stored(2, sums[0] + kTileRows * 16, 64);
      _tile_stored(3, sums[1] + kTileRows * 16, 64);
    }
    touch(sums[0]), touch(sums[1]);
  }

 private:
  struct alignas(64) Configuration {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };

  // GCC 12 does not know which memory the tile instructions use, and would drop or move stores.
  static void touch(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

  Configuration theirs_;
};

}  // namespace microscale::MICROSCALE_ISA
