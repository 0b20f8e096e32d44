// The contract between the drivers in core/ and the kernels in kernels/.
//
// Drivers are compiled once, for the baseline processor: they check sizes, plan and run threads.
// Kernels are compiled once per instruction set. They trust their arguments, allocate nothing
// and run on the calling thread.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "core/formats.h"
#include "core/streaming.h"

namespace microscale {

// ---- Prepared weights -------------------------------------------------------------------------
//
// A matrix is cut into panels of 16 rows, padded with zero rows. Each row takes one 32-bit lane
// of a vector, so a GEMM needs no horizontal sums. The layout is the same for every
// instruction set.
//
//   codes   [matrix][panel][step of 16 k][bits / 2 lines of 64 bytes]
//   scales  [matrix][panel][block][16 rows]
//
// A "quad" is four consecutive k of all 16 rows, one code per byte: 64 bytes. A step has four.
//   8 bits  each line holds one quad.
//   4 bits  a line holds one quad in its low nibbles and the next in its high ones.
//   E3M2    a code is its sign in bit 7 and its magnitude in bits 0-4. Three lines hold three
//           quads, and their bits 5-6 hold the fourth's code, two bits each, lowest first.
//   E2M3    a code is its sign in bit 7, and its magnitude in bits 0-3 and 6. Three lines a, b and
//           c hold three quads. Their bits 4-5 are chosen so that the fourth quad is
//           a >> 4 ^ b >> 2 ^ c << 2, with shifts of 16-bit words, which needs no masks.
//
// Within a quad, elements that decode to integers sit at byte 4 * row + k, as the dot
// instructions require. The others decode as float16 and sit at 32 * (k / 2) + 2 * row + k % 2.
inline constexpr int kPanelRows = 16;
inline constexpr int kLineBytes = 64;
inline constexpr int kStep = 16;

// Returns the power of two added to make an element unsigned, once it is decoded to an integer
// multiple of its smallest step: 16 for E2M1. Returns 0 if those integers do not fit a byte.
static constexpr int integer_offset(const Element& element) {
  const int width = element.emax - element.min_exponent + element.mantissa_bits + 1;
  return width <= 7 ? 1 << width : 0;
}

// ---- Staged activations -----------------------------------------------------------------------
//
// Rows are zero-padded, cut into chunks along K and stored [chunk][row], so that a tile's row
// stride does not depend on K. A chunk of one panel, as float32, fills half of a 32 KiB L1 cache.
inline constexpr int kChunk = 256;
inline constexpr int kIntegerBlock = 32;

struct FloatChunk {
  float value[kChunk];
};

struct IntegerChunk {
  int8_t value[kChunk];
  int32_t start[kChunk / kStep];  // initial accumulators, which cancel the weights' integer_offset
  float scale[kChunk / kIntegerBlock];
};

// The digit GEMM splits one row of float activations exactly into base-256 digits, stored
// [chunk][digit], highest first. The first digit's `scale` is the value of a 1 in the middle digit.
// The last digit's `scale` is zero for a block that needs only two digits.
inline constexpr int kDigits = 3;

// The bfloat16 GEMM splits each activation exactly into one to three bfloat16 "terms". A tile holds
// one term for kTileRows rows and 32 columns, and tiles are stored [rows][columns][term]. The four
// columns of a quad are in the order 0, 2, 1, 3, which is how their weights are quickest to decode.
inline constexpr int kTileRows = 16;

struct alignas(64) Bf16Tile {
  uint16_t value[kTileRows][32];
};

// bfloat16 instructions flush subnormals to zero. None arises if weights are multiples of
// kBf16WeightUnit and activations of kBf16ActivationUnit, whose product is 2^-126. No sum overflows
// if they are under their limits. Other values take the other GEMMs.
inline constexpr float kBf16WeightUnit = 0x1p-48f, kBf16ActivationUnit = 0x1p-78f;
inline constexpr float kBf16WeightLimit = 0x1p24f, kBf16ActivationLimit = 0x1p64f;

// When a variant's bfloat16 GEMM is faster than its others. Zero stands for never.
struct Bf16Policy {
  int float_rows;    // from this many rows, in place of the float32 GEMM.
  int integer_rows;  // from this many rows, in place of the integer GEMM, whose bits it must give
  int terms;         // for activations that need at most this many terms
};

// One thread's part of a GEMM: some activation rows times consecutive panels.
struct GemmTask {
  const uint8_t* codes;
  const uint8_t* scales;
  const float* column_scales;  // NVFP4: the power-of-two part of each row's global scale
  int panels;
  int64_t depth;  // K, padded to the weights' block

  int rows;
  const FloatChunk* floats;
  const IntegerChunk* integers;
  const int64_t* leftovers;  // the first k of each block that could not be split into digits
  int64_t leftover_count;
  const Bf16Tile* tiles;
  int terms;

