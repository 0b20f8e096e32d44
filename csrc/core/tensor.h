// Checked views of the buffers that Python passes in. Code that takes a view trusts its sizes.
#pragma once

#include <initializer_list>
#include <stdexcept>

#include "core/api.h"
#include "core/kernels.h"

namespace microscale {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Multiplies the dimensions, and throws if one is negative or the result passes 2^48.
int64_t checked_size(std::initializer_list<int64_t> dimensions);

void check_buffer(const Buffer& buffer, Dtype dtype, int64_t size, const char* name);
// Like check_buffer, but accepts float32, bfloat16 or float16.
void check_floats(const Buffer& buffer, int64_t size, const char* name);

// Checks and copies int64 indices. Another Python thread cannot change the copy while it is in use.
std::vector<int64_t> copy_indices(const Buffer& buffer, int64_t size, const char* name);

inline void* element_at(const Buffer& buffer, int64_t index) {
  return static_cast<char*>(buffer.data) + index * size_of(buffer.dtype);
}

const Format* find_format(const std::string& name);
Gate find_gate(const GateFormula& formula);

enum class Layout {
  kPublic,     // The layout of QuantizedTensor's codes and scales.
  kRowScales,  // The public layout, but every row has its own scales.
  kPanels,     // Prepared weights, which core/kernels.h describes.
};

// Which kernels can take a tensor's values. panels.cpp gives the limits.
enum class Range {
  kExtreme,   // Only the slow fallback.
  kOrdinary,  // Also the integer and float32 GEMMs.
  kModerate,  // Also the bfloat16 GEMM.
};

// A stack of quantized matrices. Row and panel indices run through the whole stack.
struct Tensor {
  Tensor(const TensorArgument& argument, Layout layout);

  int64_t total_rows() const { return matrices * rows; }

  uint8_t* row_codes(int64_t row) const { return codes + row * code_bytes; }

  uint8_t* row_scales(int64_t row) const {
    const int64_t scale_row = row / rows * ceil_div(rows, shared_rows) + row % rows / shared_rows;
    return scales + scale_row * scale_bytes;
  }

  uint8_t* panel_codes(int64_t panel) const { return codes + panel * kPanelRows * code_bytes; }
  uint8_t* panel_scales(int64_t panel) const { return scales + panel * kPanelRows * scale_bytes; }

  float global_scale(int64_t row) const {
    return global_scales ? global_scales[global_per_row ? row : row / rows] : 1.0f;
  }

  const Format* format;
  int64_t matrices, rows, columns;
  int64_t depth;                    // columns, padded to whole blocks
  int64_t panels;                   // panels (groups of 16 rows) per matrix
  int64_t code_bytes, scale_bytes;  // per row
  int shared_rows;                  // how many rows share a row of scales
  uint8_t* codes;
  uint8_t* scales;
  float* global_scales = nullptr;
  bool global_per_row = false;
  Range range;  // of prepared weights
};

// Copies one row of prepared weights to `codes` and `scales`, in the public layout.
void unpack_row(const Tensor& panels, int64_t row, uint8_t* codes, uint8_t* scales);

// Returns NVFP4's global scale for values whose largest finite magnitude is `amax`.
float global_scale_for(float amax, Rule rule);

}  // namespace microscale
