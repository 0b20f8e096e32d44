#include "core/moe.h"

#include <algorithm>
#include <utility>

namespace microscale {
namespace {

// Sorts the routing choices by expert, stably, and returns each as an index token * top_k + k. Each
// token's results are summed in this order, so the sum does not depend on the rest of the batch.
const int64_t* sort_by_expert(const Choices& choices, int64_t experts, std::vector<Band>& bands) {
  const int64_t count = choices.tokens * choices.top_k;
  thread_local Scratch scratch;
  int64_t *const next = scratch.take<int64_t>(experts + count), *const order = next + experts;
  std::fill_n(next, experts, 0);
  for (const int64_t id : std::span(choices.ids, size_t(count))) {
    require(id >= -1 && id < experts, "an expert id is out of range");
    if (id >= 0) ++next[id];
  }
  for (int64_t expert = 0, total = 0; expert < experts; ++expert) {
    const int64_t rows = std::exchange(next[expert], total);
    if (rows > 0) add_bands(bands, expert, total, rows);
    total += rows;
  }
  for (int64_t choice = 0; choice < count; ++choice) {
    if (choices.ids[choice] >= 0) order[next[choices.ids[choice]]++] = choice;
  }
  return order;
}

// A task of the weighted sum takes kSumColumns columns. Up to kSerialSums values use one thread.
constexpr int64_t kSumColumns = 256, kSerialSums = 1 << 15;

}  // namespace

ExpertLayer::ExpertLayer(const Experts& experts, const Format* activation_format)
    : gate_up_(experts.gate_up, experts.gate_up_bias),
      down_(experts.down, experts.down_bias),
      gate_(find_gate(experts.gate)),
      activation_format_(activation_format) {
  const Tensor &gate_up = gate_up_.weights, &down = down_.weights;
  require(gate_up.matrices == down.matrices && gate_up.columns == down.rows &&
              gate_up.rows == (gate_.is_gated ? 2 : 1) * down.columns,
          "gate_up and down do not fit together");
}

void ExpertLayer::run(FunctionRef<Row(int64_t)> x, Source source, const Choices& choices,
                      float* out, int threads) const {
  const Tensor &gate_up = gate_up_.weights, &down = down_.weights;
  const int64_t hidden = down.rows, intermediate = down.columns, top_k = choices.top_k;
  const Gemm gate_up_gemm(gate_up, source, activation_format_, threads);
  const Gemm down_gemm(down, {nullptr, Dtype::kFloat32}, activation_format_, threads);
  auto& bands = reused_vector<Band>();
  const int64_t* const order = sort_by_expert(choices, down.matrices, bands);
  const Kernels& table = kernels();
  std::fill_n(out, choices.tokens * hidden, 0.0f);

  const int64_t bytes_per_row =
      std::max(gate_up_gemm.staged_bytes_per_row(), down_gemm.staged_bytes_per_row()) +
      std::max(gate_up.rows, hidden) * int64_t(sizeof(float));
  for_each_wave(bands, bytes_per_row, [&](std::span<const Band> wave) {
    const int64_t begin = wave.front().first_row;
    const int64_t rows = wave.back().first_row + wave.back().rows - begin;

    // The two GEMMs share this buffer: the down GEMM stages all its input before it writes.
    thread_local Scratch scratch;
    const int64_t size = rows * std::max(gate_up.rows, hidden);
    float* const results = scratch.take<float>(size);
    const Buffer buffer{results, size, Dtype::kFloat32};
    const Gemm::Target first[] = {{&gate_up_, buffer}}, second[] = {{&down_, buffer}};

    const auto gathered = [&](int64_t row, float*) { return x(order[row] / top_k); };
    const bool is_one_row = choices.tokens == 1 && rows == std::ssize(wave);
    gate_up_gemm.run(wave, gathered, first, begin, is_one_row);

    const auto activated = [&](int64_t row, float* values) {
      const float* gate_and_up = results + (row - begin) * gate_up.rows;
      table.apply_gate(gate_, gate_and_up, gate_and_up + intermediate, intermediate, values);
      return Row{values, Dtype::kFloat32};
    };
    down_gemm.run(wave, activated, second, begin);

    const auto add_columns = [&](int64_t task, int) {
      const int64_t column = task * kSumColumns, count = std::min(kSumColumns, hidden - column);
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t choice = order[begin + row];
        float* const total = out + choice / top_k * hidden + column;
        table.add(total, 1, results + row * hidden + column, choices.weights[choice], count, total);
      }
    };
    parallel_for(rows * hidden > kSerialSums ? threads : 1, ceil_div(hidden, kSumColumns),
                 add_columns);
  });
}

void moe(const TensorArgument& x_argument, const std::string& activation_format,
         const Experts& experts, int64_t top_k, Buffer expert_ids, Buffer expert_weights,
         Buffer out, int64_t requested_threads) {
  const Activations x(x_argument);
  const ExpertLayer layer(experts, find_activation_format(activation_format));
  const int64_t hidden = x.columns, count = checked_size({x.rows, top_k});
  require(layer.hidden() == hidden, "x and the experts do not fit together");
  check_floats(out, checked_size({x.rows, hidden}), "out");
  check_floats(expert_weights, count, "expert_weights");
  if (out.size == 0) return;

  const int threads = usable_threads(requested_threads);
  const Kernels& table = kernels();
  const std::vector<int64_t> ids = copy_indices(expert_ids, count, "expert_ids");
  const auto floats = std::make_unique_for_overwrite<float[]>(size_t(out.size + count));
  float *const totals = floats.get(), *const weights = totals + out.size;
  // This runs on one thread, but inside parallel_for, which keeps subnormals.
  parallel_for(1, 1, [&](int64_t, int) {
    table.to_floats(expert_weights.data, expert_weights.dtype, count, weights);
  });
  layer.run([&](int64_t token) { return x.row(token); }, x.source(),
            {x.rows, top_k, ids.data(), weights}, totals, threads);
  parallel_for(out.size > kSerialSums ? threads : 1, x.rows, [&](int64_t token, int) {
    table.from_floats(totals + token * hidden, hidden, element_at(out, token * hidden), out.dtype);
  });
}

}  // namespace microscale
