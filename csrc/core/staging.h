// Brings activations, in whatever form they come, into the chunks that the kernels read.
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

// A caller's matrix of activations.
class Activations {
 public:
  explicit Activations(const TensorArgument& argument);

  const Format* format() const { return quantized_ ? quantized_->format : nullptr; }
  Row row(int64_t index) const;

  int64_t rows, columns;

 private:
  std::optional<Tensor> quantized_;
  Buffer floats_;
};

// The format named by activation_format=, or null for "".
const Format* find_activation_format(const std::string& name);

// The staged rows of one band. A band of several rows has floats or integers, as the Stager says.
// One of a single row may have digits, and then has floats too, for the blocks left over.
struct Staged {
  FloatChunk* floats = nullptr;
  IntegerChunk* integers = nullptr;
  int64_t* leftovers = nullptr;
  int64_t leftover_count = 0;
  bool has_digits = false;
};

// Room for one row in each form, padded to whole chunks.
struct Workspace {
  float* values;
  uint8_t* codes;
  uint8_t* scales;
};

class Stager {
 public:
  // Rows arrive in `source` (null for floats), and are rounded to `rounding` if that is not null.
  // `weights` is null if only floats will do.
  Stager(const Kernels& table, const ProductKernels* weights, int64_t columns, const Format* source,
         const Format* rounding);

  // The memory that a band of `rows` takes, a multiple of 64 bytes, and its arrangement there.
  int64_t band_bytes(int64_t rows) const;
  Staged arrange(int64_t rows, uint8_t* memory) const;

  // The memory that one thread needs to stage rows, a multiple of 64 bytes, and its arrangement.
  int64_t workspace_bytes() const { return chunks_ * kChunk * 6; }
  Workspace workspace(uint8_t* memory) const {
    const int64_t width = chunks_ * kChunk;
    return {reinterpret_cast<float*>(memory), memory + 4 * width, memory + 5 * width};
  }

  // `row` may lie in the workspace's values.
  void stage(Row row, int index, int rows, Staged& band, const Workspace& workspace) const;

 private:
  bool splits(int64_t rows) const {
    return !integers_ && rows == 1 && weights_ && weights_->digits;
  }

  void load(const Row& row, const Format* format, bool bare, float* values) const;
  Row round(Row row, const Workspace& workspace) const;
  void stage_integers(const Row& row, float* values, IntegerChunk* to, int stride) const;
  void split(const Row& row, float* bare_values, Staged& band) const;

  const Kernels& table_;
  const ProductKernels* const weights_;
  const int64_t columns_, chunks_;
  const Format *const source_, *const rounding_;
  const Format* const format_;  // of the rows once they are rounded
  const bool integers_;
};

}  // namespace microscale
