// The primitives that read a matrix: Embed, Linear and Moe.
#include "core/bits.h"
#include "core/moe.h"
#include "core/program/operation.h"

namespace microscale {
namespace {

// How a projection treats its input: it quantizes it to `format`, or else rounds it to `dtype`.
struct Input {
  explicit Input(Fields& fields)
      : x(fields.value("x")),
        format(find_activation_format(fields.text("activation_format"))),
        dtype(fields.dtype("input_dtype")) {
    if (format) dtype = Dtype::kFloat32;
  }

  // Returns a row, which is rounded into `buffer` if it needs rounding.
  const float* rounded(const Frame& frame, int64_t row, float* buffer) const {
    if (dtype == Dtype::kFloat32) return frame.row(x, row);
    frame.table.round_floats(frame.row(x, row), dtype, x.width, buffer);
    return buffer;
  }

  const float* all_rounded(const Frame& frame) const {
    if (dtype == Dtype::kFloat32) return frame.row(x);
    thread_local Scratch scratch;
    float* const all = scratch.take<float>(frame.rows * x.width);
    parallel_for(frame.threads_for(frame.rows * x.width), frame.rows,
                 [&](int64_t row, int) { rounded(frame, row, all + row * x.width); });
    return all;
  }

  Value x;
  const Format* format;
  Dtype dtype;
};

// Packed Linears on one input, such as the Q, K and V projections. They stage it once, and share a
// parallel region.
class PackedLinears : public Operation {
 public:
  explicit PackedLinears(Fields& fields)
      : input_(fields),
        layers_{Layer(fields.tensor("weight"), fields.buffer("bias"))},
        results_{fields.result} {
    require(weights().matrices == 1 && weights().columns == input_.x.width &&
                weights().rows == fields.result.width,
            "the weight does not fit the widths");
  }

  bool absorb(const Operation& later) override {
    const auto* other = dynamic_cast<const PackedLinears*>(&later);
    if (!other || other->input_.format != input_.format || other->input_.dtype != input_.dtype ||
        !stage_alike(other->weights(), weights())) {
      return false;
    }
    layers_.push_back(other->layers_[0]);
    results_.push_back(other->results_[0]);
    return true;
  }

  void run(const Frame& frame) const override {
    auto& targets = reused_vector<Gemm::Target>();
    for (size_t i = 0; i < layers_.size(); ++i) {
      const Value out = results_[i];
      targets.push_back({&layers_[i], {frame.row(out), frame.rows * out.width, Dtype::kFloat32}});
    }
    auto& bands = reused_vector<Band>();
    add_bands(bands, 0, 0, frame.rows);
    const auto row = [&](int64_t index, float* buffer) {
      return Row{input_.rounded(frame, index, buffer), Dtype::kFloat32};
    };
    const Gemm gemm(weights(), {nullptr, input_.dtype}, input_.format, frame.threads);
    for_each_wave(bands, gemm.staged_bytes_per_row(),
                  [&](std::span<const Band> wave) { gemm.run(wave, row, targets); });
  }

 private:
  const Tensor& weights() const { return layers_[0].weights; }

