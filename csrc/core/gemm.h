// The GEMM driver behind linear, grouped_linear, masked_linear and moe. It converts activations to
// the kernels' layout (staging.h), and then splits the output into tiles for the threads.
#pragma once

#include <span>

#include "core/runtime.h"
#include "core/staging.h"

namespace microscale {

// A band is a run of activation rows that are multiplied by the same weight matrix.
struct Band {
  int64_t matrix;
  int64_t first_row;
  int rows;
};

// Splits one group's rows into bands that fit L2 with their accumulators, and appends the bands.
void add_bands(std::vector<Band>& bands, int64_t matrix, int64_t first_row, int64_t rows);

// Calls body(wave) for each wave: a run of bands whose scratch memory fits a fixed budget.
void for_each_wave(std::span<const Band> bands, int64_t bytes_per_row,
                   FunctionRef<void(std::span<const Band>)> body);

// Weights with their bias, which is None or has one value per weight row.
struct Layer {
  Layer(const TensorArgument& weights_argument, const Buffer& bias_buffer);

  Tensor weights;
  Buffer bias;
};

// Whether one Gemm can run both weights, which is so if their kernels read the same staged rows.
inline bool stage_alike(const Tensor& a, const Tensor& b) {
  return a.format == b.format && a.columns == b.columns && a.range == b.range;
}

class Gemm {
 public:
  struct Target {
    const Layer* layer;
    Buffer out;
  };

  Gemm(const Tensor& weights, Source source, const Format* activation_format, int threads);

  int64_t staged_bytes_per_row() const { return stager_.band_bytes(kTileRows) / kTileRows; }

  // Stages `bands` once, and multiplies them by each target's weights in one parallel region.
  // row(r, floats) must return activation row r, and may compute it into `floats`. The result for
  // row r goes to row r - first_out_row of the target's `out`. With `is_one_row`, every band is
  // the same single row, which is staged only once.
  void run(std::span<const Band> bands, FunctionRef<Row(int64_t, float*)> row,
           std::span<const Target> targets, int64_t first_out_row = 0,
           bool is_one_row = false) const;

 private:
  struct Tile {
    const Tensor& weights;
    const Band& band;
    const Staged& staged;
    int64_t first_column;
    int64_t first_weight_row;  // first_column as a row index into the whole stack
    int columns;

    // The rows of each panel's sums.
    int padded_rows() const {
      return staged.tiles ? int(round_up(band.rows, kTileRows)) : band.rows;
    }
  };

  static float global_power(const Tile& tile, int column);
  void run_kernel(const Tile& tile, float* sums) const;
  void run_fallback(const Tile& tile, float* sums, const Workspace& row) const;
  void epilogue(const Tile& tile, const float* sums, const Target& target,
                int64_t first_out_row) const;

  const Kernels& table_;
  const int64_t columns_;
  const Stager stager_;
  const GemmKernels* const kernels_;  // null if the weights have extreme values
  const int threads_;
};

}  // namespace microscale
