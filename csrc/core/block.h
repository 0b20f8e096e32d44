// What the blocks of a decoder's layer share: each norms the residual stream, and adds to it.
#pragma once

#include "core/product.h"

namespace microscale {

// Below this many values, one thread is done before the pool has started.
inline int threads_for(int64_t values, int threads) { return values > (1 << 14) ? threads : 1; }

class Block {
 public:
  Block(const StreamArgument& stream, const NormArgument& norm, int64_t requested_threads);

  // Gives each row of the stream, normed, to each(row, values), which may be called in parallel.
  // Returns them all as the input of products.
  TensorArgument normed(FunctionRef<void(int64_t, const float*)> each) const;
  TensorArgument normed() const {
    return normed([](int64_t, const float*) {});
  }

  // Rows [rows, columns] of float32 as the input of a product. They are rounded to the model's
  // dtype, as its own layers would, unless the product is going to round them anyway.
  TensorArgument input(float* values, int64_t columns) const;

  // Writes x times each matrix to `out`, one whole result after another.
  void project(const TensorArgument& x, std::span<const MatrixArgument* const> matrices,
               float* out) const;
  // Adds x * matrix to the stream.
  void add_projection(const TensorArgument& x, const MatrixArgument& matrix) const;
  // Adds [rows, width] to the stream.
  void add(const float* values) const;

  const Kernels& table;
  const int64_t rows, width;
  const std::string& activation_format;
  const int threads;

 private:
  float* const stream_;
  const float gain_;
  const Buffer norm_;
  const float epsilon_;
};

inline int64_t rows_of(const MatrixArgument& matrix) {
  return std::get<1>(std::get<1>(std::get<0>(matrix)));
}

}  // namespace microscale
