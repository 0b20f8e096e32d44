// The second block of a decoder's layer: a gated MLP, or routed experts.
#include <algorithm>
#include <cmath>

#include "core/block.h"

namespace microscale {
namespace {

// Picks the largest logits, the first of equals first, and gives each its share of the softmax:
// over all the experts, or over those picked. `logits` is used up.
void route(float* logits, int64_t experts, int64_t top_k, bool renormalizes, int64_t* ids,
           float* shares) {
  const float largest = *std::max_element(logits, logits + experts);
  float total = 0;
  if (!renormalizes) {
    for (int64_t e = 0; e < experts; ++e) total += std::exp(logits[e] - largest);
  }
  for (int64_t k = 0; k < top_k; ++k) {
    float* const best = std::max_element(logits, logits + experts);
    ids[k] = best - logits;
    shares[k] = std::exp(*best - largest);
    if (renormalizes) total += shares[k];
    *best = -INFINITY;
  }
  for (int64_t k = 0; k < top_k; ++k) shares[k] /= total;
}

// Norms each row and routes it. `copy` gets the normed rows too, unless it is null.
TensorArgument route_rows(const Block& block, const RouterArgument& argument, const Buffer& chosen,
                          float* shares, float* copy) {
  const Buffer& router = std::get<0>(argument);
  const int64_t top_k = std::get<1>(argument),
                experts = router.size / std::max<int64_t>(block.width, 1);
  require(top_k > 0 && top_k <= experts, "top_k is not within the number of experts");
  check_floats(router, experts * block.width, "the router");
  check_buffer(chosen, Dtype::kInt64, checked_size({block.rows, top_k}), "chosen");

  thread_local Scratch scratch;
  float* const logits = scratch.take<float>(checked_size({block.rows, experts}));
  return block.normed([&](int64_t row, const float* normed) {
    float* const own = logits + row * experts;
    block.table.dot_rows({normed, 1, router.data, router.dtype, experts, block.width, own, 0});
    route(own, experts, top_k, std::get<2>(argument),
          static_cast<int64_t*>(chosen.data) + row * top_k, shares + row * top_k);
    if (copy) std::copy_n(normed, block.width, copy + row * block.width);
  });
}

}  // namespace

void mlp_block(const StreamArgument& stream, const MlpArgument& mlp, int64_t threads) {
  const Block block(stream, std::get<0>(mlp), threads);
  const MatrixArgument* const first[] = {&std::get<1>(mlp), &std::get<2>(mlp)};
  const Gate gate = find_gate(std::get<4>(mlp));
  const int64_t inner = rows_of(*first[0]), size = checked_size({block.rows, inner});
  require(rows_of(*first[1]) == inner, "the gate and up differ in their rows");

  thread_local Scratch scratch;
  float* const both = scratch.take<float>(2 * size);
  block.project(block.normed(), first, both);
  parallel_for(threads_for(4 * size, block.threads), block.rows, [&](int64_t row, int) {
    float* const values = both + row * inner;
    block.table.apply_gate(gate, values, values + size, inner, values);
  });
  block.add_projection(block.input(both, inner), std::get<3>(mlp));
}

void experts_block(const StreamArgument& stream, const ExpertsArgument& argument, Buffer chosen,
                   int64_t threads) {
  const Block block(stream, std::get<0>(argument), threads);
  const auto& [gate_up, gate_up_ordinary, gate_up_bias] = std::get<2>(argument);
  const auto& [down, down_ordinary, down_bias] = std::get<3>(argument);
  const int64_t top_k = std::get<1>(std::get<1>(argument));
  const int64_t size = block.rows * block.width, choices = checked_size({block.rows, top_k});

  thread_local Scratch scratch;
  float *const out = scratch.take<float>(size + choices), *const shares = out + size;
  const TensorArgument x = route_rows(block, std::get<1>(argument), chosen, shares, nullptr);
  moe(x, block.activation_format, gate_up, gate_up_ordinary, gate_up_bias, down, down_ordinary,
      down_bias, std::get<4>(argument), top_k, chosen, {shares, choices, Dtype::kFloat32},
      {out, size, Dtype::kFloat32}, threads);
  block.add(out);
}

void route_block(const StreamArgument& stream, const NormArgument& norm,
                 const RouterArgument& router, Buffer normed, Buffer chosen, Buffer shares,
                 int64_t threads) {
  const Block block(stream, norm, threads);
  check_buffer(normed, Dtype::kFloat32, block.rows * block.width, "normed");
  check_buffer(shares, Dtype::kFloat32, chosen.size, "shares");
  route_rows(block, router, chosen, static_cast<float*>(shares.data),
             static_cast<float*>(normed.data));
}

}  // namespace microscale
