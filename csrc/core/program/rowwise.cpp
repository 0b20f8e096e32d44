// The primitives that work on each row by itself, and have no matrix.
#include "core/program/operation.h"

namespace microscale {
namespace {

// Returns the operation that calls body(frame, row) for each row.
template <class Body>
Bound by_rows(Value result, Body body) {
  return make_operation([=](const Frame& frame) {
    parallel_for(frame.threads_for(frame.rows * result.width), frame.rows,
                 [&](int64_t row, int) { body(frame, row); });
  });
}

// Some columns of one row.
struct Slice {
  float* of(Value value) const { return frame.row(value, row) + first; }

  const Frame& frame;
  int64_t row, first, count;
};

// Returns the operation that calls body(kernels, slice) to cover the result. Rows are cut, so that
// threads can share a single row of logits.
template <class Body>
Bound by_slices(Value result, Body body) {
  constexpr int64_t kColumns = 8192;
  return make_operation([=, slices = ceil_div(result.width, kColumns)](const Frame& frame) {
    const int threads = frame.threads_for(frame.rows * result.width);
    parallel_for(threads, frame.rows * slices, [&](int64_t index, int) {
      const int64_t first = index % slices * kColumns;
      const int64_t count = std::min(kColumns, result.width - first);
      body(frame.table, Slice{frame, index / slices, first, count});
    });
  });
}

}  // namespace

Bound bind_rms_norm(Fields& fields) {
  const Value x = fields.overwritable("x"), out = fields.result;
  const int64_t size = fields.integer("size");
  const Buffer weight = fields.floats("weight", size);
  const float epsilon = fields.real("epsilon"), offset = fields.real("offset");
  require(x.width % size == 0, "size does not divide the width");
  return by_rows(out, [=](const Frame& frame, int64_t row) {
    for (int64_t at = 0; at < x.width; at += size) {
      frame.table.rms_norm(frame.row(x, row) + at, weight.data, weight.dtype, offset, size, epsilon,
                           frame.row(out, row) + at);
    }
  });
}

Bound bind_columns(Fields& fields) {
  const Value x = fields.value("x"), out = fields.result;
  const int64_t start = fields.integer("start", 0), length = fields.integer("length");
  const int64_t groups = fields.integer("groups"), part = x.width / groups;
  require(x.width % groups == 0 && start + length <= part && out.width == groups * length,
          "the columns do not fit the widths");
  return by_rows(out, [=](const Frame& frame, int64_t row) {
    for (int64_t g = 0; g < groups; ++g)
      std::copy_n(frame.row(x, row) + g * part + start, length, frame.row(out, row) + g * length);
  });
}

Bound bind_join(Fields& fields) {
  const Value x = fields.value("x"), y = fields.value("y"), out = fields.result;
  const int64_t groups = fields.integer("groups");
  const int64_t x_part = x.width / groups, y_part = y.width / groups;
  require(x.width % groups == 0 && y.width % groups == 0 && out.width == x.width + y.width,
          "the parts do not fit the widths");
  return by_rows(out, [=](const Frame& frame, int64_t row) {
    float* to = frame.row(out, row);
    for (int64_t g = 0; g < groups; ++g) {
      to = std::copy_n(frame.row(x, row) + g * x_part, x_part, to);
      to = std::copy_n(frame.row(y, row) + g * y_part, y_part, to);
    }
  });
}

Bound bind_add(Fields& fields) {
  const Value x = fields.overwritable("x"), y = fields.overwritable("y"), out = fields.result;
  const float alpha = fields.real("alpha");
  return by_slices(out, [=](const Kernels& table, const Slice& slice) {
    table.add(slice.of(x), 1, slice.of(y), alpha, slice.count, slice.of(out));
  });
}

Bound bind_scale(Fields& fields) {
  const Value x = fields.overwritable("x"), out = fields.result;
  const float factor = fields.real("factor");
  const Buffer weight = fields.floats("weight", fields.buffer("weight").size == 1 ? 1 : x.width);
  return by_slices(out, [=](const Kernels& table, const Slice& slice) {
    const float common = weight.size == 1 ? factor * float_at(table, weight, 0) : factor;
    const void* const each = weight.size > 1 ? element_at(weight, slice.first) : nullptr;
    table.scale(slice.of(x), common, each, weight.dtype, slice.count, slice.of(out));
  });
}

Bound bind_clamp(Fields& fields) {
  const Value x = fields.overwritable("x"), out = fields.result;
  const float limit = fields.real("limit");
  const bool is_soft = fields.flag("is_soft");
  return by_slices(out, [=](const Kernels& table, const Slice& slice) {
    table.clamp(slice.of(x), limit, is_soft, slice.count, slice.of(out));
  });
}

Bound bind_activate(Fields& fields) {
  const Gate gate = find_gate(fields.gate());
  const Value x = fields.overwritable("x"), out = fields.result;
  const Value up = gate.is_gated ? fields.overwritable("up") : x;
  return by_slices(out, [=](const Kernels& table, const Slice& slice) {
    table.apply_gate(gate, slice.of(x), slice.of(up), slice.count, slice.of(out));
  });
}

Bound bind_sigmoid_gate(Fields& fields) {
  const Value x = fields.overwritable("x"), logits = fields.value("logits"), out = fields.result;
  require(logits.width == 1 || logits.width == x.width, "the logits do not fit x");
  return by_slices(out, [=](const Kernels& table, const Slice& slice) {
    if (logits.width > 1)
      return table.sigmoid_gate(slice.of(x), slice.of(logits), slice.count, slice.of(out));
    float factor;
    table.sigmoid_gate(nullptr, slice.frame.row(logits, slice.row), 1, &factor);
    table.scale(slice.of(x), factor, nullptr, Dtype::kNone, slice.count, slice.of(out));
  });
}

Bound bind_rope(Fields& fields) {
  const Value x = fields.overwritable("x"), cos_sin = fields.value("cos_sin"), out = fields.result;
  const int64_t head_dim = fields.integer("head_dim"), start = fields.integer("start", 0);
  const bool is_interleaved = fields.flag("is_interleaved");
  require(x.width % head_dim == 0 && cos_sin.width % 2 == 0 && start + cos_sin.width <= head_dim &&
              x.number != cos_sin.number,
          "the rotated columns do not fit the heads");
  return by_rows(out, [=](const Frame& frame, int64_t row) {
    float* const to = frame.row(out, row);
    if (to != frame.row(x, row)) std::copy_n(frame.row(x, row), x.width, to);
    for (int64_t at = start; at < x.width; at += head_dim)
      frame.table.apply_rope(frame.row(cos_sin, row), cos_sin.width / 2, is_interleaved, to + at);
  });
}

}  // namespace microscale
