#pragma once

#include "core/tensor.h"

namespace microscale {

// Copies one row of prepared weights out, in the public layout.
void unpack_row(const Tensor& panels, int64_t row, uint8_t* codes, uint8_t* scales);

}  // namespace microscale
