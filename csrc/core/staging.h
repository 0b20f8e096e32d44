// Staging converts float or quantized activations into the chunks that the GEMM kernels read.
#pragma once

#include <optional>

#include "core/tensor.h"

namespace microscale {

// One row of activations: plain floats, or codes and scales in the public layout.
struct Row {
  const void* data;
  Dtype dtype;
  const uint8_t* scales = nullptr;
  float global_scale = 1.0f;
};

// What a GEMM's rows hold: codes in `format`, or else floats that `dtype` can represent.
struct Source {
  const Format* format;
  Dtype dtype;
};

// A checked view of a GEMM's input x, which is float or quantized.
class Activations {
 public:
  explicit Activations(const TensorArgument& argument);

  Source source() const { return {quantized_ ? quantized_->format : nullptr, floats_.dtype}; }
  Row row(int64_t index) const;

  int64_t rows, columns;

 private:
  std::optional<Tensor> quantized_;
  Buffer floats_;
};

// Returns the format that activation_format= names, or null for "".
const Format* find_activation_format(const std::string& name);

// The staged rows of one band (see gemm.h), as floats, integers or bfloat16 tiles. A single row may
// also be split into base-256 digits; its `leftovers` list the blocks that only `floats` holds
// exactly.
struct Staged {
  FloatChunk* floats = nullptr;
  IntegerChunk* integers = nullptr;
  int64_t* leftovers = nullptr;
  int64_t leftover_count = 0;
  bool has_digits = false;
  Bf16Tile* tiles = nullptr;
  bool is_refused = false;  // A row does not fit the tiles, so the band must be staged without.
};

// One thread's buffers for a row's floats, codes and scales, each padded to whole chunks.
struct Workspace {
  float* values;
  uint8_t* codes;
  uint8_t* scales;
};

class Stager {
 public:
  // Rows are quantized to `activation_format`, unless that is null.
  Stager(const Kernels& table, const Tensor& weights, Source source,
         const Format* activation_format);

  // The weights' kernels, or null if they take the slow fallback, which reads only floats.
  const GemmKernels* gemms() const { return gemms_; }

  int terms() const { return terms_; }
  bool uses_tiles(int64_t rows) const { return tile_rows_ > 0 && rows >= tile_rows_; }

  // band_bytes returns the memory for `rows` staged rows, a multiple of 64. `arrange` divides it.
  int64_t band_bytes(int64_t rows) const;
  Staged arrange(int64_t rows, uint8_t* memory, bool may_use_tiles = true) const;

  // A thread needs workspace_bytes of memory, a multiple of 64, which `workspace` divides up.
  int64_t workspace_bytes() const { return chunks_ * kChunk * 6; }
  Workspace workspace(uint8_t* memory) const {
    const int64_t width = chunks_ * kChunk;
    return {reinterpret_cast<float*>(memory), memory + 4 * width, memory + 5 * width};
  }

  // Stages `row` as row `index` of a band of `rows`. `row` may point into workspace.values.
  void stage(Row row, int index, int rows, Staged& band, const Workspace& workspace) const;

 private:
  bool uses_digits(int64_t rows) const {
    return !integers_ && rows == 1 && gemms_ && gemms_->digits;
  }

  int least_tile_rows(const Tensor& weights) const;
  int64_t row_tiles() const { return ceil_div(columns_, kIntegerBlock) * terms_; }

  void load(const Row& row, const Format* format, bool bare, float* values) const;
  Row quantize_row(Row row, const Workspace& workspace) const;
  void stage_integers(const Row& row, float* values, IntegerChunk* to, int stride) const;
  void stage_digits(const Row& row, float* bare_values, Staged& band) const;

  const Kernels& table_;
  const GemmKernels* const gemms_;
  const int64_t columns_, chunks_;
  const Format *const source_, *const quantize_to_;
  const Format* const format_;  // the rows' format after any quantization
  const bool integers_;
  const int terms_, tile_rows_;  // A band of tile_rows_ or more takes the bfloat16 GEMM.
};

}  // namespace microscale
