// The fused MoE layer: sort tokens by expert, gate_up GEMM, activation, down GEMM, weighted sum.
#include <algorithm>
#include <utility>

#include "core/gemm.h"

namespace microscale {
namespace {

// Sorts the routing choices by expert, stably. A choice is an index token * top_k + k. Each token's
// results are summed in this order, so the sum does not depend on the rest of the batch.
struct Routing {
  Routing(const std::vector<int64_t>& expert_ids, int64_t experts) {
    std::vector<int64_t> next(size_t(experts), 0);
    for (const int64_t id : expert_ids) {
      require(id >= -1 && id < experts, "an expert id is out of range");
      if (id >= 0) ++next[size_t(id)];
    }
    int64_t total = 0;
    for (int64_t expert = 0; expert < experts; ++expert) {
      const int64_t count = std::exchange(next[size_t(expert)], total);
      add_bands(bands, expert, total, count);
      total += count;
    }
    choices.resize(size_t(total));
    for (size_t choice = 0; choice < expert_ids.size(); ++choice) {
      const int64_t id = expert_ids[choice];
      if (id >= 0) choices[size_t(next[size_t(id)]++)] = int64_t(choice);
    }
  }

  std::vector<int64_t> choices;
  std::vector<Band> bands;
};

// A task of the weighted sum takes kSumColumns columns. Up to kSerialSums values use one thread.
constexpr int64_t kSumColumns = 256, kSerialSums = 1 << 15;

}  // namespace

void moe(const TensorArgument& x_argument, const std::string& activation_format,
         const Experts& experts, int64_t top_k, Buffer expert_ids, Buffer expert_weights,
         Buffer out, int64_t requested_threads) {
  const Activations x(x_argument);
  const Tensor gate_up(experts.gate_up, Layout::kPanels), down(experts.down, Layout::kPanels);
  const Gate gate = find_gate(experts.gate);
  const int64_t hidden = x.columns, intermediate = down.columns;
  const int64_t choices = checked_size({x.rows, top_k});
  require(gate_up.matrices == down.matrices && gate_up.columns == hidden &&
              gate_up.rows == (gate.is_gated ? 2 : 1) * intermediate && down.rows == hidden,
          "x, gate_up and down do not fit together");
  check_floats(out, checked_size({x.rows, hidden}), "out");
  check_floats(expert_weights, choices, "expert_weights");
  if (out.size == 0) return;

  const Format* format = find_activation_format(activation_format);
  const int threads = usable_threads(requested_threads);
  const Gemm gate_up_gemm(gate_up, experts.gate_up_bias, x.format(), format, threads);
  const Gemm down_gemm(down, experts.down_bias, nullptr, format, threads);
  const Routing routing(copy_indices(expert_ids, choices, "expert_ids"), down.matrices);
  const Kernels& table = kernels();

  std::vector<float> routing_weights(static_cast<size_t>(choices));
  parallel_for(1, 1, [&](int64_t, int) {
    table.to_floats(expert_weights.data, expert_weights.dtype, choices, routing_weights.data());
  });
  std::vector<float> totals(size_t(out.size), 0.0f);

  const int64_t bytes_per_row =
      std::max(gate_up_gemm.staged_bytes_per_row(), down_gemm.staged_bytes_per_row()) +
      std::max(gate_up.rows, hidden) * int64_t(sizeof(float));
  for_each_wave(routing.bands, bytes_per_row, [&](std::span<const Band> wave) {
    const int64_t begin = wave.front().first_row;
    const int64_t rows = wave.back().first_row + wave.back().rows - begin;

    // The two GEMMs share this buffer: the down GEMM stages all its input before it writes.
    thread_local Scratch scratch;
    const int64_t size = rows * std::max(gate_up.rows, hidden);
    float* const results = scratch.take<float>(size);
    const Buffer buffer{results, size, Dtype::kFloat32};

    const auto gathered = [&](int64_t row, float*) {
      return x.row(routing.choices[size_t(row)] / top_k);
    };
    gate_up_gemm.run(wave, gathered, buffer, begin);

    const auto activated = [&](int64_t row, float* values) {
      const float* gate_and_up = results + (row - begin) * gate_up.rows;
      table.apply_gate(gate, gate_and_up, gate_and_up + intermediate, intermediate, values);
      return Row{values, Dtype::kFloat32};
    };
    down_gemm.run(wave, activated, buffer, begin);

    const auto add_columns = [&](int64_t task, int) {
      const int64_t column = task * kSumColumns, count = std::min(kSumColumns, hidden - column);
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t choice = routing.choices[size_t(begin + row)];
        table.add_scaled(results + row * hidden + column, routing_weights[size_t(choice)], count,
                         totals.data() + choice / top_k * hidden + column);
      }
    };
    parallel_for(rows * hidden > kSerialSums ? threads : 1, ceil_div(hidden, kSumColumns),
                 add_columns);
  });

  parallel_for(out.size > kSerialSums ? threads : 1, x.rows, [&](int64_t token, int) {
    table.from_floats(totals.data() + token * hidden, hidden, element_at(out, token * hidden),
                      out.dtype);
  });
}

}  // namespace microscale
