#include "core/block.h"

namespace microscale {

Block::Block(const StreamArgument& stream, const NormArgument& norm, int64_t requested_threads)
    : table(kernels()),
      rows(std::get<1>(stream)),
      width(std::get<0>(norm).size),
      activation_format(std::get<3>(stream)),
      threads(usable_threads(requested_threads)),
      stream_(static_cast<float*>(std::get<0>(stream).data)),
      gain_(float(std::get<2>(stream))),
      norm_(std::get<0>(norm)),
      epsilon_(float(std::get<1>(norm))) {
  check_floats(norm_, width, "the norm's weight");
  check_buffer(std::get<0>(stream), Dtype::kFloat32, checked_size({rows, width}), "hidden");
}

TensorArgument Block::normed(FunctionRef<void(int64_t, const float*)> each) const {
  thread_local Scratch scratch;
  float* const values = scratch.take<float>(rows * width);
  parallel_for(threads_for(rows * width * 4, threads), rows, [&](int64_t row, int) {
    table.rms_norm(stream_ + row * width, norm_.data, norm_.dtype, width, epsilon_,
                   values + row * width);
    each(row, values + row * width);
  });
  // Several products read these, so they are rounded here, once, where that gives the same.
  const Format* rounding = find_activation_format(activation_format);
  if (!rounding || rounding->scale != Scale::kE8M0 || width % rounding->block != 0) {
    return input(values, width);
  }
  thread_local Scratch rounded;
  const int64_t row_blocks = width / rounding->block,
                row_bytes = width / 8 * rounding->element.bits;
  const int64_t blocks = rows * row_blocks, bytes = rows * row_bytes;
  uint8_t* const codes = rounded.take<uint8_t>(bytes + blocks);
  parallel_for(threads_for(rows * width, threads), rows, [&](int64_t row, int) {
    table.encode({rounding, row_blocks, 1, 0, 1.0f}, rounding->default_rule, values + row * width,
                 Dtype::kFloat32, codes + row * row_bytes, codes + bytes + row * row_blocks);
  });
  return {activation_format,
          {1, rows, width},
          {codes, bytes, Dtype::kUint8},
          {codes + bytes, blocks, Dtype::kUint8},
          {}};
}

TensorArgument Block::input(float* values, int64_t columns) const {
  Buffer buffer{values, rows * columns, Dtype::kFloat32};
  if (activation_format.empty() && norm_.dtype != Dtype::kFloat32) {
    thread_local Scratch scratch;
    buffer = {scratch.take<uint16_t>(buffer.size), buffer.size, norm_.dtype};
    parallel_for(threads_for(buffer.size, threads), rows, [&](int64_t row, int) {
      table.from_floats(values + row * columns, columns, element_at(buffer, row * columns),
                        buffer.dtype);
    });
  }
  return {"", {1, rows, columns}, buffer, {}, {}};
}

void Block::project(const TensorArgument& x, std::span<const MatrixArgument* const> matrices,
                    float* out) const {
  for (const MatrixArgument* matrix : matrices) {
    const auto& [weights, ordinary, bias] = *matrix;
    const int64_t size = checked_size({rows, rows_of(*matrix)});
    multiply(x, activation_format, weights, ordinary, {}, {}, bias, {out, size, Dtype::kFloat32},
             threads);
    out += size;
  }
}

void Block::add_projection(const TensorArgument& x, const MatrixArgument& matrix) const {
  require(rows_of(matrix) == width, "a block's last matrix does not fit the hidden states");
  thread_local Scratch scratch;
  float* const values = scratch.take<float>(rows * width);
  const MatrixArgument* const only[] = {&matrix};
  project(x, only, values);
  add(values);
}

void Block::add(const float* values) const {
  parallel_for(threads_for(rows * width, threads), rows, [&](int64_t row, int) {
    table.add_scaled(values + row * width, gain_, width, stream_ + row * width);
  });
}

}  // namespace microscale
