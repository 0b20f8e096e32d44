// The engine under every product: stages bands of rows, then shares out their panels as tasks.
#pragma once

#include <span>

#include "core/runtime.h"
#include "core/staging.h"

namespace microscale {

// Consecutive rows that are multiplied by one matrix of the stack.
struct Band {
  int64_t matrix;
  int64_t first_row;
  int rows;
};

// Appends a group of rows, cut into bands whose chunks fit L2 beside their sums.
void add_bands(std::vector<Band>& bands, int64_t matrix, int64_t first_row, int64_t rows);

// Calls body(wave) for runs of bands that together need a bounded amount of scratch memory.
void for_each_wave(std::span<const Band> bands, int64_t bytes_per_row,
                   FunctionRef<void(std::span<const Band>)> body);

class Product {
 public:
  // `source` and `rounding` are as for the Stager. `bias` is None or has a value for each row of
  // the weights.
  Product(const Tensor& weights, bool ordinary, const Buffer& bias, const Format* source,
          const Format* rounding, int threads);

  int64_t staged_bytes_per_row() const { return stager_.band_bytes(2) / 2; }

  // row(index, floats) gives an activation row, and may build it in `floats`. The result for row r
  // goes to row r - first_out_row of `out`.
  void run(std::span<const Band> bands, FunctionRef<Row(int64_t, float*)> row, const Buffer& out,
           int64_t first_out_row = 0) const;

 private:
  struct Piece {
    const Band& band;
    const Staged& staged;
    int64_t first_column;
    int64_t first_weight_row;  // the same place, counted through the stack
    int columns;
  };

  float global_power(const Piece& piece, int column) const;
  void multiply(const Piece& piece, float* sums) const;
  void multiply_plainly(const Piece& piece, float* sums, const Workspace& row) const;
  void write_out(const Piece& piece, const float* sums, const Buffer& out,
                 int64_t first_out_row) const;

  const Kernels& table_;
  const Tensor& weights_;
  const ProductKernels* const kernels_;  // null unless the weights are ordinary
  const Buffer bias_;
  const Stager stager_;
  const int threads_;
};

}  // namespace microscale
