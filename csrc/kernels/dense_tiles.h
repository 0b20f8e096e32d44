// The GEMM for unquantized, row-major bfloat16 weights on AMX, such as an output head. It takes any
// number of tokens, so that a token's result does not depend on the others. Like PyTorch's GEMM on
// the same instructions, it counts subnormals as zero.
#pragma once

#include "kernels/bf16_gemm.h"

namespace microscale::MICROSCALE_ISA {

MICROSCALE_KERNEL inline void dense_tile_gemm(const DenseGemm& task, const Bf16Tile* tokens) {
  constexpr int kRows = 2 * kTileRows;
  const int64_t spans = task.columns / kTileColumns, stride = 2 * task.columns;
  alignas(64) float results[2][kRows][kLanes];
  float* const sums[] = {results[0][0], results[1][0]};
  Accumulators accumulators;
  for (int64_t row = 0; row < task.rows; row += kRows) {
    const char* const weights = static_cast<const char*>(task.matrix) + row * stride;
    for (int64_t token = 0; token < task.tokens; token += 2 * kLanes) {
      const int count = int(lesser<int64_t>(2 * kLanes, task.tokens - token));
      const Bf16Tile* const x = tokens + token / kLanes * spans;
      accumulators.start(sums, kRows, true);
      for (int64_t span = 0; span < spans; ++span) {
        // The next rows are prefetched as eight streams.
        for (int64_t i = 0; token == 0 && i < 8; ++i)
          prefetch<4>(Hint::kL2, weights,
                      uint64_t((kRows + 4 * i) * stride + span * 4 * kLineBytes));
        accumulators.add_rows(weights + span * kLineBytes, stride, x + span,
                              count > kLanes ? x + spans + span : nullptr);
      }
      accumulators.finish(sums, kRows);
      for (int t = 0; t < count; ++t) {
        float* const to = task.out + (token + t) * task.out_stride + row;
        for (int r = 0; r < kRows; ++r) to[r] = results[t / kLanes][r][t % kLanes];
      }
    }
  }
}

}  // namespace microscale::MICROSCALE_ISA
