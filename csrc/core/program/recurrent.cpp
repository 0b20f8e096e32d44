// CausalConv and GatedDelta, whose state is one slot of a pool for each sequence.
#include <cmath>

#include "core/program/operation.h"

namespace microscale {
namespace {

class Slots {
 public:
  Slots(Fields& fields, int64_t floats)
      : pool_(fields.integer("pool", 0)), table_(fields.integer("table", 0)), floats_(floats) {}

  // Returns each run's state.
  float* const* find(const Frame& frame) const {
    const Pool pool = frame.pool(pool_, Dtype::kFloat32, floats_);
    thread_local Scratch scratch;
    float** const states = scratch.take<float*>(std::ssize(frame.runs));
    std::ranges::transform(frame.runs, states, [&](const Run& run) {
      return reinterpret_cast<float*>(pool.data) +
             *frame.entries(table_, run, pool, 0, 1) * floats_;
    });
    return states;
  }

 private:
  int64_t pool_, table_, floats_;
};

// Returns exp(-rate * softplus(x)). A decay under e^-60 would only make slow subnormal products.
float decay_of(float rate, float x) {
  const float exponent = -rate * (x > 20 ? x : std::log1p(std::exp(x)));
  return exponent < -60 ? 0 : std::exp(exponent);
}

}  // namespace

Bound bind_causal_conv(Fields& fields) {
  const Value x = fields.value("x"), out = fields.result;
  const int64_t width = x.width, taps = fields.tensor("weight").columns;
  require(taps > 0 && taps <= kMaxTaps && out.width == width, "the weight does not fit");
  const Buffer weight = fields.floats("weight", width * taps), bias = fields.floats("bias", width);
  const Slots slots(fields, (taps - 1) * width);

  return make_operation([=, parts = ceil_div(width, kConvColumns)](const Frame& frame) {
    float* const* const states = slots.find(frame);
    const int64_t runs = std::ssize(frame.runs);
    parallel_for(frame.threads_for(4 * frame.rows * width), parts * runs, [&](int64_t index, int) {
      const Run& run = frame.runs[size_t(index % runs)];
      const int64_t first = index / runs * kConvColumns;
      const int64_t columns = std::min<int64_t>(kConvColumns, width - first);
      float* const state = taps > 1 ? states[index % runs] + first : nullptr;
      for (int64_t row = 0; run.first_position == 0 && row < taps - 1; ++row)
        std::fill_n(state + row * width, columns, 0.0f);
      float biases[kConvColumns] = {};
      if (bias.dtype != Dtype::kNone)
        frame.table.to_floats(element_at(bias, first), bias.dtype, columns, biases);
      frame.table.convolve({frame.row(x, run.first_row) + first,
                            frame.row(out, run.first_row) + first, state, width, run.rows, columns,
                            taps, element_at(weight, first * taps), weight.dtype, biases});
    });
  });
}

Bound bind_gated_delta(Fields& fields) {
  const Value q = fields.value("q"), k = fields.value("k"), v = fields.overwritable("v");
  const Value a = fields.value("a"), b = fields.value("b"), out = fields.result;
  const int64_t heads = a.width, key_dim = fields.integer("key_dim"), value_dim = v.width / heads;
  require(q.width == k.width && k.width % key_dim == 0 && heads % (k.width / key_dim) == 0 &&
              v.width % heads == 0 && b.width == heads,
          "the inputs are not whole heads");
  if (v.number == q.number || v.number == k.number) fields.overwritables.clear();
  require(fields.has("a_log") && fields.has("dt_bias"), "a_log or dt_bias is missing");
  const Buffer a_log = fields.floats("a_log", heads), dt_bias = fields.floats("dt_bias", heads);
  const int64_t group = heads / (k.width / key_dim), depth = round_up(key_dim, 16);
  const int64_t head_floats = checked_size({depth, round_up(value_dim, 16)});
  const Slots slots(fields, checked_size({heads, head_floats}));

  return make_operation([=](const Frame& frame) {
    float* const* const states = slots.find(frame);
    const int64_t runs = std::ssize(frame.runs), thread_floats = 2 * kDeltaTokens * depth;
    thread_local Scratch scratch;
    float* const memory = scratch.take<float>(frame.threads * thread_floats);
    const int threads = frame.threads_for(frame.rows * heads * head_floats);
    parallel_for(threads, heads * runs, [&](int64_t index, int thread) {
      const Run& run = frame.runs[size_t(index % runs)];
      const int64_t head = index / runs, end = run.first_row + run.rows;
      const int64_t key_column = head / group * key_dim, value_column = head * value_dim;
      float* const state = states[index % runs] + head * head_floats;
      if (run.first_position == 0) std::fill_n(state, head_floats, 0.0f);
      const float rate = std::exp(float_at(frame.table, a_log, head));
      const float offset = float_at(frame.table, dt_bias, head);
      for (int64_t row = run.first_row; row < end; row += kDeltaTokens) {
        DeltaRule task{.q = frame.row(q, row) + key_column,
                       .k = frame.row(k, row) + key_column,
                       .v = frame.row(v, row) + value_column,
                       .out = frame.row(out, row) + value_column,
                       .key_stride = k.width,
                       .value_stride = v.width,
                       .tokens = std::min<int64_t>(kDeltaTokens, end - row),
                       .key_dim = key_dim,
                       .value_dim = value_dim,
                       .decay = {},
                       .beta = {},
                       .state = state,
                       .scratch = memory + thread * thread_floats};
        for (int64_t t = 0; t < task.tokens; ++t) {
          task.decay[t] = decay_of(rate, frame.row(a, row + t)[head] + offset);
          task.beta[t] = 1 / (1 + std::exp(-frame.row(b, row + t)[head]));
        }
        frame.table.delta_rule(task);
      }
    });
  });
}

}  // namespace microscale