  float* sums;  // out: [panel][row][16]. The bfloat16 GEMM pads the rows to whole tiles.
};

// The arguments of the GEMM epilogue, which writes sums * factors + bias.
struct Epilogue {
  const float* factors;  // [columns], or null
  const float* bias;     // [columns], or null
  int columns;
  void* first;
  int64_t row_stride;  // in elements
  Dtype dtype;
};

// ---- The paged KV cache -----------------------------------------------------------------------
//
// A page holds 16 positions, for one KV head after another. Keys are stored with one position per
// vector lane, so that scores need no horizontal sums. Widths are padded with zeros to 16.
//
//   a head's page    keys [key_dim][16], then values [16][value_dim]
//   latent           keys [16][key_dim], whose first columns are also the values
//
// A quantized page pads its widths to 32, and has a byte for each element in the same order. The
// E8M0 scales follow, as [block of 32 columns][16], those of the keys first.
inline constexpr int kPage = 16, kCacheBlock = 32;

struct PageLayout {
  int64_t key_dim, value_dim;  // padded
  bool is_latent;
};

// Attention runs over one partition of a sequence at a time, which has at most this many pages.
inline constexpr int kPartitionPages = 16;

// A row's attention over some positions is a "partial": value_dim weighted sums of the values, then
// the largest score, then the sum of the weights exp(score - largest), padded to kPartialTail.
inline constexpr int kPartialTail = 16;

// The positions that a query attends to.
struct PositionRange {
  int64_t begin, end;
};

struct Partition {
  const float* queries;        // [row][key_dim], already multiplied by the softmax scale
  const PositionRange* spans;  // [row]; `begin` and `end` never decrease from row to row
  int64_t rows;
  PositionRange positions;  // `begin` is the start of pages[0].
  // One head's pages. 2 * kPartitionPages entries are read, the spare ones only to prefetch.
  const char* const* pages;
  int64_t next_partition;  // the index in `pages` of the next partition, or 0 to prefetch nothing
  PageLayout layout;
  Dtype dtype;
  // Out: one for each row. A row that sees no position gets a zero sum of weights.
  float* partials;
};

// ---- Recurrent state --------------------------------------------------------------------------

inline constexpr int kConvColumns = 512, kMaxTaps = 8;

// A causal convolution over up to kConvColumns channels of one sequence.
struct Convolution {
  const float* x;  // x, out and state [taps - 1] have rows of `stride` floats.
  float *out, *state;
  int64_t stride, tokens, columns, taps;
  const void* weight;  // [columns][taps]
  Dtype dtype;
  const float* bias;  // [kConvColumns]
};

// The delta rule passes this many tokens over each strip of the state, so both stay in L1.
inline constexpr int kDeltaTokens = 16;

// Gated DeltaNet's recurrence for one value head and up to kDeltaTokens tokens. A state's columns
// are independent, so it is stored in strips: [value_dim / 16][key_dim][16], both padded to 16.
struct DeltaRule {
  const float *q, *k, *v;
  float* out;
  int64_t key_stride, value_stride, tokens, key_dim, value_dim;
  float decay[kDeltaTokens], beta[kDeltaTokens];
  float* state;
  float* scratch;  // [kDeltaTokens][2][padded key_dim]
};

// ---- What the kernels assume of a format ------------------------------------------------------

// Whether the dequantize kernel handles `format`. Elements must have 4, 6 or 8 bits.
// The block size must be a multiple of the vector width and divide kChunk.
static constexpr bool can_decode(const Format& format) {
  const int bits = format.element.bits;
  return (bits == 4 || bits == 6 || bits == 8) && format.block % kStep == 0 &&
         kChunk % format.block == 0;
}

// Whether the quantize kernel handles `format`. It computes E8M0 scales only for blocks of 32, and
// global scales only for E2M1. The `search` rule reads at most 32 values of one row.
static constexpr bool can_encode(const Format& format) {
  if (format.scale == Scale::kFloat32) return can_decode(format);
  return can_decode(format) && format.block_rows == 1 &&
         (format.scale == Scale::kE8M0 ? format.block == 32
                                       : format.block <= 32 && format.element == kE2M1);
}

// Whether the GEMM kernels handle `format`. Panel must have a decoder for the element. Staged
// activations have one scale per 32 values, so only E4M3-scaled blocks may be shorter. E2M3 needs
// E8M0 scales, because packing does not check that a float32 scale times its step is exact.
static constexpr bool can_gemm(const Format& format) {
  const Element& element = format.element;
  return (element == kE2M1 || element == kE3M2 || element == kE4M3 || element == kE5M2 ||
          element == kInt8 || element == kInt4 ||
          (element == kE2M3 && format.scale == Scale::kE8M0)) &&
         (format.block % kIntegerBlock == 0 || format.scale == Scale::kE4M3);
}

static constexpr bool can_integer_gemm(const Format& format) {
  return can_gemm(format) && integer_offset(format.element) != 0;
}

// An element times a power of two has at most 8 significant bits, and NVFP4's times its scale 6.
static constexpr bool can_bf16_gemm(const Format& format) {
  return can_gemm(format) && format.scale != Scale::kFloat32;
}

static constexpr bool has_kernels(const Format& format) {
  return can_encode(format) && can_gemm(format);
}

// kFormats lists the formats that have kernels. The core refuses the name of any other format.
inline constexpr int kFormatCount = int(std::ranges::count_if(kFormatRecords, has_kernels));
struct FormatList {
  Format formats[kFormatCount];
};
inline constexpr FormatList kFormatList = [] {
  FormatList list{};
  std::ranges::copy_if(kFormatRecords, list.formats, has_kernels);
  return list;
}();
inline constexpr auto& kFormats = kFormatList.formats;

std::vector<std::string> supported_formats();  // the names in kFormats

// ---- The table --------------------------------------------------------------------------------

// Whole blocks of one row, or of up to block_rows rows that share their scales.
struct Blocks {
  const Format* format;
  int64_t count;
  int rows;
  int64_t row_stride;  // in elements
  float global_scale;
};

// A GEMM with unquantized weights: out[t][r] is the dot product of x[t] and matrix[r].
struct DenseGemm {
  const float* x;
  int64_t tokens, x_stride;
  const void* matrix;
  Dtype dtype;
  int64_t rows, columns;
  float* out;
  int64_t out_stride;
};

enum class Activation : uint8_t { kSilu, kGelu, kGeluTanh, kRelu2 };

// The constants of the formula in numerics/gates.py.
struct Gate {
  Activation activation;
  bool is_gated;  // If false, `up` is not read.
  bool is_plain;  // True if there are no limits and no offset.
  float alpha, gate_limit, activation_limit, up_limit, up_offset;
};

struct GemmKernels {
  void (*floats)(const GemmTask&);
  // These three are null unless can_integer_gemm holds.
  void (*integers)(const GemmTask&);
  void (*digits)(const GemmTask&);
  void (*set_starts)(IntegerChunk&);
  void (*bf16)(const GemmTask&);  // null unless can_bf16_gemm holds and the variant has one
};

struct Kernels {
  // Returns the largest magnitude in `count` blocks, skipping blocks with a NaN or an infinity.
  float (*finite_amax)(const void* x, Dtype, int64_t count, int block);
  void (*encode)(const Blocks&, Rule, const void* x, Dtype, uint8_t* codes, uint8_t* scales);
  // Dequantizes one row. If `scales` is null, the elements are left unscaled.
  void (*decode)(const Blocks&, const uint8_t* codes, const uint8_t* scales, void* out, Dtype);