  const Input input_;
  std::vector<Layer> layers_;
  std::vector<Value> results_;
};

// Arranges rows of values that bfloat16 holds for Kernels::dense_tile_gemm.
const Bf16Tile* as_tiles(const Frame& frame, const float* x, int64_t columns) {
  const int64_t spans = columns / 32, groups = ceil_div(frame.rows, kTileRows);
  thread_local Scratch scratch;
  Bf16Tile* const tiles = scratch.take<Bf16Tile>(groups * spans);
  parallel_for(frame.threads_for(4 * frame.rows * columns), groups, [&](int64_t group, int) {
    const int64_t first = group * kTileRows,
                  count = std::min<int64_t>(kTileRows, frame.rows - first);
    auto* const lines = reinterpret_cast<uint32_t*>(tiles + group * spans);
    for (int64_t pair = 0; pair < columns / 2; ++pair) {
      const float* from = x + first * columns + 2 * pair;
      for (int64_t t = 0; t < count; ++t, from += columns)
        lines[pair * kTileRows + t] = as_bits(from[0]) >> 16 | (as_bits(from[1]) & 0xFFFF0000);
    }
  });
  return tiles;
}

Bound bind_float_linear(Fields& fields) {
  const Input input(fields);
  const Value out = fields.result;
  const TensorArgument& stack = fields.tensor("weight");
  const int64_t groups = stack.matrices, rows = stack.rows, columns = stack.columns;
  const Buffer weight = fields.floats("weight", checked_size({groups, rows, columns}));
  const Buffer bias = fields.floats("bias", out.width);
  require(!input.format, "float weights take no activation format");
  require(checked_size({groups, columns}) == input.x.width && groups * rows == out.width,
          "the weight does not fit the widths");

  // A task's weights stay in L2 while its tokens pass over them.
  constexpr int64_t kTaskTokens = 48, kTaskWeights = 1 << 15, kMinRows = 32, kMaxRows = 256;
  const int64_t most_rows = std::clamp(round_up(kTaskWeights / columns, 32), kMinRows, kMaxRows);
  const bool suits_tiles = weight.dtype == Dtype::kBfloat16 && input.dtype == Dtype::kBfloat16 &&
                           groups == 1 && rows % 32 == 0 && columns % 32 == 0;
  return make_operation([=](const Frame& frame) {
    const float* const x = input.all_rounded(frame);
    const bool uses_tiles = suits_tiles && frame.table.dense_tile_gemm;
    const Bf16Tile* const tiles = uses_tiles ? as_tiles(frame, x, columns) : nullptr;
    const int64_t token_tasks = ceil_div(frame.rows, kTaskTokens);
    const int threads = frame.threads_for(frame.rows * weight.size / 2);
    const int64_t even_rows =
        round_up(ceil_div(groups * rows * token_tasks, threads), tiles ? 32 : 4);
    const int64_t task_rows = std::min(most_rows, even_rows), row_tasks = ceil_div(rows, task_rows);
    parallel_for(threads, groups * row_tasks * token_tasks, [&](int64_t index, int) {
      const int64_t token = index % token_tasks * kTaskTokens, part = index / token_tasks;
      const int64_t group = part / row_tasks, row = part % row_tasks * task_rows;
      const int64_t tokens = std::min(kTaskTokens, frame.rows - token);
      const int64_t count = std::min(task_rows, rows - row), first = group * rows + row;
      float* to = frame.row(out, token) + first;
      const DenseGemm task{x + token * input.x.width + group * columns,
                           tokens,
                           input.x.width,
                           element_at(weight, first * columns),
                           weight.dtype,
                           count,
                           columns,
                           to,
                           out.width};
      if (tiles) {
        frame.table.dense_tile_gemm(task, tiles + token / kTileRows * (columns / 32));
      } else {
        frame.table.dense_gemm(task);
      }
      if (bias.dtype == Dtype::kNone) return;
      float biases[kMaxRows];
      frame.table.to_floats(element_at(bias, first), bias.dtype, count, biases);
      for (int64_t t = 0; t < tokens; ++t) {
        frame.table.add(to + t * out.width, 1, biases, 1, count, to + t * out.width);
      }
    });
  });
}

// Returns the table's row for each token.
const int64_t* find_rows(const Frame& frame, const Buffer& row_of_id, int64_t table_rows) {
  require(!frame.token_ids.empty(), "the step lacks its token ids");
  thread_local Scratch scratch;
  int64_t* const rows = scratch.take<int64_t>(frame.rows);
  const auto checked = [](int64_t index, int64_t end) {
    require(index >= 0 && index < end, "a token id is out of range");
    return index;
  };
  std::ranges::transform(frame.token_ids, rows, [&](int64_t id) {
    if (row_of_id.dtype != Dtype::kNone)
      id = static_cast<const int64_t*>(row_of_id.data)[checked(id, row_of_id.size)];
    return checked(id, table_rows);
  });
  return rows;
}

}  // namespace

Bound bind_embed(Fields& fields) {
  const Value out = fields.result;
  const TensorArgument& argument = fields.tensor("table");
  const Buffer row_of_id = fields.buffer("rows");
  if (fields.has("rows")) check_buffer(row_of_id, Dtype::kInt64, row_of_id.size, "rows");
  require(argument.matrices == 1 && argument.columns == out.width, "the table does not fit");

  if (argument.format.empty()) {
    const Buffer table = fields.floats("table", checked_size({argument.rows, out.width}));
    return make_operation([=](const Frame& frame) {
      const int64_t* const ids = find_rows(frame, row_of_id, table.size / out.width);
      parallel_for(frame.threads_for(frame.rows * out.width), frame.rows, [&](int64_t row, int) {
        frame.table.to_floats(element_at(table, ids[row] * out.width), table.dtype, out.width,
                              frame.row(out, row));
      });
    });
  }
  return make_operation([=, table = Tensor(argument, Layout::kPanels)](const Frame& frame) {
    const int64_t* const ids = find_rows(frame, row_of_id, table.rows);
    thread_local Scratch scratch;
    float* const memory = scratch.take<float>(frame.threads * 2 * table.depth);
    const int threads = frame.threads_for(frame.rows * out.width);
    parallel_for(threads, frame.rows, [&](int64_t row, int thread) {
      float* const padded = memory + thread * 2 * table.depth;
      auto* const codes = reinterpret_cast<uint8_t*>(padded + table.depth);
      uint8_t* const scales = codes + table.depth;
      unpack_row(table, ids[row], codes, scales);
      const Blocks blocks{table.format, table.depth / table.format->block, 1, 0,
                          table.global_scale(ids[row])};
      frame.table.decode(blocks, codes, scales, padded, Dtype::kFloat32);
      std::copy_n(padded, out.width, frame.row(out, row));
    });
  });
}

Bound bind_linear(Fields& fields) {
  if (fields.tensor("weight").format.empty()) return bind_float_linear(fields);
  return std::make_unique<PackedLinears>(fields);
}

Bound bind_moe(Fields& fields) {
  const Input input(fields);
  const Value routing = fields.value("routing"), out = fields.result;
  const ExpertLayer layer(
      {fields.tensor("gate_up"), fields.tensor("down"), fields.buffer("gate_up_bias"),
       fields.buffer("down_bias"), fields.gate()},
      input.format);
  const int64_t width = out.width, top_k = routing.width / 2;
  require(input.x.width == width && layer.hidden() == width && routing.width % 2 == 0,
          "the experts do not fit the widths");
  // Several experts read each row, so it is quantized once here, for MX formats without padding.
  const Format* const format = input.format;
  const bool quantizes = format && format->scale == Scale::kE8M0 && width % format->block == 0;

  return make_operation([=](const Frame& frame) {
    thread_local Scratch id_scratch, weight_scratch, code_scratch;
    int64_t* const ids = id_scratch.take<int64_t>(frame.rows * top_k);
    float* const weights = weight_scratch.take<float>(frame.rows * top_k);
    for (int64_t row = 0; row < frame.rows; ++row) {
      const float* const own = frame.row(routing, row);
      std::transform(own, own + top_k, ids + row * top_k, [](float id) {
        require(id >= -1 && id <= 1 << 24, "an expert id is out of range");
        return int64_t(id);
      });
      std::copy_n(own + top_k, top_k, weights + row * top_k);
    }
    const Choices choices{frame.rows, top_k, ids, weights};

    const float* const x = input.all_rounded(frame);
    if (!quantizes) {
      const auto floats = [&](int64_t row) { return Row{x + row * width, Dtype::kFloat32}; };
      return layer.run(floats, {nullptr, input.dtype}, choices, frame.row(out), frame.threads);
    }
    const int64_t blocks = width / format->block, stride = width + blocks;
    uint8_t* const codes = code_scratch.take<uint8_t>(frame.rows * stride);
    parallel_for(frame.threads_for(frame.rows * width), frame.rows, [&](int64_t row, int) {
      frame.table.encode({format, blocks, 1, 0, 1.0f}, format->default_rule, x + row * width,
                         Dtype::kFloat32, codes + row * stride, codes + row * stride + width);
    });
    const auto quantized = [&](int64_t row) {
      return Row{codes + row * stride, Dtype::kUint8, codes + row * stride + width};
    };
    layer.run(quantized, {format, Dtype::kUint8}, choices, frame.row(out), frame.threads);
  });
}

}  // namespace microscale
