// The contract between the drivers in core/ and the kernels in kernels/.
//
// Drivers are compiled once, for the baseline processor: they check sizes, plan and run threads.
// Kernels are compiled once per instruction set. They trust their arguments, allocate nothing
// and run on the calling thread.
#pragma once

#include "core/formats.h"

namespace microscale {

// ---- Prepared weights -------------------------------------------------------------------------
//
// A matrix is cut into panels of 16 rows, padded with zero rows. Each row takes one 32-bit lane
// of a vector, so a product needs no horizontal sums. The layout is the same for every
// instruction set.
//
//   codes   [matrix][panel][step of 16 k][bits / 2 lines of 64 bytes]
//   scales  [matrix][panel][block][16 rows]
//
// A "quad" is four consecutive k of all 16 rows, one code to a byte: 64 bytes, four to a step.
//   8 bits  one line a quad.
//   4 bits  a line holds one quad in its low nibbles and the next in its high ones.
//   6 bits  a code is its sign in bit 7 and its magnitude in bits 0-4. Three lines hold three
//           quads, and their bits 5-6 hold the fourth's code, two bits each, lowest first.
//
// Within a quad, elements that decode to integers sit at byte 4 * row + k, as the dot
// instructions want them. The others decode as float16 and sit at 32 * (k / 2) + 2 * row + k % 2.
inline constexpr int kPanelRows = 16;
inline constexpr int kLineBytes = 64;
inline constexpr int kStep = 16;

// For an element whose values are all multiples of its smallest and fit a byte: the power of two
// that makes them unsigned when added. Zero for the other elements.
static constexpr int integer_offset(const Element& element) {
  const int width = element.emax - element.min_exponent + element.mantissa_bits + 1;
  return width <= 7 ? 1 << width : 0;
}

// ---- Staged activations -----------------------------------------------------------------------
//
// Rows are zero-padded, cut into chunks and stored [chunk][row], so that the rows of a tile lie
// at fixed distances whatever K is. A chunk of one panel, decoded to float32, is half of a 32 KiB
// L1 cache.
inline constexpr int kChunk = 256;
inline constexpr int kIntegerBlock = 32;

struct FloatChunk {
  float value[kChunk];
};

struct IntegerChunk {
  int8_t value[kChunk];
  int32_t start[kChunk / kStep];  // a dot product's first value, which cancels the weights' offset
  float scale[kChunk / kIntegerBlock];
};

// A single row of wide activations is split, exactly, into base-256 digits, stored [chunk][digit]
// with the highest first. The first digit's `scale` is the worth of a 1 in the middle digit; the
// last digit's is zero for a block that needs only the other two.
inline constexpr int kDigits = 3;

// With few rows, a kernel reads up to this many runs of its panels at once.
inline constexpr int kMostStreams = 4;

// One thread's piece of a product: some activation rows by a run of panels.
struct Task {
  const uint8_t* codes;
  const uint8_t* scales;
  const float* column_scales;  // NVFP4 only: a power of two for each weight row
  int panels;
  int64_t depth;  // K, padded to the weights' block

  int rows;
  const FloatChunk* floats;
  const IntegerChunk* integers;
  const int64_t* leftovers;  // digit kernel: the first k of each block that only `floats` has
  int64_t leftover_count;

  float* sums;  // out: [panel][row][16]
};

// Where a task's sums go.
struct Output {
  const float* factors;  // for each column, or null
  const float* bias;     // likewise
  int columns;
  void* first;
  int64_t row_stride;  // in elements
  Dtype dtype;
};

// ---- The key-value cache ----------------------------------------------------------------------
//
// A head's size is padded with zeros to whole tiles. Keys have one position to a lane, so that
// scores need no horizontal sums.
//
//   keys    [slot][head][tile of 16 positions][dimension][16]
//   values  [slot][head][position][dimension]
inline constexpr int kCacheTile = 16;
// The most queries that a kernel takes through the cache at once.
inline constexpr int kAttentionRows = 6;

// The positions that a query sees.
struct Span {
  int64_t begin, end;
};

struct Attention {
  const float* queries;  // [row][size], scaled already
  const Span* spans;     // for each row; neither end ever moves back
  int64_t rows;
  const void *keys, *values;  // of one slot's one head
  Dtype dtype;
  int64_t size;
  float* scores;  // room for kAttentionRows times the last end, rounded up to a tile
  float* out;     // [row][size]
};

// ---- The table --------------------------------------------------------------------------------

// Whole blocks of one row, or of up to block_rows rows that share their scales.
struct Blocks {
  const Format* format;
  int64_t count;
  int rows;
  int64_t row_stride;  // in elements
  float global_scale;
};

// A product with a matrix that is not packed: out[t][r] = x[t] * matrix[r].
struct Dots {
  const float* x;
  int64_t tokens;
  const void* matrix;
  Dtype dtype;
  int64_t rows, columns;
  float* out;
  int64_t out_stride;
};

enum class Activation : uint8_t { kSilu, kGelu, kClampedSwiglu };

struct Gate {
  Activation activation;
  float alpha, limit;  // clamped SwiGLU only
};

struct ProductKernels {
  void (*floats)(const Task&);
  // The rest are null unless the weights decode to integers; `digits` is for those under 8 bits.
  void (*integers)(const Task&);
  void (*digits)(const Task&);
  void (*set_starts)(IntegerChunk&);
};

struct Kernels {
  // The largest magnitude in `count` blocks, leaving out those with a NaN or an infinity.
  float (*finite_amax)(const void* x, Dtype, int64_t count, int block);
  void (*encode)(const Blocks&, Rule, const void* x, Dtype, uint8_t* codes, uint8_t* scales);
  // One row. With null `scales`, gives the bare elements.
  void (*decode)(const Blocks&, const uint8_t* codes, const uint8_t* scales, void* out, Dtype);

  void (*to_floats)(const void* from, Dtype, int64_t count, float* to);
  void (*from_floats)(const float* from, int64_t count, void* to, Dtype);
  void (*write_sums)(const float* sums, int rows, const Output&);
  void (*apply_gate)(const Gate&, const float* gate, const float* up, int64_t count, float* out);
  void (*add_scaled)(const float* from, float factor, int64_t count, float* to);

  // Writes 32 values, times `factor`, as block `block` of kDigits consecutive chunks. If that
  // would lose a bit, writes zeros and returns false.
  bool (*split_digits)(const float* values, float factor, IntegerChunk*, int block);

  void (*rms_norm)(const float* x, const void* weight, Dtype, int64_t count, float epsilon,
                   float* out);
  // Turns each pair (x[i], x[i + half]).
  void (*rotate)(const float* cosines, const float* sines, int64_t half, float* x);
  void (*dot_rows)(const Dots&);
  void (*attend)(const Attention&);

  ProductKernels products[kFormatCount];  // by the weights' format
};

}  // namespace microscale
