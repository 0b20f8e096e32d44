// The fused MoE layer: sort tokens by expert, gate_up GEMM, activation, down GEMM, weighted sum.
#pragma once

#include "core/gemm.h"

namespace microscale {

// Each token's choices, as [tokens, top_k] twice. An id of -1 is skipped, and others are checked.
struct Choices {
  int64_t tokens, top_k;
  const int64_t* ids;
  const float* weights;
};

class ExpertLayer {
 public:
  ExpertLayer(const Experts& experts, const Format* activation_format);

  int64_t hidden() const { return down_.weights.rows; }

  // Writes float32 [tokens, hidden] to `out`. x(token) returns one row.
  void run(FunctionRef<Row(int64_t)> x, Source source, const Choices& choices, float* out,
           int threads) const;

 private:
  Layer gate_up_, down_;
  Gate gate_;
  const Format* activation_format_;
};

}  // namespace microscale