  void (*to_floats)(const void* from, Dtype, int64_t count, float* to);
  void (*from_floats)(const float* from, int64_t count, void* to, Dtype);
  void (*gemm_epilogue)(const float* sums, int rows, int padded_rows, const Epilogue&);
  void (*apply_gate)(const Gate&, const float* gate, const float* up, int64_t count, float* out);

  // Splits 32 values, times `factor`, into base-256 digits, and writes them as block `block` of
  // kDigits consecutive chunks. If the split would lose a bit, writes zeros and returns false.
  bool (*split_digits)(const float* values, float factor, IntegerChunk*, int block);
  // Splits `spans` times 32 values into row `row` of consecutive tiles. Returns false if that would
  // lose a bit, or if a term is outside the bounds above.
  bool (*split_bf16)(const float* values, int64_t spans, int terms, Bf16Tile*, int row);
  Bf16Policy bf16_policy;

  // In these, `out` may be one of the inputs. A null `weight` stands for ones, and so does a null
  // `x` in sigmoid_gate.
  void (*round_floats)(const float* x, Dtype, int64_t count, float* out);
  void (*add)(const float* x, float x_factor, const float* y, float y_factor, int64_t count,
              float* out);
  void (*scale)(const float* x, float factor, const void* weight, Dtype, int64_t count, float* out);
  void (*clamp)(const float* x, float limit, bool is_soft, int64_t count, float* out);
  void (*sigmoid_gate)(const float* x, const float* logits, int64_t count, float* out);
  void (*softmax)(const float* logits, int64_t count, float* out);
  void (*rms_norm)(const float* x, const void* weight, Dtype, float offset, int64_t count,
                   float epsilon, float* out);
  // Rotates the first 2 * pairs values in place. `cos_sin` has the cosines, then the sines.
  void (*apply_rope)(const float* cos_sin, int64_t pairs, bool is_interleaved, float* x);

  void (*dense_gemm)(const DenseGemm&);
  // This one, which may be null, takes bfloat16 weights whose rows and columns are multiples of 32.
  // In place of `x` it reads tiles [16 tokens][32 columns], each as [pair of columns][token][2].
  void (*dense_tile_gemm)(const DenseGemm&, const Bf16Tile* tokens);
  void (*attend_partition)(const Partition&);
  // Dequantizes one head's page to float32, in the same layout, and prefetches the page `next`.
  void (*decode_page)(const PageLayout&, const Format&, const char* page, const char* next,
                      float* out);
  void (*convolve)(const Convolution&);
  void (*delta_rule)(const DeltaRule&);

  GemmKernels gemms[kFormatCount];  // indexed like kFormats, by the weights' format
};

}  // namespace microscale
