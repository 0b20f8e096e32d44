// Checked views of the buffers that Python hands over. Past these, sizes can be trusted.
#pragma once

#include <initializer_list>
#include <stdexcept>

#include "core/api.h"
#include "core/kernels.h"

namespace microscale {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// The product of some dimensions; throws if one is negative or the product is absurd.
int64_t checked_size(std::initializer_list<int64_t> dimensions);

void check_buffer(const Buffer& buffer, Dtype dtype, int64_t size, const char* name);
// For float32, bfloat16 or float16.
void check_floats(const Buffer& buffer, int64_t size, const char* name);

// A copy, so that another Python thread cannot change the values after they are checked.
std::vector<int64_t> copy_indices(const Buffer& buffer, int64_t size, const char* name);

inline void* element_at(const Buffer& buffer, int64_t index) {
  return static_cast<char*>(buffer.data) + index * size_of(buffer.dtype);
}

const Format* find_format(const std::string& name);
Gate find_gate(const GateArgument& argument);

enum class Layout {
  kPublic,     // as QuantizedTensor's codes and scales
  kRowScales,  // the same, but every row has scales of its own
  kPanels,     // see core/kernels.h
};

// A stack of quantized matrices. Rows are counted through the whole stack.
struct Tensor {
  Tensor(const TensorArgument& argument, Layout layout);

  int64_t total_rows() const { return matrices * rows; }

  uint8_t* row_codes(int64_t row) const { return codes + row * code_bytes; }

  uint8_t* row_scales(int64_t row) const {
    const int64_t scale_row = row / rows * ceil_div(rows, shared_rows) + row % rows / shared_rows;
    return scales + scale_row * scale_bytes;
  }

  // Panels, too, are counted through the whole stack.
  uint8_t* panel_codes(int64_t panel) const { return codes + panel * kPanelRows * code_bytes; }
  uint8_t* panel_scales(int64_t panel) const { return scales + panel * kPanelRows * scale_bytes; }

  float global_scale(int64_t row) const {
    return global_scales ? global_scales[global_per_row ? row : row / rows] : 1.0f;
  }

  const Format* format;
  int64_t matrices, rows, columns;
  int64_t depth;                    // columns, padded to whole blocks
  int64_t panels;                   // of one matrix
  int64_t code_bytes, scale_bytes;  // of one row
  int shared_rows;                  // how many rows share a row of scales
  uint8_t* codes;
  uint8_t* scales;
  float* global_scales = nullptr;
  bool global_per_row = false;
};

}  // namespace microscale
